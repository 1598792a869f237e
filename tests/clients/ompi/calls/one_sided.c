/* One-sided calls on a window in host memory, under each way of synchronising it. */
#include "calls.h"

enum { WINDOW_INTS = 1 << 16 };
typedef enum { FENCE, ACTIVE, UNLOCK, UNLOCK_ALL, FLUSH, FLUSH_ALL, FLUSH_LOCAL, FLUSH_LOCAL_ALL, ENDINGS } ending;

static MPI_Win window;
static int *exposed;
static MPI_Request request;

/* The target's side: as many bytes, or ints, as the origin has. */
static int target_count(int unit) {
    int size;
    MPI_Type_size(now.send_type, &size);
    CHECK(now.count * size <= 4 * WINDOW_INTS);
    return now.count * size / unit;
}
#define AS_BYTES NEXT, 0, target_count(1), MPI_BYTE
#define AS_INTS NEXT, 0, target_count(4), MPI_INT

static MPI_Group only(int member) {
    MPI_Group all, one;
    MPI_Comm_group(WORLD, &all);
    MPI_Group_incl(all, 1, &member, &one);
    return one;
}

static void open_epoch(ending how) {
    if (how == FENCE) MPI_Win_fence(0, window);
    else if (how == ACTIVE) MPI_Win_post(only(PREVIOUS), 0, window), MPI_Win_start(only(NEXT), 0, window);
    else if (how == UNLOCK) MPI_Win_lock(MPI_LOCK_SHARED, NEXT, 0, window);
    else MPI_Win_lock_all(0, window);
}

/* The results must be there after the first call that completes them. */
static void close_epoch(ending how) {
    if (how == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    if (how == ACTIVE) MPI_Win_complete(window);
    if (how == UNLOCK) MPI_Win_unlock(NEXT, window);
    if (how == UNLOCK_ALL) MPI_Win_unlock_all(window);
    if (how == FLUSH) MPI_Win_flush(NEXT, window);
    if (how == FLUSH_ALL) MPI_Win_flush_all(window);
    if (how == FLUSH_LOCAL) MPI_Win_flush_local(NEXT, window);
    if (how == FLUSH_LOCAL_ALL) MPI_Win_flush_local_all(window);
    observe();
    if (how == ACTIVE) MPI_Win_wait(window);
    if (how >= FLUSH) MPI_Win_unlock_all(window);
}

static void in_epoch(void (*access)(void)) {
    static int memory[WINDOW_INTS];
    /* Some builds have no component that can expose a lone rank's own memory. */
    if (!window && ranks == 1) MPI_Win_allocate(sizeof memory, 4, MPI_INFO_NULL, WORLD, &exposed, &window);
    if (!window) MPI_Win_create(exposed = memory, sizeof memory, 4, MPI_INFO_NULL, WORLD, &window);
    int ints = target_count(4) + 2;
    for (int index = 0; index < ints; index++) exposed[index] = index * 31 + rank;
    MPI_Barrier(WORLD);
    /* A call with a request needs a passive epoch. It is completed by its request, or by the window first. */
    ending how = now.form == IMMEDIATE ? UNLOCK + now.seed % 4 : now.seed / 3 % ENDINGS;
    int waits_first = now.seed % 3;
    open_epoch(how);
    access();
    if (now.form == IMMEDIATE && waits_first) finish(&request);
    close_epoch(how);
    if (now.form == IMMEDIATE && !waits_first) finish(&request);
    MPI_Barrier(WORLD);
    for (int index = 0; index < ints; index++) note(exposed[index]);
}

#define ACCESS(name, call) static void name##_now(void) { call; } static void name(void) { in_epoch(name##_now); }

ACCESS(put, MPI_Put(SENT, AS_BYTES, window))
ACCESS(get, MPI_Get(RECEIVED, AS_BYTES, window))
ACCESS(accumulate, MPI_Accumulate(SENT, AS_INTS, MPI_SUM, window))
ACCESS(get_accumulate, MPI_Get_accumulate(SENT, RECEIVED, AS_INTS, MPI_SUM, window))
ACCESS(only_get, MPI_Get_accumulate(NULL, 1 << 30, MPI_INT, RECEIVED, AS_INTS, MPI_NO_OP, window))
ACCESS(nowhere, MPI_Get(RECEIVED, MPI_PROC_NULL, 0, target_count(1), MPI_BYTE, window))
ACCESS(fetch_and_op, MPI_Fetch_and_op(now.send, now.recv, MPI_INT, NEXT, 0, MPI_SUM, window))
ACCESS(compare_and_swap, MPI_Compare_and_swap(now.send, now.send + 4, now.recv, MPI_INT, NEXT, 0, window))
ACCESS(rput, MPI_Rput(SENT, AS_BYTES, window, &request))
ACCESS(rget, MPI_Rget(RECEIVED, AS_BYTES, window, &request))
ACCESS(raccumulate, MPI_Raccumulate(SENT, AS_INTS, MPI_SUM, window, &request))
ACCESS(rget_accumulate, MPI_Rget_accumulate(SENT, RECEIVED, AS_INTS, MPI_SUM, window, &request))

/* More small operations in one epoch than one huge page of host copies holds. */
static void many_now(void) {
    for (int index = 0; index < now.count / 2; index++) MPI_Get(now.recv + 4 * index, 1, MPI_INT, NEXT, index, 1, MPI_INT, window);
}
static void many(void) { in_epoch(many_now); }

/* With a derived datatype, the rdma component of 4.1 fetches from uninitialised memory, on host buffers too. */
enum { FETCHES = OMPI_MAJOR_VERSION < 5 ? PLAIN_ONLY : 0 };

const test_case ONE_SIDED[] = {
    {"MPI_Put", put, MOVES, BLOCKING},
    {"MPI_Get", get, MOVES, BLOCKING},
    {"MPI_Accumulate", accumulate, BOTTOM, BLOCKING},
    {"MPI_Get_accumulate", get_accumulate, FETCHES, BLOCKING},
    {"MPI_Fetch_and_op", fetch_and_op, PLAIN_ONLY, BLOCKING},
    {"MPI_Compare_and_swap", compare_and_swap, PLAIN_ONLY, BLOCKING},
    {"MPI_Rput", rput, MOVES, IMMEDIATE},
    {"MPI_Rget", rget, MOVES, IMMEDIATE},
    {"MPI_Raccumulate", raccumulate, BOTTOM, IMMEDIATE},
    {"MPI_Rget_accumulate", rget_accumulate, FETCHES, IMMEDIATE},
    {"no_op", only_get, 0, BLOCKING},
    {"get_from_nowhere", nowhere, MOVES, BLOCKING},
    {"many_gets", many, PLAIN_ONLY, BLOCKING},
    {0},
};
