/* Cases that have no twin on host memory, and check their own results. */
#include <dlfcn.h>
#include <pthread.h>

#include "calls.h"

enum { LEN = 4000, THREADS = 4 };

typedef struct { int index; MPI_Comm comm; buffer send, recv; } worker;

/* Half of the threads use host memory, so that Open MPI hands the same requests to both kinds in turn. */
static void *exchange(void *argument) {
    worker *self = argument;
    start_gpu();
    for (int round = 0; round < 150; round++) {
        int len = LEN - round, seed = (round * THREADS + self->index) * MOST_RANKS, ones[LEN / 4], sums[LEN / 4];
        char *sent = pattern(seed + rank, len), *expected = pattern(seed + PREVIOUS, len);
        MPI_Request requests[2];
        store(self->send, sent, len);
        MPI_Irecv(self->recv.at, LEN, MPI_BYTE, PREVIOUS, 0, self->comm, &requests[0]);
        MPI_Issend(self->send.at, len, MPI_BYTE, NEXT, 0, self->comm, &requests[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(holds(self->recv, expected, len));
        free(sent), free(expected);
        if (round % 10) continue;
        for (int at = 0; at < LEN / 4; at++) ones[at] = at + round, sums[at] = ranks * ones[at];
        store(self->recv, ones, LEN);
        MPI_Iallreduce(MPI_IN_PLACE, self->recv.at, LEN / 4, MPI_INT, MPI_SUM, self->comm, &requests[0]);
        MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
        CHECK(holds(self->recv, sums, LEN));
    }
    return NULL;
}

void threads(void) {
    worker workers[THREADS];
    pthread_t ids[THREADS];
    for (int index = 0; index < THREADS; index++) {
        memory_kind kind = (index + rank) % 2 ? PLAIN : HOST;
        workers[index] = (worker){index, NULL, new_buffer(kind, LEN), new_buffer(kind, LEN)};
        MPI_Comm_dup(WORLD, &workers[index].comm);
    }
    for (int index = 0; index < THREADS; index++) CHECK(!pthread_create(&ids[index], NULL, exchange, &workers[index]));
    for (int index = 0; index < THREADS; index++) CHECK(!pthread_join(ids[index], NULL));
}

/* A put from and into memory of these kinds. */
static void put_through(memory_kind origin, memory_kind target) {
    char *sent = pattern(rank, LEN), *expected = pattern(PREVIOUS, LEN);
    buffer from = filled(origin, sent, LEN), to = filled(target, sent, LEN);
    MPI_Win window;
    CHECK(MPI_Win_create(to.at, LEN, 1, MPI_INFO_NULL, WORLD, &window) == MPI_SUCCESS);
    MPI_Win_fence(0, window);
    MPI_Put(from.at, LEN, MPI_BYTE, NEXT, 0, LEN, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    CHECK(holds(to, expected, LEN));
    MPI_Win_free(&window);
}

/* Only rank 0 offers GPU memory, and the others must not be left waiting for it. */
void refusals(void) {
    buffer offered = new_buffer(rank ? HOST : PLAIN, LEN);
    int expected = rank ? MPI_SUCCESS : MPI_ERR_BUFFER;
    MPI_Win window;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(MPI_Win_create(offered.at, LEN, 1, MPI_INFO_NULL, WORLD, &window) == expected);
    MPI_Win_free(&window);
    CHECK(MPI_Win_create(offered.at, 0, 1, MPI_INFO_NULL, WORLD, &window) == MPI_SUCCESS);
    MPI_Win_free(&window);
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    CHECK(MPI_Win_attach(window, offered.at, LEN) == expected);
    MPI_Win_free(&window);
    CHECK(MPI_Buffer_attach(offered.at, LEN) == expected);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    put_through(PLAIN, PINNED), put_through(PLAIN, MANAGED);
}

void gpu_windows(void) { put_through(PLAIN, PLAIN); }

/* More bytes than an int counts, or the pool keeps: contiguous, and then with gaps. */
void huge(void) {
    enum { ROW = 1 << 20, ROWS = 2049 };
    buffer data = new_buffer(PLAIN, (size_t)ROWS * (ROW + 8));
    for (size_t stride = ROW; stride <= ROW + 8; stride += 8) {
        MPI_Datatype rows;
        MPI_Type_vector(ROWS, ROW, stride, MPI_BYTE, &rows), MPI_Type_commit(&rows);
        /* Each row ends in its own number, and each gap holds this rank's. */
        for (uint64_t row = 0; row < ROWS; row++) {
            uint64_t words[] = {rank ? 0 : row + stride, rank};
            store((buffer){data.at + row * stride + ROW - 8, PLAIN}, words, 8 + stride - ROW);
        }
        if (rank == 0) MPI_Send(data.at, 1, rows, 1, 0, WORLD);
        if (rank == 1) MPI_Recv(data.at, 1, rows, 0, 0, WORLD, MPI_STATUS_IGNORE);
        for (uint64_t row = 0; rank == 1 && row < ROWS; row++)
            CHECK(holds((buffer){data.at + row * stride + ROW - 8, PLAIN}, (uint64_t[]){row + stride, 1}, 8 + stride - ROW));
    }
}

static int sum_on(memory_kind kind) {
    int ones[LEN], sums[LEN];
    for (int at = 0; at < LEN; at++) ones[at] = at, sums[at] = ranks * at;
    buffer data = filled(kind, ones, sizeof ones);
    MPI_Request request = MPI_REQUEST_NULL;
    int code = MPI_Iallreduce(MPI_IN_PLACE, data.at, LEN, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(holds(data, code == MPI_SUCCESS ? sums : ones, sizeof sums));
    return code;
}

/* The host copies outlive a context that is destroyed, and serve each kind of memory in the next. */
void reset(void) {
    CHECK(sum_on(PLAIN) == MPI_SUCCESS);
    CU(cuDevicePrimaryCtxReset_v2, 0);
    for (memory_kind kind = PLAIN; kind <= PINNED; kind++) CHECK(sum_on(kind) == MPI_SUCCESS);
}

/* For a driver that refuses every copy on a stream. */
void failing_copies(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(sum_on(PLAIN) == MPI_ERR_OTHER && sum_on(HOST) == MPI_SUCCESS);
    MPI_Request request;
    int word = 0;
    MPI_Irecv(new_buffer(PLAIN, 4).at, 1, MPI_INT, rank, 0, WORLD, &request);
    MPI_Send(&word, 1, MPI_INT, rank, 0, WORLD);
    CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_ERR_OTHER && request == MPI_REQUEST_NULL);
}

/* Needs count_allocations.so. Once the shim has seen some traffic, more of the same takes no memory. */
void allocations(void) {
    unsigned long (*counted)(void) = dlsym(RTLD_DEFAULT, "putlane_allocations"), warm = 0;
    buffer from = new_buffer(PLAIN, 1 << 22), to = new_buffer(PLAIN, 1 << 22);
    MPI_Datatype column;
    MPI_Request requests[3];
    MPI_Type_vector(LEN, 1, 3, MPI_INT, &column), MPI_Type_commit(&column);
    for (int round = 0; round < 40; round++) {
        if (round == 20) warm = counted();
        MPI_Irecv(to.at, 1, column, PREVIOUS, 0, WORLD, &requests[0]);
        MPI_Iallreduce(MPI_IN_PLACE, to.at + (1 << 20), LEN, MPI_INT, MPI_BOR, WORLD, &requests[1]);
        MPI_Issend(from.at, 1, column, NEXT, 0, WORLD, &requests[2]);
        MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
        MPI_Allreduce(from.at, to.at, 1 << 20, MPI_INT, MPI_BOR, WORLD);
    }
    CHECK(warm > 0 && counted() == warm);
}

/* Open MPI 4 lacks this call, and a program that is built for both releases learns that from a weak symbol. */
#if OMPI_MAJOR_VERSION < 5
int MPI_Isendrecv();
#endif
#pragma weak MPI_Isendrecv

void query(void) {
    int (*volatile newer_call)() = MPI_Isendrecv;
    CHECK((newer_call != NULL) == (OMPI_MAJOR_VERSION >= 5));
    if (rank == 0) printf("CUDA support: %d\n", MPIX_Query_cuda_support());
}
