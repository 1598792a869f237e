/* Error handlers and operators that throw C++ exceptions, as those of C++ wrappers do. */
#include <dlfcn.h>

#include "calls.h"

enum { LEN = 16, FITS = 1, TOO_LONG };

static buffer first, second;
static MPI_Request requests[2];
static MPI_Status statuses[2];
static MPI_Win window;
static MPI_Op op;

static void throw_for_comm(MPI_Comm *comm, int *code, ...) { (void)comm, throw_code(*code); }
static void throw_for_window(MPI_Win *owner, int *code, ...) { (void)owner, throw_code(*code); }
static void throw_for_op(void *from, void *to, int *count, MPI_Datatype *type) {
    (void)from, (void)to, (void)count, (void)type, throw_code(MPI_ERR_OP);
}

static void send_astray(void) { MPI_Send(first.at, LEN, MPI_BYTE, ranks, 0, WORLD); }
static void receive_astray(void) { MPI_Irecv(first.at, LEN, MPI_BYTE, ranks, 0, WORLD, requests); }
static void get_astray(void) { MPI_Get(first.at, LEN, MPI_BYTE, ranks, 0, LEN, MPI_BYTE, window); }
static void fence_asserting_all(void) { MPI_Win_fence(-1, window); }
static void attach_gpu_memory(void) { MPI_Buffer_attach(first.at, LEN); }
static void status_without_flag(void) { MPI_Request_get_status(requests[0], NULL, statuses); }
static void wait_beside_null(void) { MPI_Waitall(2, (MPI_Request[]){requests[0], NULL}, statuses); }
static void wait_for_second(void) { MPI_Wait(&requests[1], MPI_STATUS_IGNORE); }
static void wait_for_all(void) { MPI_Waitall(2, requests, MPI_STATUSES_IGNORE); }
static void test_all(void) { MPI_Testall(2, requests, &(int){0}, statuses); }
static void wait_for_some(void) { MPI_Waitsome(2, requests, &(int){0}, (int[2]){0}, statuses); }
static void reduce(void) { MPI_Allreduce(first.at, second.at, LEN, MPI_BYTE, op, WORLD); }

static int class_thrown_by(void (*body)(void)) {
    int class;
    MPI_Error_class(thrown_by(body), &class);
    return class;
}

/* Of two receives that have ended, the second is truncated. The first must have its data although the wait throws. */
static void fail_second(void (*complete)(void), int seed) {
    char *sent = pattern(seed + rank, 2 * LEN), *expected = pattern(seed + PREVIOUS, LEN);
    MPI_Request sends[2];
    if (seed % 2) MPI_Recv_init(first.at, LEN, MPI_BYTE, PREVIOUS, FITS, WORLD, requests), MPI_Start(requests);
    else MPI_Irecv(first.at, LEN, MPI_BYTE, PREVIOUS, FITS, WORLD, requests);
    MPI_Irecv(second.at, LEN, MPI_BYTE, PREVIOUS, TOO_LONG, WORLD, &requests[1]);
    /* Calls that are refused for their arguments leave the request as it was. */
    CHECK(class_thrown_by(status_without_flag) == MPI_ERR_ARG);
    /* Open MPI 5 follows the NULL. */
    if (OMPI_MAJOR_VERSION < 5) CHECK(class_thrown_by(wait_beside_null) == MPI_ERR_REQUEST);
    MPI_Barrier(WORLD);
    MPI_Isend(sent, LEN, MPI_BYTE, NEXT, FITS, WORLD, &sends[0]);
    MPI_Isend(sent, 2 * LEN, MPI_BYTE, NEXT, TOO_LONG, WORLD, &sends[1]);
    MPI_Waitall(2, sends, MPI_STATUSES_IGNORE);
    MPI_Barrier(WORLD);
    CHECK(class_thrown_by(complete) == MPI_ERR_TRUNCATE);
    if (complete == wait_for_second) MPI_Wait(requests, MPI_STATUS_IGNORE);
    CHECK(holds(first, expected, LEN));
    if (seed % 2) MPI_Request_free(requests);
    free(sent), free(expected);
}

static void fail_in_an_epoch(int seed, char *exposed) {
    char *mine = pattern(seed + rank, LEN), *expected = pattern(seed + NEXT, LEN);
    memcpy(exposed, mine, LEN);
    MPI_Win_fence(0, window);
    MPI_Get(second.at, LEN, MPI_BYTE, NEXT, 0, LEN, MPI_BYTE, window);
    CHECK(class_thrown_by(get_astray) == MPI_ERR_RANK && class_thrown_by(fence_asserting_all) == MPI_ERR_ASSERT);
    MPI_Win_fence(0, window);
    CHECK(holds(second, expected, LEN));
    free(mine), free(expected);
}

/* For two ranks. With count_allocations.so it also shows that no host copy is lost to an exception. */
void throwing_handlers(void) {
    static void (*const COMPLETIONS[])(void) = {wait_for_second, wait_for_all, test_all, wait_for_some};
    unsigned long (*counted)(void) = dlsym(RTLD_DEFAULT, "putlane_allocations"), warm = 0;
    MPI_Errhandler handler;
    char *exposed;
    first = new_buffer(memory, LEN), second = new_buffer(memory, LEN);
    MPI_Win_allocate(LEN, 1, MPI_INFO_NULL, WORLD, &exposed, &window);
    MPI_Win_create_errhandler(throw_for_window, &handler), MPI_Win_set_errhandler(window, handler);
    MPI_Comm_create_errhandler(throw_for_comm, &handler);
    MPI_Comm_set_errhandler(WORLD, handler), MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
    if (memory != HOST) CHECK(class_thrown_by(attach_gpu_memory) == MPI_ERR_BUFFER);
    for (int round = 0; round < 8; round++) {
        if (round == 4 && counted) warm = counted();
        CHECK(class_thrown_by(send_astray) == MPI_ERR_RANK && class_thrown_by(receive_astray) == MPI_ERR_RANK);
        for (size_t way = 0; way < COUNT(COMPLETIONS); way++) fail_second(COMPLETIONS[way], 100 * way + 3 * round);
        fail_in_an_epoch(3 * round, exposed);
    }
    CHECK(!counted || counted() == warm);
    MPI_Win_free(&window);
}

/* For two ranks, which both run the operator once they have exchanged their data. */
void throwing_operator(void) {
    first = new_buffer(memory, LEN), second = new_buffer(memory, LEN);
    MPI_Op_create(throw_for_op, 1, &op);
    CHECK(thrown_by(reduce) == MPI_ERR_OP);
}
