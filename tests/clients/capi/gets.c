/* Scenarios of gets, and of signals that add. */
#include "client.h"

/* Every rank gets from every rank, itself included, into each kind of destination, between guards. */
void gets_land(void) {
    const size_t sizes[] = {0, 1, 8, 4097, 65536, 3 * MIB + 3}, guard = 16, room = 3 * MIB + 256;
    job j = open_job(DATA + 2 * room);
    char *in_window = j.memory + DATA + room, *apart = allocate(room), *on_host = calloc(room, 1);
    for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++) {
        size_t size = sizes[index];
        fill(j.memory + DATA, index * 16 + rank + 1, size);
        OK(putlane_barrier(j.group));
        for (int peer = 0; peer < ranks; peer++) {
            unsigned seed = index * 16 + peer + 1;
            putlane_ticket_t ticket;
            OK(putlane_try_get(j.window, peer, DATA, in_window + guard, size, &ticket));
            for (int is_done = 0; !is_done;) OK(putlane_test_put(j.group, ticket, &is_done));
            REQUIRE(holds(in_window + guard, seed, size));
            OK(putlane_try_get(j.window, peer, DATA, apart + guard, size, &ticket));
            OK(putlane_flush(j.group, PATIENCE_MS));
            REQUIRE(holds(apart + guard, seed, size));
            REQUIRE(holds(apart, 0, guard) && holds(apart + guard + size, 0, guard));
            OK(putlane_get(j.window, peer, DATA, on_host + 1, size));
            char *expected = pattern(seed, size);
            REQUIRE(!memcmp(on_host + 1, expected, size) && !on_host[0] && !on_host[size + 1]);
            free(expected);
        }
        OK(putlane_barrier(j.group));
    }
    close_job(j);
    release(apart), free(on_host);
}

/* All ranks add to one word of rank 0's, each in a field of its own, which then counts its blocks that have landed. */
void additions_follow_their_data(void) {
    enum { ROUNDS = 100, BLOCK = 20000, FIELD = 8 };
    job j = open_job(DATA + (ranks + 1) * ROUNDS * BLOCK);
    char *source = j.memory + DATA + ranks * ROUNDS * BLOCK;
    uint64_t one = 1ull << FIELD * rank, all = 0, seen = 0;
    for (int writer = 0; writer < ranks; writer++) all |= (uint64_t)ROUNDS << FIELD * writer;
    for (int round = 0; round < ROUNDS; round++) fill(source + round * BLOCK, 1 + rank * ROUNDS + round, BLOCK);
    for (int round = 0; round < ROUNDS; round++) {
        size_t offset = DATA + (rank * ROUNDS + round) * BLOCK;
        if (is_gpu && rank % 2) OK(putlane_put_add_on_stream(j.window, 0, offset, source + round * BLOCK, BLOCK, 0, one, stream));
        else OK(putlane_put_add(j.window, 0, offset, source + round * BLOCK, BLOCK, 0, one));
    }
    if (is_gpu) await_stream();
    if (is_fake_gpu) OK(putlane_flush(j.group, PATIENCE_MS)); /* It copies only when it is asked. */
    while (rank == 0 && seen != all) {
        OK(putlane_wait_signal(j.window, 0, seen + 1, PATIENCE_MS));
        seen = word_at(j.memory);
        for (int writer = 0; writer < ranks; writer++) {
            int count = seen >> FIELD * writer & 0xff, latest = writer * ROUNDS + count - 1;
            REQUIRE(count <= ROUNDS && (!count || holds(j.memory + DATA + latest * BLOCK, 1 + latest, BLOCK)));
        }
    }
    OK(putlane_barrier(j.group));
    REQUIRE(word_at(j.memory) == (rank == 0 ? all : 0));
    close_job(j);
}
