/* Scenarios about what a group costs while it does nothing, and about who hears of its memory. */
#define _GNU_SOURCE
#include <glob.h>
#include <signal.h>

#include "client.h"

static long field_of(const char *path, const char *name) {
    char line[256];
    long value = -1;
    FILE *file = fopen(path, "r");
    while (file && fgets(line, sizeof line, file))
        if (!strncmp(line, name, strlen(name))) value = atol(line + strlen(name));
    if (file) fclose(file);
    return value;
}

static long count_lines(const char *path, const char *word) {
    char line[512];
    long count = 0;
    FILE *file = fopen(path, "r");
    while (file && fgets(line, sizeof line, file)) count += strstr(line, word) != NULL;
    if (file) fclose(file);
    return count;
}

/* How often the group's thread has gone to sleep. */
static long sleeps_of_the_thread(void) {
    glob_t threads;
    long sleeps = -1;
    REQUIRE(glob("/proc/self/task/*/status", 0, NULL, &threads) == 0);
    for (size_t index = 0; index < threads.gl_pathc; index++)
        if (count_lines(threads.gl_pathv[index], "putlane-group"))
            sleeps = field_of(threads.gl_pathv[index], "voluntary_ctxt_switches:");
    globfree(&threads);
    REQUIRE(sleeps >= 0);
    return sleeps;
}

static long shared_kib(void) { return field_of("/proc/self/status", "RssShmem:"); }

/* After relayed puts the thread stops waking and the staging rings shrink, and the next put still lands by itself. */
void idle_group(void) {
    enum { SIZE = 1024, PUTS = 8192 };
    job j = open_job(DATA + SIZE);
    char *source = pattern(rank + 1, SIZE);
    long before = shared_kib();
    for (int put = 0; put < PUTS; put++) OK(putlane_put(j.window, next, DATA, source, SIZE));
    OK(putlane_barrier(j.group));
    /* On tcp, host buffers pass through no ring. */
    REQUIRE(shared_kib() > before + 2048 || !strcmp(getenv("TEST_LANE"), "tcp"));
    double end = seconds() + PATIENCE_MS / 1000;
    for (; shared_kib() > before + 512; usleep(100000)) REQUIRE(seconds() < end);
    meet();
    for (long sleeps = -3; sleeps_of_the_thread() > sleeps + 2; usleep(500000)) {
        REQUIRE(seconds() < end);
        sleeps = sleeps_of_the_thread();
    }
    meet();
    OK(putlane_put_signal(j.window, next, DATA, source, SIZE, 0, 1));
    for (; word_at(j.memory) == 0; usleep(1000)) REQUIRE(seconds() < end);
    REQUIRE(holds(j.memory + DATA, previous + 1, SIZE));
    free(source);
    close_job(j);
}

/* Many windows in one allocation take one mapping of each peer's, and no descriptor each. */
void windows_share_their_allocation(void) {
    enum { WINDOWS = 200, SIZE = 8192 };
    putlane_group_t *group = join();
    putlane_window_t *windows[WINDOWS];
    char *memory = allocate(WINDOWS * SIZE);
    OK(putlane_window_register(group, memory, SIZE, &windows[0]));
    long mappings = count_lines("/proc/self/maps", "memfd:");
    int lowest_free = dup(1);
    close(lowest_free);
    for (int index = 1; index < WINDOWS; index++) OK(putlane_window_register(group, memory + index * SIZE, SIZE, &windows[index]));
    REQUIRE(count_lines("/proc/self/maps", "memfd:") == mappings);
    int probes[16];
    for (int index = 0; index < 16; index++) probes[index] = dup(1);
    REQUIRE(probes[15] < lowest_free + 64);
    for (int index = 0; index < 16; index++) close(probes[index]);
    for (int index = 0; index < WINDOWS; index++) OK(putlane_put_signal(windows[index], next, 8, NULL, 0, 0, index + 1));
    for (int index = 0; index < WINDOWS; index++) {
        OK(putlane_wait_signal(windows[index], 0, 1, PATIENCE_MS));
        REQUIRE(word_at(memory + index * SIZE) == (uint64_t)index + 1);
        OK(putlane_window_deregister(windows[index], PATIENCE_MS));
    }
    OK(putlane_group_destroy(group));
    release(memory);
}

/* Rank 1 is stopped and has imported nothing. Were it told of each unmap, its socket would fill and time out. */
void only_importers_hear(void) {
    static char memory[8];
    putlane_group_t *group = join();
    pid_t stopped = largest(rank == 1 ? getpid() : 0);
    if (rank == 0) {
        putlane_map_t *map;
        kill(stopped, SIGSTOP);
        for (int cycle = 0; cycle < 20000; cycle++) {
            OK(putlane_map(group, memory, sizeof memory, &map));
            OK(putlane_unmap(map));
        }
        sleep(4);
        putlane_status_t status = putlane_group_status(group);
        kill(stopped, SIGCONT);
        OK(status);
    }
    OK(putlane_barrier(group));
    OK(putlane_group_destroy(group));
}
