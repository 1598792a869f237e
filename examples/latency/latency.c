/* The latency of an 8-byte put with signal: half the time that two ranks take to pass a number to and fro.
 *
 * Usage: put-latency ROUNDS CPU0 CPU1 [SIGNAL_OFFSET]. The data is at offset 0, and the signal by default beside it. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>

#include "../common/launch.h"

enum { BYTES = 4096, WARM_UP = 10000, TIMEOUT_MS = 10000 };

int main(int argc, char **argv) {
    if (argc < 4 || argc > 5) fail("usage: %s ROUNDS CPU0 CPU1 [SIGNAL_OFFSET]", argv[0]);
    uint64_t rounds = number("ROUNDS", argv[1], 1, 1 << 30), *data;
    size_t signal = argc > 4 ? number("SIGNAL_OFFSET", argv[4], 8, BYTES - 8) : 8;
    putlane_group_t *group;
    putlane_window_t *window;
    cpu_set_t cpus;
    launch(2);
    if (ranks != 2) fail("it takes two ranks");
    must(putlane_alloc_host(BYTES, (void **)&data));
    must(putlane_group_create(rank, ranks, allgather, NULL, TIMEOUT_MS, &group));
    must(putlane_window_register(group, data, BYTES, &window));
    CPU_ZERO(&cpus);
    CPU_SET(number("CPU", argv[2 + rank], 0, CPU_SETSIZE - 1), &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus)) fail("there is no CPU %s", argv[2 + rank]);

    double began = 0;
    for (uint64_t round = 1; round <= WARM_UP + rounds; round++) {
        uint64_t word = ~round;
        if (round == WARM_UP + 1) began = seconds();
        if (rank == 0) must(putlane_put_signal(window, 1, 0, &word, sizeof word, signal, round));
        must(putlane_wait_signal(window, signal, round, TIMEOUT_MS));
        if (*data != word) fail("round %llu brought the wrong word", (unsigned long long)round);
        if (rank == 1) must(putlane_put_signal(window, 0, 0, &word, sizeof word, signal, round));
    }
    if (rank == 0) printf("%.4f us\n", (seconds() - began) / rounds / 2 * 1e6);

    must(putlane_window_deregister(window, TIMEOUT_MS));
    must(putlane_group_destroy(group));
    must(putlane_free(data));
    finish(0);
}
