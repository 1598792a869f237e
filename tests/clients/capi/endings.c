/* Scenarios in which a group ends in an ordinary way, and nobody dies or stops. */
#include "client.h"

#include <fcntl.h>
#include <sys/syscall.h>

/* Their revocations are far more than a socket holds. */
enum { MAPS = 20000 };

/* Rank 0 ends many maps that the others have imported, so whatever it says next waits in a queue. */
static putlane_group_t *unmap_many(void) {
    static char memory[MAPS];
    static putlane_map_t *maps[MAPS];
    static _Alignas(8) putlane_handle_t handles[MAPS];
    putlane_group_t *group = join();
    putlane_window_t *window;
    for (int index = 0; rank == 0 && index < MAPS; index++) {
        OK(putlane_map(group, memory + index, 1, &maps[index]));
        OK(putlane_export(maps[index], &handles[index]));
    }
    OK(putlane_window_register(group, handles, sizeof handles, &window));
    for (int peer = 1; rank == 0 && peer < ranks; peer++) OK(putlane_put(window, peer, 0, handles, sizeof handles));
    OK(putlane_window_deregister(window, PATIENCE_MS));
    for (int index = 0; rank > 0 && index < MAPS; index++) OK(putlane_import(group, &handles[index], &maps[index]));
    OK(putlane_barrier(group));
    for (int index = 0; rank == 0 && index < MAPS; index++) OK(putlane_unmap(maps[index]));
    return group;
}

/* The others' barrier must end although rank 0 never calls again. */
void exit_after_many_unmaps(void) { OK(putlane_barrier(unmap_many())); }

/* The others must learn that rank 0 has left, and not take it for dead. */
void destroy_after_many_unmaps(void) {
    putlane_group_t *group = unmap_many();
    if (rank == 0) OK(putlane_group_destroy(group));
    meet();
    if (rank == 0) return;
    /* Long enough for a closed socket to count as a loss. */
    usleep(600000);
    OK(putlane_group_status(group));
    OK(putlane_group_destroy(group));
}

static job used_job(void) {
    job j = open_job(4096);
    OK(putlane_put_signal(j.window, next, DATA, "data", 4, 0, 1));
    OK(putlane_wait_signal(j.window, 0, 1, PATIENCE_MS));
    return j;
}

/* A wait that is cut short stops its group's signals. The next group has the same kernels, and must start afresh. */
void new_group_after_a_cut_wait(void) {
    job j = used_job();
    OK(putlane_wait_signal_on_stream(j.window, 8, 1, stream));
    meet();
    OK(putlane_group_abort(j.group));
    await_stream();
    OK(putlane_group_destroy(j.group));
    release(j.memory);
    close_job(used_job());
}

/* The reset takes our stream, our kernels and the pinning of our host memory with it. */
void context_reset(void) {
    job j = used_job();
    putlane_window_t *window;
    OK(putlane_window_deregister(j.window, PATIENCE_MS));
    release(j.memory);
    reset_context();
    OK(putlane_barrier(j.group));
    j.memory = allocate(4096);
    REQUIRE(putlane_window_register(j.group, j.memory, 4096, &window) != PUTLANE_OK);
    SAYS("reset");
    OK(putlane_barrier(j.group));
    OK(putlane_group_destroy(j.group));
    release(j.memory);

    /* A new group works in the new context. This time the window outlives it, which only VMM memory can. */
    j = used_job();
    if (is_private) return close_job(j);
    void *peer;
    OK(putlane_window_pointer(j.window, next, &peer));
    OK(putlane_barrier(j.group));
    reset_context();
    meet();
    putlane_status_t status = putlane_wait_signal(j.window, 0, 2, PATIENCE_MS);
    REQUIRE(status == PUTLANE_ERROR_CUDA || status == PUTLANE_ERROR_REMOTE);
    SAYS("reset");
    REQUIRE(putlane_put(j.window, next, DATA, "late", 4) != PUTLANE_OK);
    OK(putlane_group_destroy(j.group));
    release(j.memory);
    REQUIRE(!is_known_to_the_driver(j.memory) && !is_known_to_the_driver(peer));
}

/* It ends in the way that the job's number chooses: by destroying its group, by `exit`, or by `_exit` with a window left. */
void small_job(void) {
    enum { SIZE = 300000 };
    int ending = atoi(getenv("TEST_JOB")) % 3, machine = open(getenv("TEST_ODD_RANKS_IN"), O_RDONLY);
    REQUIRE(rank % 2 == 0 || syscall(SYS_setns, machine, 0) == 0);
    job j = open_job(DATA + 2 * SIZE);
    for (unsigned step = 1; step <= 3; step++) {
        size_t size = step == 2 ? 100 : SIZE;
        fill(j.memory + DATA + SIZE, 4 * step + rank, size);
        OK(putlane_put_signal(j.window, next, DATA, j.memory + DATA + SIZE, size, 0, step));
        OK(putlane_wait_signal(j.window, 0, step, PATIENCE_MS));
        REQUIRE(holds(j.memory + DATA, 4 * step + previous, size));
        OK(putlane_barrier(j.group));
    }
    if (ending == 0) close_job(j);
    if (ending == 2) dprintf(STDOUT_FILENO, "rank %d passed\n", rank), _exit(0);
}

/* Rank 1 leaves while the socket that carries its farewell loses everything, and its other socket does not. */
void lost_farewell(void) {
    const char *lose = "nft 'add table inet loss; add chain inet loss in { type filter hook input priority 0; };"
                       "add rule inet loss in tcp sport 50001 drop'";
    setenv("PUTLANE_PORT_RANGE", rank ? "50001" : "50000", 1);
    putlane_group_t *group = join();
    meet();
    if (rank == 0) REQUIRE(system(lose) == 0);
    meet();
    if (rank == 0) REQUIRE(system("sleep 2; nft delete table inet loss") == 0);
    if (rank == 1) OK(putlane_group_destroy(group));
    meet();
    if (rank == 1) return;
    usleep(600000);
    OK(putlane_group_status(group));
    OK(putlane_group_destroy(group));
}
