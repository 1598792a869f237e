/* Scenarios in which all goes well, and every byte is checked. */
#include <pthread.h>

#include "client.h"

/* Every rank puts to every rank, itself included, from each kind of source, into slots with guards around them. */
void puts_land(void) {
    const size_t sizes[] = {0, 1, 8, 255, 4096, 4097, 65536, 300000, 5 * MIB + 3}, slot = 5 * MIB + 256, guard = 16;
    job j = open_job(DATA + (ranks + 1) * slot);
    char *in_window = j.memory + DATA + ranks * slot, *apart = allocate(slot), *on_host = malloc(slot);
    unsigned round = 0;
    for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++)
        for (int kind = 0; kind < 3; kind++) {
            size_t size = sizes[index], skew = guard + (kind == 1 ? 3 : 0);
            char *source = kind == 0 ? in_window : kind == 1 ? apart + 1 : on_host, *bytes;
            bytes = pattern(++round * 16 + rank, size);
            if (kind == 2) memcpy(source, bytes, size);
            else if (size) write_to(source, bytes, size);
            free(bytes);
            for (int peer = 0; peer < ranks; peer++) {
                size_t offset = DATA + rank * slot + skew;
                OK(putlane_put_signal(j.window, peer, offset, source, size, 8 * rank, round));
            }
            for (int peer = 0; peer < ranks; peer++) {
                char *landed = j.memory + DATA + peer * slot + skew;
                OK(putlane_wait_signal(j.window, 8 * peer, round, PATIENCE_MS));
                REQUIRE(holds(landed, round * 16 + peer, size));
                REQUIRE(holds(landed - guard, 0, guard) && holds(landed + size, 0, guard));
                fill(landed, 0, size);
            }
            OK(putlane_barrier(j.group));
        }

    char *theirs;
    const char *lane;
    OK(putlane_window_pointer(j.window, next, (void **)&theirs));
    OK(putlane_window_lane(j.window, next, &lane));
    if (!strcmp(lane, "cuda") || (!strcmp(lane, "shm") && !is_private)) {
        fill(theirs + DATA, rank + 1, 1000);
        OK(putlane_barrier(j.group));
        REQUIRE(holds(j.memory + DATA, previous + 1, 1000));
    } else {
        REQUIRE(theirs == NULL);
    }
    close_job(j);
    release(apart), free(on_host);
}

/* More short puts than any queue holds, and one long one, all vouched for by one signal that has no data. */
void a_signal_follows_its_data(void) {
    const size_t pieces = is_gpu ? 200 : 3000, piece = 40, head = pieces * piece, size = head + 6 * MIB;
    job j = open_job(DATA + size);
    char *source = allocate(size);
    for (unsigned round = 1; round <= 4; round++) {
        uint64_t value = round + (round > 2 ? 1ull << 40 : 0);
        if (rank == 0) {
            fill(source, round, size);
            for (size_t at = 0; at < head; at += piece) OK(putlane_put(j.window, 1, DATA + at, source + at, piece));
            OK(putlane_put(j.window, 1, DATA + head, source + head, size - head));
            OK(putlane_put_signal(j.window, 1, 0, NULL, 0, 0, value));
        } else {
            char *expected = pattern(round, size);
            OK(putlane_wait_signal(j.window, 0, value, PATIENCE_MS));
            /* The end first, which a copy that was still running would not have reached. */
            REQUIRE(word_at(j.memory + DATA + size - 8) == *(uint64_t *)(expected + size - 8));
            REQUIRE(holds(j.memory + DATA, round, size) && word_at(j.memory) == value);
            free(expected);
        }
        OK(putlane_barrier(j.group));
    }
    close_job(j);
    release(source);
}

