/* Scenarios about what the library takes, and gives back. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <malloc.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "client.h"

static long entries(const char *path) {
    DIR *folder = opendir(path);
    long count = 0;
    REQUIRE(folder);
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static long mappings(void) {
    FILE *file = fopen("/proc/self/maps", "r");
    long count = 0;
    for (int byte; (byte = getc(file)) != EOF;) count += byte == '\n';
    fclose(file);
    return count;
}

static void pass_a_block(job j, size_t size, uint64_t round) {
    OK(putlane_put_signal(j.window, next, DATA, j.memory + DATA + size, size, 0, round));
    OK(putlane_wait_signal(j.window, 0, round, PATIENCE_MS));
}

static void cycle(int aborts) {
    enum { SIZE = 5000 };
    job j = open_job(DATA + 2 * SIZE);
    putlane_map_t *map;
    fill(j.memory + DATA + SIZE, rank + 1, SIZE);
    pass_a_block(j, SIZE, 1);
    REQUIRE(holds(j.memory + DATA, previous + 1, SIZE));
    if (!aborts) return close_job(j);
    OK(putlane_map(j.group, j.memory, SIZE, &map));
    OK(putlane_put(j.window, next, DATA, j.memory + DATA + SIZE, SIZE));
    meet();
    OK(putlane_group_abort(j.group));
    OK(putlane_group_destroy(j.group));
    release(j.memory);
}

/* The fake driver's GPU memory shows as descriptors and mappings. */
void cycles(void) {
    /* Starting UCX or a CUDA context takes far longer than a cycle, so one job keeps them started. */
    job keeper = open_job(4096);
    long descriptors[2], threads[2], mapped[2], heap[2];
    for (int part = 0; part < 2; part++) {
        int count = part ? number("TEST_CYCLES", getenv("TEST_CYCLES"), 1, 100000) : 10;
        for (int done = 0; done < count; done++) cycle(0), cycle(1);
        /* A thread that has been joined is listed for a moment longer. */
        usleep(50000);
        for (int tries = 0; part && tries < 500 && entries("/proc/self/task") > threads[0]; tries++) usleep(10000);
        descriptors[part] = entries("/proc/self/fd"), threads[part] = entries("/proc/self/task");
        mapped[part] = mappings(), heap[part] = mallinfo2().uordblks + mallinfo2().hblkhd;
    }
    printf("descriptors %+ld, threads %+ld, mappings %+ld, heap %+ld\n", descriptors[1] - descriptors[0],
           threads[1] - threads[0], mapped[1] - mapped[0], heap[1] - heap[0]);
    REQUIRE(descriptors[1] == descriptors[0] && threads[1] <= threads[0]);
    REQUIRE(mapped[1] <= mapped[0] + 4 && heap[1] < heap[0] + 16384);
    close_job(keeper);
}

static int alone(const void *mine, void *all, size_t size, void *user) {
    (void)user;
    memcpy(all, mine, size);
    return 0;
}

void fork_and_exit(void) {
    job j = open_job(DATA + 2 * MIB);
    for (unsigned round = 1; round <= 3; round++) {
        int status;
        pid_t child = fork();
        if (child == 0) {
            putlane_group_t *own;
            REFUSED(putlane_put(j.window, next, 0, "", 1));
            REFUSED(putlane_group_destroy(j.group));
            OK(putlane_group_create(0, 1, alone, NULL, PATIENCE_MS, &own));
            OK(putlane_barrier(own));
            exit(0);
        }
        REQUIRE(waitpid(child, &status, 0) == child && status == 0);
        fill(j.memory + DATA + MIB, round, MIB);
        pass_a_block(j, MIB, round);
        REQUIRE(holds(j.memory + DATA, round, MIB));
        OK(putlane_barrier(j.group));
    }
    meet();
    OK(putlane_put(j.window, next, DATA, j.memory + DATA + MIB, MIB));
}

/* Each step of making a group and a window gets its turn to fail on rank 0. */
void few_descriptors(void) {
    struct rlimit usual, tight;
    char *memory = allocate(4096);
    int spare = 0;
    getrlimit(RLIMIT_NOFILE, &usual);
    /* Less `.`, `..` and the listing's own. */
    const long open = entries("/proc/self/fd") - 3;
    for (putlane_status_t status; spare < 64; spare++) {
        putlane_group_t *group = NULL;
        putlane_window_t *window;
        tight = usual, tight.rlim_cur = rank ? usual.rlim_cur : (rlim_t)(open + spare);
        REQUIRE(setrlimit(RLIMIT_NOFILE, &tight) == 0);
        SOON(status = putlane_group_create(rank, ranks, allgather, NULL, PATIENCE_MS, &group));
        if (status == PUTLANE_OK) SOON(status = putlane_window_register(group, memory, 4096, &window));
        if (status != PUTLANE_OK && rank == 0) SAYS("ulimit -n");
        status = largest(status);
        if (status == PUTLANE_OK) OK(putlane_window_deregister(window, PATIENCE_MS));
        if (group) OK(putlane_group_destroy(group));
        REQUIRE(setrlimit(RLIMIT_NOFILE, &usual) == 0 && entries("/proc/self/fd") - 3 == open);
        if (status == PUTLANE_OK) break;
    }
    REQUIRE(spare > 2 && spare < 64);
}

