/* MPI's rules for requests, statuses and errors. */
#include "calls.h"

enum { WAIT, TEST, WAIT_ANY, TEST_ANY, WAIT_ALL, TEST_ALL, WAIT_SOME, TEST_SOME, GET_STATUS, METHODS };

/* Completes one or more of the requests, stores their statuses by their indices, and returns how many. */
static int complete_some(int method, int count, MPI_Request *requests, MPI_Status *statuses) {
    MPI_Status found[count], *wanted = statuses ? found : MPI_STATUSES_IGNORE;
    int indices[count], done = 1, is_done = 1;
    for (int index = 0; index < count; index++) indices[index] = index;
    if (method == WAIT_ANY) MPI_Waitany(count, requests, indices, wanted);
    if (method == TEST_ANY) MPI_Testany(count, requests, indices, &is_done, wanted);
    if (method == WAIT_ALL) MPI_Waitall(done = count, requests, wanted);
    if (method == TEST_ALL) MPI_Testall(done = count, requests, &is_done, wanted);
    if (method == WAIT_SOME) MPI_Waitsome(count, requests, &done, indices, wanted);
    if (method == TEST_SOME) MPI_Testsome(count, requests, &done, indices, wanted);
    for (int place = 0; statuses && is_done && place < done; place++) statuses[indices[place]] = found[place];
    return is_done ? done : 0;
}

MPI_Status finish(MPI_Request *request) {
    MPI_Request among[] = {MPI_REQUEST_NULL, *request, MPI_REQUEST_NULL};
    MPI_Status statuses[3];
    int method = (now.seed + now.seed / METHODS) % METHODS, is_done = 0;
    while (!is_done) {
        if (method == WAIT) MPI_Wait(&among[1], &statuses[1]), is_done = 1;
        else if (method == TEST) MPI_Test(&among[1], &is_done, &statuses[1]);
        else if (method == GET_STATUS) MPI_Request_get_status(among[1], &is_done, MPI_STATUS_IGNORE);
        else is_done = complete_some(method, 3, among, statuses);
    }
    observe();
    /* The program may use its buffer from here on, so the wait must not write it again. */
    if (method == GET_STATUS) refill_recv(), MPI_Wait(&among[1], &statuses[1]);
    *request = among[1];
    return statuses[1];
}

void repeat(MPI_Request *request) {
    for (int round = 0; round < 2; round++) {
        refill_send(), refill_recv();
        MPI_Start(request);
        finish(request);
    }
    /* A wait for an inactive request returns at once, and writes nothing. */
    refill_recv();
    MPI_Wait(request, MPI_STATUS_IGNORE);
    MPI_Request_free(request);
}

static int size_of(MPI_Datatype type) {
    int size;
    MPI_Type_size(type, &size);
    return size;
}

/* A message that ends inside an item leaves the rest of the buffer alone. */
static void short_message(void) {
    int len = now.count * size_of(now.recv_type) / 2 / 8 * 8;
    char *bytes = pattern(rank, len);
    MPI_Request request;
    MPI_Sendrecv(bytes, len, MPI_PACKED, NEXT, 0, RECEIVED, PREVIOUS, 0, WORLD, MPI_STATUS_IGNORE);
    observe(), refill_recv();
    MPI_Irecv(RECEIVED, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request);
    MPI_Barrier(WORLD);
    MPI_Send(bytes, len, MPI_PACKED, NEXT, 0, WORLD);
    finish(&request);
    MPI_Barrier(WORLD);
    free(bytes);
}

