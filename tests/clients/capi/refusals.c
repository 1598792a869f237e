/* Scenarios in which the caller is at fault. */
#include <sys/mman.h>

#include "client.h"

static void still_works(job j, uint64_t value) {
    OK(putlane_put_signal(j.window, next, DATA, &value, 8, 0, value));
    OK(putlane_wait_signal(j.window, 0, value, PATIENCE_MS));
    REQUIRE(word_at(j.memory + DATA) == value);
    OK(putlane_barrier(j.group));
}

/* Each refusal logs one line, and the test counts them. */
void bad_input(void) {
    enum { SIZE = 1024 };
    job j = open_job(SIZE);
    putlane_group_t *group;
    putlane_window_t *gone;
    putlane_map_t *map;
    char bytes[SIZE + 1] = {1}, *read_only = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void *pointer;
    OK(putlane_window_register(j.group, j.memory, SIZE, &gone));
    OK(putlane_window_deregister(gone, PATIENCE_MS));
    const putlane_status_t statuses[] = {
        putlane_put(j.window, next, 0, bytes, SIZE + 1),
        putlane_put(j.window, next, SIZE, bytes, 1),
        putlane_put(j.window, next, SIZE_MAX, bytes, 2),
        putlane_put(j.window, next, 8, bytes, SIZE_MAX),
        putlane_put(j.window, ranks, 0, bytes, 1),
        putlane_put(j.window, -1, 0, bytes, 1),
        putlane_put(j.window, next, 0, NULL, 1),
        putlane_put(gone, next, 0, bytes, 1),
        putlane_put(NULL, next, 0, bytes, 1),
        putlane_put((putlane_window_t *)j.group, next, 0, bytes, 1),
        putlane_put_signal(j.window, next, DATA, bytes, 1, SIZE, 1),
        putlane_put_signal(j.window, next, DATA, bytes, 1, 4, 1),
        putlane_put_signal(j.window, next, 0, bytes, 16, 8, 1),
        putlane_put_on_stream(j.window, next, 0, bytes, 1, stream),
        putlane_put_add(j.window, next, DATA, bytes, 1, SIZE, 1),
        putlane_put_add(j.window, next, DATA, bytes, 1, 4, 1),
        putlane_put_add_on_stream(j.window, next, DATA, bytes, 1, 0, 1, stream),
        putlane_get(j.window, next, 1, bytes, SIZE),
        putlane_get(j.window, next, SIZE_MAX, bytes, 2),
        putlane_get(j.window, ranks, 0, bytes, 1),
        putlane_get(j.window, next, 0, NULL, 1),
        putlane_get(gone, next, 0, bytes, 1),
        putlane_try_get(j.window, next, 0, bytes, 1, NULL),
        putlane_wait_signal(j.window, SIZE, 1, PATIENCE_MS),
        putlane_wait_signal(j.window, 1, 0, PATIENCE_MS),
        putlane_wait_signal(gone, 0, 1, PATIENCE_MS),
        putlane_wait_signal_on_stream(j.window, is_gpu ? SIZE : 0, 1, stream),
        putlane_window_deregister(gone, PATIENCE_MS),
        putlane_window_pointer(j.window, ranks, &pointer),
        putlane_window_pointer(j.window, 0, NULL),
        putlane_map(j.group, NULL, 8, &map),
        putlane_map(j.group, bytes, 0, &map),
        putlane_map(j.group, bytes, SIZE_MAX, &map),
        putlane_map(j.group, read_only, 8, &map),
        putlane_import(j.group, NULL, &map),
        putlane_unmap((putlane_map_t *)j.window),
        putlane_group_create(2, 2, allgather, NULL, 1, &group),
        putlane_group_create(0, 1025, allgather, NULL, 1, &group),
        putlane_group_create(-1, 1, allgather, NULL, 1, &group),
        putlane_group_create(0, 1, NULL, NULL, 1, &group),
        putlane_group_destroy((putlane_group_t *)j.window),
        putlane_test(j.group, NULL),
        putlane_alloc_host(0, &pointer),
        putlane_alloc_gpu(0, SIZE_MAX, &pointer),
        putlane_free(bytes),
    };
    const size_t count = sizeof statuses / sizeof *statuses;
    for (size_t index = 0; index < count; index++)
        if (statuses[index] != PUTLANE_ERROR_ARGUMENT) fail("call %zu gave %d", index, statuses[index]);
    printf("refused %zu calls\n", count);
    OK(putlane_barrier(j.group));
    REQUIRE(holds(j.memory, 0, SIZE) && bytes[0] == 1);
    EXPECT(PUTLANE_TIMEOUT, putlane_wait_signal(j.window, 0, 1, 0));
    SOON(EXPECT(PUTLANE_TIMEOUT, putlane_wait_signal(j.window, 0, 1, 20)));
    meet();
    still_works(j, 1);
    close_job(j);
}

