/* What other threads may do while one thread's copy to the GPU takes long. It needs the fake driver, whose copies the
 * CPU makes: one that meets a protected page stays in the signal's handler. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "calls.h"

enum { LEN = 64, DATA = 1, LATER, OWN };

static char *guarded;
static int patience_ms;
static atomic_int has_stalled, may_go_on, has_gone_on;

static void hold_copy(int signal) {
    (void)signal, has_stalled = 1;
    for (int waited = 0; waited < patience_ms && !may_go_on; waited++) usleep(1000);
    has_gone_on = 1;
    mprotect(guarded, LEN, PROT_READ | PROT_WRITE);
}

/* GPU memory, the first copy to which stalls until it may go on, or for so long. */
static buffer slow_buffer(int milliseconds) {
    buffer data = new_buffer(PLAIN, LEN);
    guarded = ((char *(*)(void *))(void *)driver_function("fake_pages_of"))(data.at);
    patience_ms = milliseconds, has_stalled = may_go_on = has_gone_on = 0;
    CHECK(!sigaction(SIGSEGV, &(struct sigaction){.sa_handler = hold_copy, .sa_flags = SA_RESETHAND}, NULL));
    CHECK(!mprotect(guarded, LEN, PROT_NONE));
    return data;
}

/* Returns once the new thread's copy has stalled. */
static pthread_t stall_in(void *(*body)(void *), void *argument) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, body, argument));
    while (!has_stalled) usleep(1000);
    return thread;
}

static void *make_progress(void *unused) {
    MPI_Send(NULL, 0, MPI_BYTE, 1, 0, WORLD);
    /* Both messages are to be found in one look at the transport. */
    usleep(50000);
    while (!has_stalled) MPI_Iprobe(1, OWN, WORLD, &(int){0}, MPI_STATUS_IGNORE);
    return unused;
}

/* For two ranks. One thread delivers a freed receive, and another must not get the message behind it meanwhile. */
void slow_freed_receive(void) {
    char *sent = pattern(1, LEN);
    MPI_Request request;
    if (rank == 1) {
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Send(sent, LEN, MPI_BYTE, 0, DATA, WORLD), MPI_Send(NULL, 0, MPI_BYTE, 0, LATER, WORLD);
    } else {
        buffer data = slow_buffer(500);
        MPI_Irecv(data.at, LEN, MPI_BYTE, 1, DATA, WORLD, &request), MPI_Request_free(&request);
        pthread_t thread = stall_in(make_progress, NULL);
        MPI_Recv(NULL, 0, MPI_BYTE, 1, LATER, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_gone_on);
        CHECK(!pthread_join(thread, NULL) && holds(data, sent, LEN));
    }
    free(sent);
}

static void *flush(void *window) { return MPI_Win_flush(1, *(MPI_Win *)window), NULL; }

static void *wait_for(void *request) { return MPI_Wait(request, MPI_STATUS_IGNORE), NULL; }

/* Calls that have nothing to do with the stalled copy must end before it does. */
static void overtake(pthread_t stalled, MPI_Win window, const char *exposed) {
    buffer data = new_buffer(PLAIN, LEN);
    char *sent = pattern(2, LEN);
    MPI_Request request;
    MPI_Irecv(data.at, LEN, MPI_BYTE, 0, OWN, WORLD, &request);
    MPI_Send(sent, LEN, MPI_BYTE, 0, OWN, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(!has_gone_on && holds(data, sent, LEN));
    MPI_Get(data.at, LEN, MPI_BYTE, 1, 0, LEN, MPI_BYTE, window);
    MPI_Win_flush(1, window);
    CHECK(!has_gone_on && holds(data, exposed, LEN));
    may_go_on = 1;
    CHECK(!pthread_join(stalled, NULL));
    free(sent);
}

/* Rank 0 starts a get while rank 1 stays out of MPI, so that it cannot end within its call. */
static void get_unanswered(void *to, MPI_Win window, MPI_Request *request) {
    enum { STARTING, ABSENT, ASKED };
    atomic_int *step;
    MPI_Win shared;
    MPI_Win_allocate_shared(sizeof *step, 1, MPI_INFO_NULL, WORLD, &step, &shared);
    *step = STARTING;
    MPI_Win_shared_query(shared, 0, &(MPI_Aint){0}, &(int){0}, &step);
    /* The first access to a rank waits for that rank. */
    MPI_Get(&(char){0}, 1, MPI_BYTE, 1, 0, 1, MPI_BYTE, window), MPI_Win_flush(1, window);
    MPI_Barrier(WORLD);
    if (rank == 1) *step = ABSENT;
    while (*step != (rank ? ASKED : ABSENT)) usleep(1000);
    if (rank == 0) MPI_Rget(to, LEN, MPI_BYTE, 1, 0, LEN, MPI_BYTE, window, request), *step = ASKED;
    MPI_Win_free(&shared);
}

/* For two ranks, on a one-sided component whose gets need the target's answer. */
void slow_results(void) {
    enum { PATIENCE_MS = 10000 };
    char *exposed = pattern(1, LEN);
    MPI_Win windows[2];
    MPI_Request request;
    for (int index = 0; index < 2; index++) {
        MPI_Win_create(exposed, LEN, 1, MPI_INFO_NULL, WORLD, &windows[index]);
        MPI_Win_lock_all(0, windows[index]);
    }
    buffer data = rank ? (buffer){0} : slow_buffer(PATIENCE_MS);
    get_unanswered(data.at, windows[0], &request);
    if (rank == 0) {
        CHECK(!has_stalled);
        overtake(stall_in(flush, &windows[0]), windows[1], exposed);
        CHECK(holds(data, exposed, LEN));
        MPI_Wait(&request, MPI_STATUS_IGNORE);

        data = slow_buffer(PATIENCE_MS);
        MPI_Get(data.at, LEN, MPI_BYTE, 1, 0, LEN, MPI_BYTE, windows[0]);
        overtake(stall_in(flush, &windows[0]), windows[1], exposed);
        CHECK(holds(data, exposed, LEN));

        data = slow_buffer(PATIENCE_MS);
        MPI_Irecv(data.at, LEN, MPI_BYTE, 0, DATA, WORLD, &request);
        MPI_Send(exposed, LEN, MPI_BYTE, 0, DATA, WORLD);
        overtake(stall_in(wait_for, &request), windows[1], exposed);
        CHECK(holds(data, exposed, LEN));
    }
    for (int index = 0; index < 2; index++) MPI_Win_unlock_all(windows[index]);
    for (int index = 0; index < 2; index++) MPI_Win_free(&windows[index]);
    free(exposed);
}