void the_target_need_not_call(void) {
    job j = open_job(DATA + 8 * MIB);
    if (rank == 0) {
        int is_done = 0;
        fill(j.memory + DATA, 1, 8 * MIB);
        OK(putlane_put_signal(j.window, 1, DATA, j.memory + DATA, 8 * MIB, 0, 1));
        while (!is_done) OK(putlane_test(j.group, &is_done));
    }
    meet();
    REQUIRE(holds(j.memory + DATA, 1, 8 * MIB) && word_at(j.memory) == (uint64_t)rank);
    /* Nor need the origin, once it has started a put. */
    meet();
    if (rank == 1) {
        fill(j.memory + DATA, 2, 8 * MIB);
        OK(putlane_put_signal(j.window, 0, DATA, j.memory + DATA, 8 * MIB, 0, 1));
        if (is_fake_gpu) OK(putlane_flush(j.group, PATIENCE_MS)); /* It copies only when it is asked. */
    } else {
        OK(putlane_wait_signal(j.window, 0, 1, PATIENCE_MS));
        REQUIRE(holds(j.memory + DATA, 2, 8 * MIB));
    }
    meet();
    close_job(j);
}

void maps(void) {
    putlane_group_t *group = join(), *other_group = join();
    const size_t size = MIB + 1000 * next;
    char *memory = allocate(2 * MIB), *source = allocate(2 * MIB);
    putlane_handle_t mine, all[ranks], damaged;
    putlane_map_t *ours, *theirs, *refused;
    OK(putlane_map(group, memory + 5, MIB + 1000 * rank, &ours));
    OK(putlane_export(ours, &mine));
    REQUIRE(allgather(&mine, all, sizeof mine, NULL) == 0);
    OK(putlane_import(group, &all[next], &theirs));
    fill(source, rank + 1, size);
    OK(putlane_map_put(theirs, 0, source, 100));
    OK(putlane_map_put(theirs, 100, source + 100, size - 100));
    OK(putlane_flush(group, PATIENCE_MS));
    meet();
    REQUIRE(holds(memory, 0, 5) && holds(memory + 5, previous + 1, MIB + 1000 * rank));
    REQUIRE(holds(memory + 5 + MIB + 1000 * rank, 0, 100));

    REFUSED(putlane_map_put(theirs, 1, source, size));
    REFUSED(putlane_map_put(ours, 0, source, 1));
    REFUSED(putlane_export(theirs, &damaged));
    REFUSED(putlane_import(other_group, &all[next], &refused));
    damaged = all[next], damaged.bytes[20] ^= 1;
    REFUSED(putlane_import(group, &damaged, &refused));
    SAYS("altered");
    damaged = all[next], damaged.bytes[4]++;
    REFUSED(putlane_import(group, &damaged, &refused));
    SAYS("version");

    OK(putlane_barrier(group));
    OK(putlane_unmap(ours));
    OK(putlane_barrier(group));
    REFUSED(putlane_unmap(ours));
    REFUSED(putlane_map_put(theirs, 0, source, 1));
    REFUSED(putlane_import(group, &all[next], &refused));
    OK(putlane_unmap(theirs));
    OK(putlane_barrier(group));
    OK(putlane_group_destroy(group));
    OK(putlane_group_destroy(other_group));
    release(memory), release(source);
}

enum { THREADS = 3, LANE_BYTES = 20000 };
static job shared;

static void *pass_around(void *argument) {
    size_t thread = (size_t)argument, offset = DATA + thread * LANE_BYTES, come = 16 * thread, seen = come + 8;
    for (unsigned round = 1; round <= 60; round++) {
        size_t size = round * 997 % LANE_BYTES;
        void *bytes = pattern(round * THREADS + thread, size);
        OK(putlane_put_signal(shared.window, next, offset, bytes, size, come, round));
        OK(putlane_wait_signal(shared.window, come, round, PATIENCE_MS));
        REQUIRE(holds(shared.memory + offset, round * THREADS + thread, size));
        OK(putlane_put_signal(shared.window, previous, 0, NULL, 0, seen, round));
        OK(putlane_wait_signal(shared.window, seen, round, PATIENCE_MS));
        OK(putlane_flush(shared.group, PATIENCE_MS));
        free(bytes);
    }
    return NULL;
}