void unequal_windows(void) {
    job j = open_job(4096);
    putlane_window_t *window;
    int is_odd = rank == ranks - 1;
    EXPECT(PUTLANE_ERROR_USAGE, putlane_window_register(j.group, j.memory, is_odd ? 1000 : 2000, &window));
    SAYS("1000 bytes");
    SAYS("2000 bytes");
    char *wrong[] = {NULL, j.memory + 4};
    for (int index = 0; index < 2; index++)
        EXPECT(is_odd ? PUTLANE_ERROR_ARGUMENT : PUTLANE_ERROR_USAGE,
               putlane_window_register(j.group, is_odd ? wrong[index] : j.memory, 1000, &window));
    if (is_gpu) {
        uint64_t on_host[8];
        EXPECT(PUTLANE_ERROR_USAGE, putlane_window_register(j.group, is_odd ? (char *)on_host : j.memory, 64, &window));
    }
    still_works(j, 1);
    close_job(j);
}

void different_calls(void) {
    job j = open_job(4096);
    putlane_status_t status;
    SOON(status = rank ? putlane_barrier(j.group) : putlane_window_deregister(j.window, PATIENCE_MS));
    EXPECT(PUTLANE_ERROR_USAGE, status);
    SAYS("different collective calls");
    OK(putlane_group_destroy(j.group));
    REFUSED(putlane_put(j.window, next, 0, "", 1));
    REFUSED(putlane_group_destroy(j.group));
}

void one_rank_cannot_start(void) {
    putlane_group_t *group;
    if (rank == 1) setenv("PUTLANE_STAGING", "plenty", 1);
    SOON(EXPECT(rank == 1 ? PUTLANE_ERROR_USAGE : PUTLANE_ERROR_REMOTE,
                putlane_group_create(rank, ranks, allgather, NULL, PATIENCE_MS, &group)));
    SAYS(rank == 1 ? "PUTLANE_STAGING" : "rank 1 could not start");
    unsetenv("PUTLANE_STAGING");
    close_job(open_job(4096));
}

/* A rank that leaves in good order is missed only by the calls that need it. */
void a_rank_leaves(void) {
    putlane_group_t *group = join();
    char *memory = allocate(4096);
    putlane_handle_t mine, all[ranks];
    putlane_map_t *ours, *theirs[ranks];
    OK(putlane_map(group, memory, 4096, &ours));
    OK(putlane_export(ours, &mine));
    REQUIRE(allgather(&mine, all, sizeof mine, NULL) == 0);
    for (int peer = 0; peer < ranks; peer++) OK(putlane_import(group, &all[peer], &theirs[peer]));
    meet();
    if (rank == 2) {
        OK(putlane_map_put(theirs[0], 8, "farewell", 8));
        OK(putlane_group_destroy(group));
    }
    meet();
    if (rank < 2) {
        usleep(600000);
        REQUIRE(rank == 1 || !memcmp(&(uint64_t){word_at(memory + 8)}, "farewell", 8));
        OK(putlane_map_put(theirs[!rank], 0, "carry on", 8));
        OK(putlane_flush(group, PATIENCE_MS));
        REFUSED(putlane_map_put(theirs[2], 0, "too late", 8));
    }
    meet();
    if (rank == 2) return;
    REQUIRE(!memcmp(&(uint64_t){word_at(memory)}, "carry on", 8));
    SOON(EXPECT(PUTLANE_ERROR_REMOTE, putlane_barrier(group)));
    SAYS("rank 2 has left");
    OK(putlane_group_destroy(group));
}