static void no_message(void) {
    MPI_Request request;
    int is_cancelled;
    MPI_Sendrecv(SENT, MPI_PROC_NULL, 0, RECEIVED, MPI_PROC_NULL, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Irecv(RECEIVED, MPI_PROC_NULL, 0, WORLD, &request);
    finish(&request);
    MPI_Irecv(RECEIVED, PREVIOUS, 77, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Status status = finish(&request);
    MPI_Test_cancelled(&status, &is_cancelled);
    CHECK(is_cancelled);
}

/* Messages of different lengths, whose statuses must not be mixed up, under each way of completing several. */
static void several(void) {
    enum { PARTS = 3, ALL = 2 * PARTS };
    MPI_Request requests[ALL];
    MPI_Status statuses[ALL];
    for (int part = 0; part < PARTS; part++) {
        MPI_Recv_init(item(now.recv, now.recv_type, part * now.count), now.count, now.recv_type, PREVIOUS, part, WORLD,
                      &requests[part]);
        MPI_Send_init(now.send, now.count - part, now.send_type, NEXT, part, WORLD, &requests[ALL - 1 - part]);
    }
    for (int method = WAIT_ANY; method <= TEST_SOME; method++) {
        MPI_Status *wanted = (method + now.seed) % 2 ? statuses : NULL;
        refill_send(), refill_recv();
        MPI_Startall(ALL, requests);
        for (int done = 0; done < ALL;) done += complete_some(method, ALL, requests, wanted);
        observe();
        for (int part = 0; wanted && part < PARTS; part++) CHECK(statuses[part].MPI_TAG == part);
    }
    for (int index = 0; index < ALL; index++) MPI_Request_free(&requests[index]);
}

/* The program frees its requests and its datatypes at once, and learns of the data by a later message. */
static void freed_early(void) {
    MPI_Request requests[2];
    MPI_Datatype types[2];
    MPI_Type_contiguous(now.count, now.recv_type, &types[0]), MPI_Type_commit(&types[0]);
    MPI_Type_contiguous(now.count, now.send_type, &types[1]), MPI_Type_commit(&types[1]);
    MPI_Irecv(now.recv, 1, types[0], PREVIOUS, 0, WORLD, &requests[0]);
    MPI_Request_free(&requests[0]), MPI_Type_free(&types[0]);
    MPI_Barrier(WORLD);
    MPI_Issend(now.send, 1, types[1], NEXT, 0, WORLD, &requests[1]);
    MPI_Type_free(&types[1]);
    MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD), MPI_Barrier(WORLD);
    observe();

    /* The host copy of a freed send must not go to the next one while it is still to be read. */
    for (int tag = 0; tag < 2; tag++) {
        MPI_Isend(item(now.send, now.send_type, tag), now.count, now.send_type, NEXT, tag, WORLD, &requests[tag]);
        MPI_Request_free(&requests[tag]);
        CHECK(requests[tag] == MPI_REQUEST_NULL);
    }
    MPI_Barrier(WORLD);
    for (int tag = 0; tag < 2; tag++) MPI_Recv(RECEIVED, PREVIOUS, tag, WORLD, MPI_STATUS_IGNORE), observe();
    MPI_Barrier(WORLD);
}

static void note_error(int code) {
    int class;
    MPI_Error_class(code, &class);
    CHECK(class != MPI_SUCCESS);
    note(class);
}

/* Bad arguments get Open MPI's own codes, and leave the buffers alone. */
static void bad_arguments(void) {
    MPI_Datatype uncommitted;
    MPI_Request request;
    MPI_Type_vector(2, 1, 2, MPI_INT, &uncommitted);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    note_error(MPI_Send(now.send, -1, now.send_type, NEXT, 0, WORLD));
    note_error(MPI_Send(now.send, 1, MPI_DATATYPE_NULL, NEXT, 0, WORLD));
    note_error(MPI_Send(now.send, 1, uncommitted, NEXT, 0, WORLD));
    note_error(MPI_Recv(RECEIVED, ranks, 0, WORLD, MPI_STATUS_IGNORE));
    note_error(MPI_Irecv(RECEIVED, ranks, 0, WORLD, &request));
    note_error(MPI_Bcast(RECEIVED, ranks, WORLD));
    note_error(MPI_Iallreduce(now.send, RECEIVED, MPI_OP_NULL, WORLD, &request));
    note_error(MPI_Allreduce(now.send, RECEIVED, now.op, MPI_COMM_NULL));
    note_error(MPI_Alltoallv(now.send, NULL, NULL, now.send_type, now.recv, NULL, NULL, now.recv_type, WORLD));
    note_error(MPI_Neighbor_alltoall(SENT, RECEIVED, WORLD));
    note_error(MPI_Pack(SENT, now.recv, 1, &(int){0}, WORLD));
    note_error(MPI_Unpack(now.send, 1, &(int){0}, RECEIVED, WORLD));
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL), MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL);
    MPI_Type_free(&uncommitted);
}