/* It runs with tests/doubles/count_allocations.c preloaded. */
void no_allocation(void) {
    unsigned long (*allocations)(void) = (unsigned long (*)(void))dlsym(RTLD_DEFAULT, "putlane_allocations");
    unsigned long before = 0;
    job j = open_job(DATA + 2 * MIB);
    REQUIRE(allocations && allocations() > 0);
    const size_t sizes[] = {8, 4096, 70000, MIB};
    char *outside = allocate(MIB);
    for (unsigned round = 0; round < 100; round++) {
        if (round == 20) before = allocations();
        /* These pauses end a burst of relayed puts, and then close its stream. */
        if (round == 50 || round == 70) usleep(round == 50 ? 50000 : 700000);
        putlane_ticket_t ticket;
        OK(putlane_try_put(j.window, next, DATA, outside, sizes[round % 4], &ticket));
        pass_a_block(j, sizes[round % 4], round + 1);
        OK(putlane_put_add(j.window, next, 0, NULL, 0, 128, 1));
        OK(putlane_flush(j.group, PATIENCE_MS));
        OK(putlane_get(j.window, next, DATA, outside, sizes[round % 4]));
    }
    REQUIRE(allocations() == before);
    meet();
    release(outside);
    close_job(j);
}

static int gather_with_rank_0_late(const void *mine, void *all, size_t size, void *user) {
    int status = allgather(mine, all, size, user);
    if (rank == 0) sleep(1);
    return status;
}

/* Every other rank has called rank 0 before it first looks. */
void large_group(void) {
    struct rlimit descriptors;
    getrlimit(RLIMIT_NOFILE, &descriptors);
    descriptors.rlim_cur = descriptors.rlim_max;
    REQUIRE(setrlimit(RLIMIT_NOFILE, &descriptors) == 0);
    putlane_group_t *group;
    putlane_handle_t mine, *all = calloc(ranks, sizeof mine);
    putlane_map_t *ours, *theirs;
    char *memory = allocate(4096), *greeting = pattern(rank + 1, 4096);
    OK(putlane_group_create(rank, ranks, gather_with_rank_0_late, NULL, 3 * PATIENCE_MS, &group));
    OK(putlane_map(group, memory, 4096, &ours));
    OK(putlane_export(ours, &mine));
    REQUIRE(allgather(&mine, all, sizeof mine, NULL) == 0);
    OK(putlane_import(group, &all[next], &theirs));
    OK(putlane_map_put(theirs, 0, greeting, 4096));
    OK(putlane_barrier(group));
    REQUIRE(holds(memory, previous + 1, 4096));
    OK(putlane_group_destroy(group));
}

/* As a daemon's, or after `2>&-`. They are closed before the library starts, and again in each later step. */
static void close_streams(void) {
    for (int number = 0; number < 3; number++) close(number);
}

static void require_streams_lead_nowhere(void) {
    for (int number = 0; number < 3; number++) REQUIRE(write(number, "stray text", 10) < 0);
}

void closed_streams(void) {
    int output = dup(1);
    job j;
    close_streams();
    j.memory = allocate(4096);
    require_streams_lead_nowhere();
    close_streams();
    j.group = join();
    /* UCX's own thread accepts sockets until data has passed, and would take any number that is free meanwhile. */
    OK(putlane_window_register(j.group, j.memory, 4096, &j.window));
    OK(putlane_put(j.window, next, 0, "", 1));
    OK(putlane_window_deregister(j.window, PATIENCE_MS));
    require_streams_lead_nowhere();
    close_streams();
    OK(putlane_window_register(j.group, j.memory, 4096, &j.window));
    require_streams_lead_nowhere();
    REFUSED(putlane_put(j.window, next, 5000, "x", 1));
    OK(putlane_barrier(j.group));
    REQUIRE(holds(j.memory, 0, 4096));
    close_job(j);
    REQUIRE(dup2(output, 1) == 1);
}

static void limit_file_size(rlim_t bytes) { REQUIRE(setrlimit(RLIMIT_FSIZE, &(struct rlimit){bytes, bytes}) == 0); }

/* The smallest staging ring and its header take 320 KiB. */
void small_file_limit(void) {
    enum { LEAST = 320 << 10, SIZE = 3 * MIB };
    putlane_group_t *group;
    void *memory;
    limit_file_size(LEAST);
    job j = open_job(DATA + 2 * SIZE);
    fill(j.memory + DATA + SIZE, rank + 1, SIZE);
    pass_a_block(j, SIZE, 1);
    REQUIRE(holds(j.memory + DATA, previous + 1, SIZE));
    close_job(j);
    OK(putlane_alloc_host(LEAST, &memory));
    EXPECT(PUTLANE_ERROR_SYSTEM, putlane_alloc_host(LEAST + 1, &memory));
    SAYS("ulimit -f");
    limit_file_size(LEAST - 1);
    SOON(REQUIRE(putlane_group_create(rank, ranks, allgather, NULL, PATIENCE_MS, &group) != PUTLANE_OK));
    REQUIRE(largest(strstr(putlane_last_error(), "ulimit -f") != NULL));
}

/* Rank 0 runs out of address space. Every rank gets an error, and the group goes on. */
void windows_until_memory_runs_out(void) {
    static _Alignas(8) char memory[64];
    putlane_group_t *group = join();
    putlane_window_t *window;
    struct rlimit before;
    long pages, count = 0;
    FILE *sizes = fopen("/proc/self/statm", "r");
    REQUIRE(fscanf(sizes, "%ld", &pages) == 1 && fclose(sizes) == 0 && getrlimit(RLIMIT_AS, &before) == 0);
    if (rank == 0) REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){pages * getpagesize() + 8 * MIB, before.rlim_max}) == 0);
    while (putlane_window_register(group, memory, sizeof memory, &window) == PUTLANE_OK) count++;
    SAYS(rank ? "rank 0" : "ulimit -v");
    REQUIRE(count > 100);
    OK(putlane_barrier(group));
    REQUIRE(setrlimit(RLIMIT_AS, &before) == 0);
    OK(putlane_window_register(group, memory, sizeof memory, &window));
    OK(putlane_barrier(group));
}
