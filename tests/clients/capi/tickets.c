/* Scenarios about puts that do not wait, and calls that must stay short. */
#define _GNU_SOURCE
#include <signal.h>

#include "client.h"

static int has_landed(job j, putlane_ticket_t ticket) {
    int is_done;
    OK(putlane_test_put(j.group, ticket, &is_done));
    return is_done;
}

static void await(job j, putlane_ticket_t ticket) {
    for (double end = seconds() + PATIENCE_MS / 1000; !has_landed(j, ticket); usleep(50)) REQUIRE(seconds() < end);
}

/* No flush is made, so only the ticket says that the data has landed and that its source may change. */
void tickets(void) {
    const size_t sizes[] = {0, 8, 4096, 4097, 70000, 3 * MIB};
    job j = open_job(DATA + 3 * MIB);
    char *source = allocate(3 * MIB);
    putlane_ticket_t ticket;
    putlane_handle_t mine, all[8];
    putlane_map_t *ours, *theirs;
    OK(putlane_map(j.group, j.memory + DATA, 3 * MIB, &ours));
    OK(putlane_export(ours, &mine));
    REQUIRE(ranks <= 8 && allgather(&mine, all, sizeof mine, NULL) == 0);
    OK(putlane_import(j.group, &all[next], &theirs));
    for (unsigned round = 1; round <= 18; round++) {
        size_t size = sizes[round % 6];
        int call = (round - 1) / 6;
        fill(source, 100 * round + rank, size);
        if (call == 0) OK(putlane_try_put(j.window, next, DATA, source, size, &ticket));
        if (call == 1) OK(putlane_try_put_signal(j.window, next, DATA, source, size, 0, round, &ticket));
        if (call == 2) OK(putlane_try_map_put(theirs, 0, source, size, &ticket));
        await(j, ticket);
        fill(source, 0, size);
        meet();
        REQUIRE(holds(j.memory + DATA, 100 * round + previous, size) && has_landed(j, ticket));
        REQUIRE(call != 1 || word_at(j.memory) == round);
        meet();
    }
    int is_done;
    REFUSED(putlane_try_put(j.window, next, DATA, source, 8, NULL));
    REFUSED(putlane_test_put(j.group, ticket + 1000, &is_done));
    REFUSED(putlane_test_put(j.group, UINT64_MAX, &is_done));
    OK(putlane_unmap(theirs));
    OK(putlane_unmap(ours));
    release(source);
    close_job(j);
}

/* Rank 1 is stopped, so the queue to it fills. That holds up neither the call nor a put to rank 2. */
void a_full_queue_holds_up_nobody(void) {
    enum { SIZE = 8192 };
    job j = open_job(DATA + SIZE);
    char *source = allocate(SIZE);
    fill(source, 7, SIZE);
    pid_t stopped = largest(rank == 1 ? getpid() : 0);
    if (rank == 0) {
        putlane_ticket_t held, other;
        putlane_status_t status;
        int started = 0;
        kill(stopped, SIGSTOP);
        usleep(100000);
        while ((status = putlane_try_put(j.window, 1, DATA, source, SIZE, &held)) == PUTLANE_OK) REQUIRE(++started < 1000);
        REQUIRE(status == PUTLANE_TIMEOUT && started > 0);
        OK(putlane_try_put(j.window, 2, DATA, source, SIZE, &other));
        await(j, other);
        REQUIRE(!has_landed(j, held));
        kill(stopped, SIGCONT);
        await(j, held);
    }
    meet();
    REQUIRE(rank == 0 || holds(j.memory + DATA, 7, SIZE));
    release(source);
    close_job(j);
}