/* One message is too long for its receive. The other must still arrive, and nothing may be written behind the first. */
static void truncated(void) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    int zeroes[2] = {0};
    /* ob1 does not report it for a rank's message to itself. */
    if (ranks == 1) return;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Irecv(now.recv, 1, MPI_INT, PREVIOUS, 0, WORLD, &requests[0]);
    MPI_Irecv(now.recv + 8, now.count, MPI_INT, PREVIOUS, 1, WORLD, &requests[1]);
    MPI_Barrier(WORLD);
    MPI_Send(zeroes, 2, MPI_INT, NEXT, 0, WORLD);
    MPI_Send(SENT, NEXT, 1, WORLD);
    /* The UCX PML may free a request that is still pending along with one that has failed, also on host memory. */
    int is_safe = !getenv("OMPI_MCA_pml") || strcmp(getenv("OMPI_MCA_pml"), "ucx");
    while (!is_safe) MPI_Request_get_status(requests[1], &is_safe, MPI_STATUS_IGNORE);
    CHECK(MPI_Waitall(2, requests, statuses) == MPI_ERR_IN_STATUS && statuses[0].MPI_ERROR == MPI_ERR_TRUNCATE);
    if (statuses[1].MPI_ERROR == MPI_ERR_PENDING) CHECK(MPI_Wait(&requests[1], MPI_STATUS_IGNORE) == MPI_SUCCESS);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    /* What a truncated receive holds is undefined. */
    MPI_Unpack(zeroes, sizeof zeroes, &(int){0}, now.recv, 1, MPI_INT, WORLD);
}

/* A collective's copy of a rank's own share treats packed bytes apart. */
static void packed_shares(void) {
    int len = now.count * size_of(now.send_type);
    MPI_Allgather(SENT, now.recv, len, MPI_PACKED, WORLD);
    observe();
    MPI_Alltoall(now.send, len, MPI_PACKED, RECEIVED, WORLD);
}

/* A few blocks that lie far apart in a large allocation. */
static void sparse(void) {
    enum { ROWS = 50, STRIDE = 1 << 20 };
    static buffer matrix;
    MPI_Datatype column;
    MPI_Request request;
    if (!matrix.at) matrix = new_buffer(memory, ROWS * STRIDE);
    MPI_Type_vector(ROWS, 4, STRIDE, MPI_BYTE, &column), MPI_Type_commit(&column);
    char *sent = pattern(now.seed, 4 * ROWS), seen[4 * ROWS];
    if (rank == 0) MPI_Unpack(sent, sizeof seen, &(int){0}, matrix.at, 1, column, WORLD);
    MPI_Ibcast(matrix.at, 1, column, 0, WORLD, &request);
    finish(&request);
    for (int row = 0; row < ROWS; row++) load(seen + 4 * row, (buffer){matrix.at + row * STRIDE, memory}, 4);
    CHECK(!memcmp(seen, sent, sizeof seen));
    MPI_Type_free(&column), free(sent);
}

const test_case REQUESTS[] = {
    {"short_message", short_message, MOVES, IMMEDIATE},
    {"no_message", no_message, MOVES, IMMEDIATE},
    {"several", several, MOVES, PERSISTENT},
    {"freed_early", freed_early, MOVES, IMMEDIATE},
    {"bad_arguments", bad_arguments, ANY_TYPE, BLOCKING},
    {"truncated", truncated, PLAIN_ONLY, IMMEDIATE},
    {"packed_shares", packed_shares, ANY_TYPE, BLOCKING},
    {"sparse", sparse, PLAIN_ONLY, IMMEDIATE},
    {0},
};
