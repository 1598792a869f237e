/* Collectives as kernels. They ask for a window in GPU memory, and get one where the lane is cuda. */
#include <signal.h>

#include "client.h"

enum { LONGEST = 300000, ROOM = 8 * LONGEST + 64 };

static putlane_collectives_t *open_collectives(putlane_group_t *group) {
    putlane_collectives_t *collectives;
    OK(putlane_collectives_create(group, 0, PUTLANE_COLLECTIVES_ON_GPU, &collectives));
    return collectives;
}

/* Whether the memory holds the sum of each rank's bytes from `offset` on, and zeroes follow. */
static int holds_sums(const char *memory, unsigned seed, size_t offset, size_t size) {
    unsigned char *sums = calloc(size + 8, 1), *found = malloc(size + 8);
    for (int other = 0; other < ranks; other++) {
        unsigned char *bytes = pattern(seed + other, offset + size);
        for (size_t at = 0; at < size; at++) sums[at] += bytes[offset + at];
        free(bytes);
    }
    read_from(memory, found, size + 8);
    int is_same = !memcmp(found, sums, size + 8);
    free(sums), free(found);
    return is_same;
}

void collectives_are_exact(void) {
    putlane_group_t *group = join();
    putlane_collectives_t *c = open_collectives(group);
    char *inputs = allocate(ROOM), *outputs = allocate(ROOM);
    const size_t sizes[] = {0, 1, 496, 4099, is_fake_gpu ? 20011 : LONGEST};
    for (unsigned round = 0, seed = 1; round < 5; round++, seed += 8) {
        size_t size = sizes[round];
        char *input = inputs + (rank + round) % 3 * 4, *output = outputs + rank * round % 5;
        int root = round % ranks, is_captured = !is_fake_gpu && round % 2;
        fill(input, seed + rank, ranks * size);
        for (int step = 0; step < 4; step++) {
            fill(output, 0, ranks * size + 8);
            if (is_captured) begin_capture();
            if (step == 0) OK(putlane_all_reduce(c, input, output, size, PUTLANE_UINT8, PUTLANE_SUM, stream));
            if (step == 1) OK(putlane_reduce_scatter(c, input, output, size, PUTLANE_INT8, PUTLANE_SUM, stream));
            if (step == 2) OK(putlane_all_gather(c, input, output, size, stream));
            if (step == 3) OK(putlane_broadcast(c, rank == root ? input : NULL, output, size, root, stream));
            if (is_captured) end_capture_and_launch();
            await_stream();
            if (step < 2) REQUIRE(holds_sums(output, seed, step * rank * size, size));
            for (int other = 0; step == 2 && other < ranks; other++) REQUIRE(holds(output + other * size, seed + other, size));
            if (step == 3) REQUIRE(holds(output, seed + root, size) && holds(output + size, 0, 8));
        }
    }
    REFUSED(putlane_all_reduce(c, inputs, outputs, 1, 10, PUTLANE_SUM, stream));
    REFUSED(putlane_all_reduce(c, inputs, outputs, 1, PUTLANE_FLOAT32, 1, stream));
    REFUSED(putlane_all_reduce(c, inputs, outputs, SIZE_MAX, PUTLANE_FLOAT32, PUTLANE_SUM, stream));
    REFUSED(putlane_all_gather(c, NULL, outputs, 1, stream));
    REFUSED(putlane_broadcast(c, inputs, outputs, 1, -1, stream));
    OK(putlane_collectives_destroy(c, PATIENCE_MS));
    REFUSED(putlane_all_gather(c, inputs, outputs, 1, stream));
    OK(putlane_group_destroy(group));
    release(inputs), release(outputs);
}

/* All ranks fail together, and the group goes on. */
void collectives_cannot_start(void) {
    putlane_group_t *group = join();
    putlane_collectives_t *collectives;
    int is_odd_one = rank == 1 && ranks <= 8 && strcmp(getenv("TEST_LANE"), "tcp");
    SOON(REQUIRE(putlane_collectives_create(group, is_odd_one ? 99 : 0, 0, &collectives) > PUTLANE_TIMEOUT));
    puts(putlane_last_error());
    OK(putlane_barrier(group));
    OK(putlane_group_destroy(group));
}

void death_in_a_collective(void) {
    putlane_group_t *group = join();
    putlane_collectives_t *collectives = open_collectives(group);
    char *memory = allocate(4096);
    for (int call = 0; call < 20 && rank != ranks - 1; call++)
        OK(putlane_all_reduce(collectives, memory, memory, 1024, PUTLANE_FLOAT32, PUTLANE_MAX, stream));
    meet();
    if (rank == ranks - 1) raise(SIGKILL);
    SOON(await_stream());
    EXPECT(PUTLANE_ERROR_REMOTE, putlane_group_status(group));
    EXPECT(PUTLANE_ERROR_REMOTE, putlane_all_gather(collectives, memory, memory, 1, stream));
    SOON(EXPECT(PUTLANE_ERROR_REMOTE, putlane_collectives_destroy(collectives, PATIENCE_MS)));
    OK(putlane_group_destroy(group));
    release(memory);
}

/* The program resets its context, and leaves them to the group's end. */
void collectives_outlive_their_context(void) {
    putlane_group_t *group = join();
    putlane_collectives_t *collectives = open_collectives(group);
    meet();
    reset_context();
    REQUIRE(putlane_all_gather(collectives, &group, &group, 1, stream) > PUTLANE_TIMEOUT);
    SOON(OK(putlane_group_destroy(group)));
}
