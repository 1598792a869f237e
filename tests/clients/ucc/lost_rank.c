/* Rank 0 dies or stops, or the network does. */
#include "scenarios.h"

#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

/* More than a staging ring or a socket holds, so that a block is sure to be caught in the middle. */
#define LONG number_in("JOB_LONG_BLOCK")
/* Long enough to be pulled. */
#define SHORT 50000

static pid_t victim;

static bool victim_is(char wanted) {
    char path[64], state = 'Z';
    snprintf(path, sizeof path, "/proc/%d/stat", victim);
    FILE *file = fopen(path, "r");
    if (!file) return wanted == 'Z';
    if (fscanf(file, "%*d %*s %c", &state) != 1) state = 'Z';
    fclose(file);
    return state == wanted;
}

/* Rank 0 raises the signal, and the others wait for its effect. No rank makes progress meanwhile. */
static void strike(int signal) {
    pid_t ours = getpid(), all[MAX_RANKS];
    gather(&ours, all, sizeof ours);
    victim = all[0];
    if (rank == 0) return (void)raise(signal);
    for (double start = now(); !victim_is(signal == SIGKILL ? 'Z' : 'T'); usleep(1000)) CHECK(now() < start + 30);
}

/* Once all the others have come here. Rank 0 cannot join a barrier, so each leaves a file. */
static void resume(void) {
    static int times;
    char path[4096];
    times++;
    for (int peer = rank; peer < ranks && rank != 0; peer++) {
        snprintf(path, sizeof path, "%s-resume-%d-%d", getenv("JOB_FILE"), times, peer);
        if (peer == rank) CHECK(fclose(fopen(path, "w")) == 0);
        while (rank == 1 && access(path, F_OK) != 0) usleep(1000);
    }
    if (rank == 1) CHECK(kill(victim, SIGCONT) == 0);
}

static void doze_for(double seconds) {
    for (double end = now() + seconds; now() < end; usleep(5000)) progress_for(0);
}

/* The request fails in time, and the team can be given up. libucc cannot end a context that has lost a rank. */
static _Noreturn void hear_of_it(ucc_coll_req_h request, double limit) {
    double start = now();
    printf("waiting for process %d\n", victim);
    EXPECT(UCC_ERR_NO_MESSAGE, finish(request));
    CHECK(now() < start + limit);
    start = now();
    drop_buffer(target);
    OK(ucc_team_destroy(team));
    CHECK(now() < start + 2);
    exit(0);
}

/* The others are left in libucc's allgather of addresses. */
void dies_before_connecting(void) {
    exchange e = plan(ALLTOALL, source, target, SHORT);
    strike(SIGKILL);
    hear_of_it(post(&e), 5);
}

/* Rank 0 makes only libucc's progress until all know the addresses, and then too little of ours to connect. */
void dies_while_connecting(void) {
    ucc_status_t (*stock_progress)(ucc_context_h) =
        dlsym(dlopen("libucc.so.1", RTLD_LAZY | RTLD_NOLOAD), "ucc_context_progress");
    exchange e = plan(ALLTOALL, source, target, SHORT);
    ucc_coll_req_h request = rank == 0 ? init(&e) : post(&e), behind_it;
    OK(ucc_collective_init(&(ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_BARRIER}, &behind_it, team));
    OK(ucc_collective_post(behind_it));
    for (double end = now() + 0.05; ucc_collective_test(behind_it) != UCC_OK || now() < end; usleep(100))
        stock_progress(context);
    OK(ucc_collective_finalize(behind_it));
    for (int step = 0; step < 2; step++) {
        barrier();
        if (rank != 0) doze_for(0.02);
        barrier();
        if (rank == 0) ucc_context_progress(context);
    }
    strike(SIGKILL);
    hear_of_it(request, 5);
}

/* Odd ranks unmap first, and even ones destroy the team first. */
static void abort_promptly(ucc_coll_req_h request, buffer *b) {
    double start = now();
    EXPECT(UCC_ERR_INVALID_PARAM, ucc_collective_finalize(request));
    if (rank % 2) unmap(&b->local);
    OK(ucc_team_destroy(team));
    if (b->local) unmap(&b->local);
    /* Where blocks go straight into their destination, rank 0 may have done all of its part. */
    bool is_straight = b->kind != MALLOC || getenv("JOB_ON_ADAPTER");
    CHECK(ucc_collective_test(request) < UCC_OK || (ucc_collective_test(request) == UCC_OK && is_straight));
    OK(ucc_collective_finalize(request));
    CHECK(now() < start + 2);
}

