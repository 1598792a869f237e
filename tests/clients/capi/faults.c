/* Scenarios in which a peer dies or stops. The last rank is the victim. */
#include <pthread.h>
#include <signal.h>

#include "client.h"

/* More than any ring or socket buffer holds, so that a relayed put is sure to be caught in the middle. */
enum { LONG = 48 * MIB };

static int is_victim(void) { return rank == ranks - 1; }

static void die_if_victim(void) {
    if (is_victim()) raise(SIGKILL);
}

static void names_the_victim(void) {
    char name[32];
    snprintf(name, sizeof name, "rank %d: lost peer ", ranks - 1);
    SAYS(name);
    SAYS(" on lane ");
}

static void clean_up(job j) {
    SOON(REQUIRE(putlane_window_deregister(j.window, PATIENCE_MS) != PUTLANE_OK));
    SOON(OK(putlane_group_destroy(j.group)));
    release(j.memory);
}

static int gather_and_die(const void *mine, void *all, size_t size, void *user) {
    int status = allgather(mine, all, size, user);
    die_if_victim();
    return status;
}

void death_while_joining(void) {
    putlane_group_t *group;
    SOON(EXPECT(PUTLANE_ERROR_REMOTE, putlane_group_create(rank, ranks, gather_and_die, NULL, PATIENCE_MS, &group)));
    SAYS("rank 1");
}

void death_while_registering(void) {
    job j = open_job(4096);
    putlane_window_t *window;
    meet();
    die_if_victim();
    SOON(EXPECT(PUTLANE_ERROR_REMOTE, putlane_window_register(j.group, j.memory, 4096, &window)));
    names_the_victim();
    clean_up(j);
}

/* Rank 0 is waiting, and any other survivor is making no call that waits. */
void death_while_idle(void) {
    job j = open_job(4096);
    meet();
    die_if_victim();
    if (rank == 0) SOON(EXPECT(PUTLANE_ERROR_REMOTE, putlane_wait_signal(j.window, 0, 1, PATIENCE_MS)));
    else SOON(while (putlane_group_status(j.group) == PUTLANE_OK) usleep(1000));
    names_the_victim();
    EXPECT(PUTLANE_ERROR_REMOTE, putlane_put(j.window, ranks - 1, 0, "", 1));
    EXPECT(PUTLANE_ERROR_REMOTE, putlane_flush(j.group, PATIENCE_MS));
    EXPECT(PUTLANE_ERROR_REMOTE, putlane_barrier(j.group));
    clean_up(j);
}

void death_of_the_origin(void) {
    job j = open_job(DATA + LONG);
    meet();
    if (is_victim()) OK(putlane_put(j.window, 0, DATA, j.memory + DATA, LONG)), usleep(1000);
    die_if_victim();
    SOON(EXPECT(PUTLANE_ERROR_REMOTE, putlane_wait_signal(j.window, 0, 1, PATIENCE_MS)));
    names_the_victim();
    clean_up(j);
}

void death_of_the_target(void) {
    job j = open_job(DATA + LONG);
    putlane_status_t status = PUTLANE_OK;
    meet();
    if (is_victim()) OK(putlane_wait_signal(j.window, 0, 1, PATIENCE_MS));
    die_if_victim();
    OK(putlane_put_signal(j.window, 1, 0, NULL, 0, 0, 1));
    SOON(while (status == PUTLANE_OK) {
        status = putlane_put(j.window, 1, DATA, j.memory + DATA, LONG);
        if (status == PUTLANE_OK) status = putlane_flush(j.group, PATIENCE_MS);
    });
    EXPECT(PUTLANE_ERROR_REMOTE, status);
    names_the_victim();
    clean_up(j);
}

/* The stream is released while the host is stuck in the driver, and the signal queued behind the wait stays away. */
void death_under_a_stream(void) {
    job j = open_job(4096);
    if (!is_victim()) {
        OK(putlane_wait_signal_on_stream(j.window, 0, 1, stream));
        OK(putlane_put_signal_on_stream(j.window, rank, 0, NULL, 0, 8, 1, stream));
    }
    meet();
    die_if_victim();
    SOON(wait_for_the_context(); await_stream());
    EXPECT(PUTLANE_ERROR_REMOTE, putlane_group_status(j.group));
    names_the_victim();
    REQUIRE(word_at(j.memory + 8) == 0);
    clean_up(j);
}

/* It runs in a network namespace of its own, with a PUTLANE_LINK_TIMEOUT of 2 s. */
void cut_link(void) {
    job j = open_job(4096);
    meet();
    const char *cut =
        "nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; policy drop; }'";
    if (rank == 0) REQUIRE(system(cut) == 0);
    meet();
    if (rank == 0) OK(putlane_put(j.window, 1, DATA, "lost", 4));
    SOON(EXPECT(PUTLANE_ERROR_REMOTE,
                rank ? putlane_wait_signal(j.window, 0, 1, PATIENCE_MS) : putlane_flush(j.group, PATIENCE_MS)));
    SAYS(strcmp(getenv("TEST_LANE"), "tcp") ? "on lane ucx" : "on lane tcp");
    clean_up(j);
}

/* The victim starts a long put, into the map if there is one, and stops. Rank 0 gets its process id once it has. */
static pid_t stop_in_a_put(job j, putlane_map_t *map) {
    fill(j.memory + DATA, is_victim(), LONG);
    pid_t victim = largest(is_victim() ? getpid() : 0);
    if (is_victim()) {
        char *source = j.memory + DATA;
        OK(map ? putlane_map_put(map, DATA, source, LONG) : putlane_put(j.window, 0, DATA, source, LONG));
        /* Long enough for the put to get under way, and far too short for it to end. */
        for (double until = seconds() + 0.001; seconds() < until;) OK(putlane_test(j.group, &(int){0}));
        raise(SIGSTOP);
        return 0;
    }
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", victim);
    while (state != 'T') {
        FILE *file = fopen(path, "r");
        REQUIRE(file && fscanf(file, "%*d %*s %c", &state) == 1 && !fclose(file));
        usleep(100);
    }
    return victim;
}