/* Threads share one window, while others come and go. */
void threads(void) {
    pthread_t running[THREADS];
    shared = open_job(DATA + THREADS * LANE_BYTES);
    char *memory = allocate(1000);
    for (size_t thread = 0; thread < THREADS; thread++)
        REQUIRE(pthread_create(&running[thread], NULL, pass_around, (void *)thread) == 0);
    for (int round = 0; round < 10; round++) {
        putlane_window_t *window;
        OK(putlane_window_register(shared.group, memory, 1000, &window));
        OK(putlane_window_deregister(window, PATIENCE_MS));
    }
    for (int thread = 0; thread < THREADS; thread++) pthread_join(running[thread], NULL);
    close_job(shared);
    release(memory);
}

/* A block goes round the ranks, a hop a step, and the host waits only at the end. Each hop is forwarded from a
 * buffer that the stream overwrites at once, so any step out of order spoils it. */
static void circulate(job j, uint64_t *step, size_t size, int hops) {
    char *held = j.memory + DATA + 2 * MIB;
    fill(held, size + rank, size);
    for (int hop = 0; hop < hops; hop++) {
        size_t inbox = DATA + ++*step % 2 * MIB, half = size / 32 * 16;
        if (*step > 2) OK(putlane_wait_signal_on_stream(j.window, 8, *step - 2, stream));
        OK(putlane_put_on_stream(j.window, next, inbox, held, half, stream));
        OK(putlane_put_signal_on_stream(j.window, next, inbox + half, held + half, size - half, 0, *step, stream));
        OK(putlane_wait_signal_on_stream(j.window, 0, *step, stream));
        copy_on_stream(held, j.memory + inbox, size);
        OK(putlane_put_signal_on_stream(j.window, previous, 0, NULL, 0, 8, *step, stream));
    }
    wait_for_the_context();
    await_stream();
    OK(putlane_group_status(j.group));
    REQUIRE(holds(held, size + (rank + ranks - hops % ranks) % ranks, size));
}

void streams(void) {
    job j = open_job(DATA + 3 * MIB);
    uint64_t step = 0;
    /* The fake driver runs a stream only while it is waited for, so there the host cannot run far ahead. */
    circulate(j, &step, 65536, is_fake_gpu ? 31 : 101);
    circulate(j, &step, 200000 + 32, 5);
    circulate(j, &step, 1001, 5);
    circulate(j, &step, MIB, 5);

    /* The stream waits although the call has returned, and a put is relayed to it while the context is locked. */
    if (rank == 0) OK(putlane_wait_signal_on_stream(j.window, 16, 1, stream));
    usleep(50000);
    REQUIRE(is_stream_idle() == (rank != 0));
    meet();
    if (rank == 0) wait_for_the_context();
    if (rank == 1) usleep(100000), OK(putlane_put_signal(j.window, 0, DATA, "late", 4, 16, 1));
    OK(putlane_flush(j.group, PATIENCE_MS));
    await_stream();
    REFUSED(putlane_put_on_stream(j.window, next, DATA, "host", 4, stream));
    OK(putlane_barrier(j.group));

    if (!is_fake_gpu) {
        fill(j.memory + DATA + MIB, rank + 1, 4096);
        begin_capture();
        putlane_status_t status =
            putlane_put_signal_on_stream(j.window, next, DATA, j.memory + DATA + MIB, 4096, 24, 1, stream);
        EXPECT(is_mapped(j, next) ? PUTLANE_OK : PUTLANE_ERROR_ARGUMENT, status);
        OK(putlane_wait_signal_on_stream(j.window, 24, status == PUTLANE_OK, stream));
        end_capture_and_launch();
        await_stream();
        REQUIRE(status != PUTLANE_OK || holds(j.memory + DATA, previous + 1, 4096));
    }
    close_job(j);
}