/* The others have a request open on a second team, which they give up before they know of the death. */
void dies_idle(void) {
    exchange e = warmed_up(target, SHORT);
    ucc_team_h first = team;
    team = new_team(UCC_COLLECTIVE_POST_ORDERED);
    buffer *b = new_buffer(target->kind, ROOM(SHORT));
    exchange open = warmed_up(b, SHORT);
    ucc_coll_req_h request = rank == 0 ? NULL : post(&open);
    strike(SIGKILL);
    abort_promptly(request, b);
    team = first;
    hear_of_it(post(&e), 5);
}

/* Rank 0 sends all that it can without the others' help, and they have sent it nothing. */
static ucc_coll_req_h begin_long_block(exchange *e) {
    static buffer *from;
    if (!from) from = new_buffer(source->kind, ROOM(LONG));
    buffer *to = new_buffer(target->kind, ROOM(LONG));
    *e = plan(ALLGATHER, from, to, SHORT);
    for (int round = 0; round < 2; round++) run_verified(e), doze_for(0.01);
    *e = plan(ALLGATHER, from, to, LONG);
    ucc_coll_req_h request = init(e);
    for (int turn = 0; turn < 2; turn++) {
        barrier();
        if ((rank == 0) != turn) continue;
        OK(ucc_collective_post(request));
        doze_for(0.03);
    }
    EXPECT(UCC_INPROGRESS, ucc_collective_test(request));
    return request;
}

void dies_in_a_block(void) {
    exchange e;
    ucc_coll_req_h request = begin_long_block(&e);
    strike(SIGKILL);
    hear_of_it(request, 5);
}

/* An adapter takes puts until the kernel has cleared the dead rank away, so this exchange may end well. The next cannot. */
void dies_in_a_put(void) {
    exchange e;
    ucc_coll_req_h request = begin_long_block(&e);
    strike(SIGKILL);
    double start = now();
    printf("waiting for process %d\n", victim);
    if (wait_for(request) != UCC_OK) hear_of_it(request, start + 5 - now());
    verify(&e);
    OK(finish(request));
    hear_of_it(post(&e), 5);
}

/* For longer than a PUTLANE_LINK_TIMEOUT of 2s: in a block, before the next, and before another team connects. */
void stops(void) {
    exchange all[] = {{.block = 0}, plan(ALLTOALL, source, target, SHORT), plan(ALLTOALL, source, target, SHORT)};
    move_by(&all[2], ROOM(SHORT));
    ucc_team_h first = team, second = new_team(UCC_COLLECTIVE_POST_ORDERED);
    ucc_coll_req_h requests[] = {begin_long_block(&all[0]), NULL, NULL};
    strike(SIGSTOP);
    requests[1] = post(&all[1]);
    team = second;
    requests[2] = post(&all[2]);
    team = first;
    if (rank != 0) {
        doze_for(3.5);
        CHECK(ucc_collective_test(requests[0]) >= UCC_OK);
        EXPECT(UCC_INPROGRESS, ucc_collective_test(requests[1]));
        EXPECT(UCC_INPROGRESS, ucc_collective_test(requests[2]));
    }
    resume();
    for (size_t index = 0; index < COUNT(all); index++) OK(finish(requests[index]));
    for (size_t index = 0; index < COUNT(all); index++) verify(&all[index]);
    drop_buffer(all[0].to);
    destroy_team(second);
}

/* The others give up a team in the middle of a block, and one that has not connected. */
void abort_while_stopped(void) {
    exchange e, early = plan(ALLTOALL, source, new_buffer(target->kind, ROOM(SHORT)), SHORT);
    ucc_team_h second = new_team(UCC_COLLECTIVE_POST_ORDERED);
    ucc_coll_req_h request = begin_long_block(&e);
    strike(SIGSTOP);
    if (rank == 0) {
        EXPECT(UCC_ERR_NO_MESSAGE, finish(request));
        destroy_team(team);
        team = second;
        EXPECT(UCC_ERR_NO_MESSAGE, finish(post(&early)));
        destroy_team(team);
    } else {
        abort_promptly(request, e.to);
        team = second;
        abort_promptly(post(&early), early.to);
    }
    prepare(&e);
    resume();
    /* This makes progress until rank 0 has done all that it still could. */
    team = new_team(UCC_COLLECTIVE_POST_ORDERED);
    warmed_up(target, SHORT);
    if (rank != 0 && e.to->kind == MALLOC) verify_untouched(&e);
    drop_buffer(e.to);
    drop_buffer(early.to);
}

/* JOB_CUT is a command that cuts the job's own network. The link timeout is 2s, and probes are a second apart. */
void cut_link(void) {
    exchange e = warmed_up(target, SHORT);
    CHECK(rank != 0 || (getenv("JOB_CUT") && system(getenv("JOB_CUT")) == 0));
    barrier();
    hear_of_it(post(&e), 5);
}
