#include "client.h"

int next, previous;

putlane_group_t *join(void) {
    putlane_group_t *group;
    OK(putlane_group_create(rank, ranks, allgather, NULL, PATIENCE_MS, &group));
    return group;
}

job open_job(size_t size) {
    job j = {.group = join(), .memory = allocate(size)};
    const char *lane, *expected = getenv("TEST_LANE");
    OK(putlane_window_register(j.group, j.memory, size, &j.window));
    OK(putlane_window_lane(j.window, next, &lane));
    REQUIRE(!expected || !strcmp(lane, expected));
    return j;
}

void close_job(job j) {
    OK(putlane_window_deregister(j.window, PATIENCE_MS));
    OK(putlane_group_destroy(j.group));
    release(j.memory);
}

int is_mapped(job j, int peer) {
    void *pointer;
    OK(putlane_window_pointer(j.window, peer, &pointer));
    return pointer != NULL;
}

void meet(void) { largest(0); }

int main(int argc, char **argv) {
    if (argc != 4) fail("usage: client SCENARIO MEMORY RANKS");
    void (*scenario)(void) = NULL;
#define CHOOSE(name) scenario = strcmp(argv[1], #name) ? scenario : name;
    SCENARIOS(CHOOSE)
    REQUIRE(scenario && putlane_api_version() == PUTLANE_API_VERSION);
    launch(number("RANKS", argv[3], 1, 1024));
    next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    choose_memory(argv[2]);
    scenario();
    printf("rank %d passed\n", rank);
    finish(0);
}