/* It runs with a PUTLANE_LINK_TIMEOUT of 2 s. */
void stopped_peer(void) {
    job j = open_job(DATA + LONG);
    pid_t victim = stop_in_a_put(j, NULL);
    if (victim) {
        OK(putlane_put_signal(j.window, 1, 0, NULL, 0, 8, 1));
        EXPECT(is_mapped(j, 1) ? PUTLANE_OK : PUTLANE_TIMEOUT, putlane_flush(j.group, 500));
        EXPECT(PUTLANE_TIMEOUT, putlane_wait_signal(j.window, 0, 1, 3000));
        REQUIRE(kill(victim, SIGCONT) == 0);
    } else {
        OK(putlane_put_signal(j.window, 0, 0, NULL, 0, 0, 1));
        OK(putlane_flush(j.group, PATIENCE_MS));
    }
    OK(putlane_wait_signal(j.window, 8 * rank, 1, PATIENCE_MS));
    REQUIRE(holds(j.memory + DATA, 1, LONG));
    close_job(j);
}

/* Where the stopped peer has mapped the memory, only the promptness is promised. */
void no_late_write(void) {
    job j = open_job(DATA + LONG);
    int is_relayed = !is_mapped(j, next);
    pid_t victim = stop_in_a_put(j, NULL);
    if (victim) {
        OK(putlane_put(j.window, 1, 0, j.memory, DATA));
        SOON(EXPECT(PUTLANE_ERROR_REMOTE, putlane_window_deregister(j.window, 100)));
        fill(j.memory, 0, DATA + LONG);
        REQUIRE(kill(victim, SIGCONT) == 0);
    } else {
        SOON(while (putlane_put_signal(j.window, 0, DATA, "stray", 5, 0, 1) == PUTLANE_OK) usleep(1000));
        EXPECT(PUTLANE_ERROR_REMOTE, putlane_group_status(j.group));
    }
    meet();
    REQUIRE(!victim || !is_relayed || holds(j.memory, 0, DATA + LONG));
    SOON(OK(putlane_group_destroy(j.group)));
}

/* The put ends the group, whether it was caught on its way or comes too late, unless it had landed already. */
void no_late_write_after_unmap(void) {
    job j = {.group = join(), .memory = allocate(DATA + LONG)};
    putlane_handle_t mine, all[2];
    putlane_map_t *ours, *theirs;
    OK(putlane_map(j.group, j.memory, DATA + LONG, &ours));
    OK(putlane_export(ours, &mine));
    REQUIRE(allgather(&mine, all, sizeof mine, NULL) == 0);
    OK(putlane_import(j.group, &all[next], &theirs));
    pid_t victim = stop_in_a_put(j, theirs);
    if (victim) {
        SOON(OK(putlane_unmap(ours)));
        int has_landed = holds(j.memory + DATA, 1, LONG);
        fill(j.memory, 0, DATA + LONG);
        REQUIRE(kill(victim, SIGCONT) == 0);
        REQUIRE(largest(0) == PUTLANE_ERROR_REMOTE || has_landed);
        REQUIRE(holds(j.memory, 0, DATA + LONG));
    } else {
        SOON(largest(putlane_flush(j.group, PATIENCE_MS)));
    }
    SOON(OK(putlane_group_destroy(j.group)));
}

/* The fake driver refuses one rank's kernels. */
void gpu_failure(void) {
    job j = open_job(4096);
    meet();
    if (is_victim()) {
        setenv("FAKE_CUDA_REFUSE", "cuLaunchKernel", 1);
        EXPECT(PUTLANE_ERROR_CUDA, putlane_put_signal_on_stream(j.window, 0, DATA, j.memory, 16, 0, 1, stream));
    } else {
        SOON(EXPECT(PUTLANE_ERROR_REMOTE, putlane_wait_signal(j.window, 0, 1, PATIENCE_MS)));
    }
    SAYS("cuLaunchKernel");
    meet();
    clean_up(j);
}

static void *abort_soon(void *group) {
    usleep(200000);
    OK(putlane_group_abort(group));
    return NULL;
}

/* With puts open in both directions, a stream waiting, and the peer stopped. */
void abort_from_a_thread(void) {
    job j = open_job(DATA + LONG);
    char *source = allocate(LONG);
    pid_t victim = stop_in_a_put(j, NULL);
    if (victim) {
        pthread_t thread;
        OK(putlane_put(j.window, 1, DATA, source, LONG));
        if (is_gpu) OK(putlane_wait_signal_on_stream(j.window, 0, 1, stream));
        REQUIRE(pthread_create(&thread, NULL, abort_soon, j.group) == 0);
        SOON(EXPECT(PUTLANE_ERROR_USAGE, putlane_wait_signal(j.window, 0, 1, PATIENCE_MS)));
        pthread_join(thread, NULL);
        if (is_gpu) SOON(await_stream());
        SOON(EXPECT(PUTLANE_ERROR_USAGE, putlane_window_deregister(j.window, PATIENCE_MS)));
        SOON(OK(putlane_group_destroy(j.group)));
        REQUIRE(kill(victim, SIGCONT) == 0);
    } else {
        SOON(EXPECT(PUTLANE_ERROR_REMOTE, putlane_wait_signal(j.window, 0, 1, PATIENCE_MS)));
        SAYS("rank 0 aborted the group");
        clean_up(j);
    }
    meet();
}
