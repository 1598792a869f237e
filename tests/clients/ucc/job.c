#include "job.h"

#include <sched.h>
#include <time.h>
#include <unistd.h>

int rank, ranks;
ucc_context_h context;
ucc_team_h team;
static ucc_lib_h library;

void fail(const char *file, int line, const char *what, int status) {
    fprintf(stderr, "rank %d, %s:%d: %s (%d)\n", rank, file, line, what, status);
    _exit(1);
}

void expect(const char *file, int line, const char *call, ucc_status_t expected, ucc_status_t actual) {
    if (actual != expected) fail(file, line, call, actual);
}

static ucc_oob_coll_t out_of_band(void) {
    return (ucc_oob_coll_t){gather_start, gather_test, gather_free, NULL, ranks, rank};
}

ucc_context_h new_context(void) {
    ucc_context_config_h config;
    ucc_context_params_t params = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = out_of_band()};
    ucc_context_h made;
    OK(ucc_context_config_read(library, NULL, &config));
    OK(ucc_context_create(library, &params, config, &made));
    ucc_context_config_release(config);
    return made;
}

ucc_team_h new_team(ucc_post_ordering_t ordering) {
    ucc_team_params_t params = {
        .mask = UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_OOB |
                UCC_TEAM_PARAM_FIELD_ORDERING,
        .ep = rank,
        .ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG,
        .oob = out_of_band(),
        .ordering = ordering,
    };
    ucc_team_h made;
    ucc_status_t status;
    OK(ucc_team_create_post(&context, 1, &params, &made));
    while ((status = ucc_team_create_test(made)) == UCC_INPROGRESS) progress_for(0);
    OK(status);
    return made;
}

void destroy_team(ucc_team_h doomed) {
    ucc_status_t status;
    while ((status = ucc_team_destroy(doomed)) == UCC_INPROGRESS) progress_for(0);
    OK(status);
}

void renew_team(void) {
    barrier();
    destroy_team(team);
    team = new_team(UCC_COLLECTIVE_POST_ORDERED);
}

void start_job(ucc_thread_mode_t threads) {
    ucc_lib_config_h config;
    ucc_lib_params_t params = {.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE, .thread_mode = threads};
    setvbuf(stdout, NULL, _IOLBF, 0);
    meet();
    CHECK(ranks <= MAX_RANKS);
    OK(ucc_lib_config_read(NULL, NULL, &config));
    OK(ucc_init(&params, config, &library));
    ucc_lib_config_release(config);
    context = new_context();
    team = new_team(UCC_COLLECTIVE_POST_ORDERED);
}

void end_job(void) {
    destroy_team(team);
    OK(ucc_context_destroy(context));
    OK(ucc_finalize(library));
    part();
}

void give_way(void) {
#ifdef FAULT_CLIENT
    /* Its scenarios take thousands of turns, and a yield would give a busy neighbour a time slice for each. */
    usleep(1);
#else
    sched_yield();
#endif
}

/* Most of a fault's time is spent waiting for it, which needs no core. */
static void rest_if_long(double since) {
#ifdef FAULT_CLIENT
    if (now() > since + 0.01) usleep(1500);
#endif
    (void)since;
}

void gather(void *from, void *to, size_t len) {
    void *request;
    OK(gather_start(from, to, len, NULL, &request));
    for (double start = now(); gather_test(request) == UCC_INPROGRESS;) rest_if_long(start);
    OK(gather_free(request));
}

void barrier(void) {
    char ours = 0, all[MAX_RANKS];
    gather(&ours, all, 1);
}

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void progress_for(double seconds) {
    double end = now() + seconds;
    do {
        ucc_context_progress(context);
        give_way();
    } while (now() < end);
}

ucc_status_t wait_for(ucc_coll_req_h request) {
    double start = now();
    /* One of libucc's that waits for its stream still counts as initialized. */
    while (ucc_collective_test(request) > UCC_OK) {
        progress_for(0);
        rest_if_long(start);
        CHECK(now() < start + 60);
    }
    return ucc_collective_test(request);
}

ucc_status_t run(ucc_coll_args_t *args) {
    ucc_coll_req_h request;
    ucc_status_t status = ucc_collective_init(args, &request, team);
    if (status != UCC_OK) return status;
    status = ucc_collective_post(request);
    if (status == UCC_OK) status = wait_for(request);
    OK(ucc_collective_finalize(request));
    return status;
}
