/* The collectives that may run on the GPUs. Each must give what it gives on host memory. */
#include <math.h>
#include <pthread.h>
#include <unistd.h>

#include "calls.h"

enum { ALLREDUCE, REDUCE_SCATTER, ALLGATHER, BCAST, ALLTOALL, COLLECTIVE_KINDS };
enum { COMM_KINDS = 13, MARGIN = 64, LONG_MESSAGE = 1 << 20 };

typedef struct {
    int kind, count, root, is_in_place;
    MPI_Datatype type;
    MPI_Op op;
    MPI_Comm comm;
} step;

/* A new communicator of two ranks or more, by each of MPI's ways but that of merging. */
static MPI_Comm new_comm(int kind) {
    MPI_Comm made, between;
    MPI_Group all;
    MPI_Request request;
    int ends[MOST_RANKS] = {0}, none[1] = {0};
    MPI_Comm_group(WORLD, &all);
    switch (kind) {
        case 0: MPI_Comm_dup(WORLD, &made); break;
        case 1: MPI_Comm_idup(WORLD, &made, &request), MPI_Wait(&request, MPI_STATUS_IGNORE); break;
        case 2: MPI_Comm_dup_with_info(WORLD, MPI_INFO_NULL, &made); break;
        case 3: MPI_Comm_split(WORLD, 0, -rank, &made); break;
        case 4: MPI_Comm_split(WORLD, ranks >= 4 && rank % 2, rank, &made); break;
        case 5: MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &made); break;
        case 6: MPI_Comm_create(WORLD, all, &made); break;
        case 7: MPI_Comm_create_group(WORLD, all, 5, &made); break;
        case 8: MPI_Cart_create(WORLD, 1, &ranks, none, 0, &made); break;
        case 9: between = new_comm(8), MPI_Cart_sub(between, (int[]){1}, &made), MPI_Comm_free(&between); break;
        case 10: MPI_Graph_create(WORLD, ranks, ends, none, 0, &made); break;
        case 11: MPI_Dist_graph_create(WORLD, 0, none, none, none, none, MPI_INFO_NULL, 0, &made); break;
        default: MPI_Dist_graph_create_adjacent(WORLD, 0, none, none, 0, none, none, MPI_INFO_NULL, 0, &made);
    }
    MPI_Group_free(&all);
    return made;
}

static void make(step next, char *send, char *recv) {
    void *input = next.is_in_place ? MPI_IN_PLACE : send;
    switch (next.kind) {
        case ALLREDUCE: MPI_Allreduce(input, recv, next.count, next.type, next.op, next.comm); break;
        case REDUCE_SCATTER: MPI_Reduce_scatter_block(input, recv, next.count, next.type, next.op, next.comm); break;
        case ALLGATHER: MPI_Allgather(input, next.count, next.type, recv, next.count, next.type, next.comm); break;
        case BCAST: MPI_Bcast(recv, next.count, next.type, next.root, next.comm); break;
        case ALLTOALL: MPI_Alltoall(input, next.count, next.type, recv, next.count, next.type, next.comm); break;
    }
}

static int is_real(MPI_Datatype type) { return type == MPI_FLOAT || type == MPI_C_FLOAT_COMPLEX; }

/* Random bytes, or for floats numbers from 1 to 2. Each 8 bytes are a double from 2^-7 to 2 as well. */
static char *new_data(uint64_t seed, size_t len, MPI_Datatype type) {
    uint32_t *words = (uint32_t *)pattern(seed, len);
    for (size_t at = 0; at < len / 4 && (is_real(type) || type == MPI_DOUBLE); at++) words[at] = 0x3f800000 | words[at] >> 9;
    return (char *)words;
}

/* Only the result of a sum of floats may differ, and only by rounding. */
static int is_alike(step next, const char *got, const char *expected, size_t len) {
    int is_rounded = next.kind <= REDUCE_SCATTER && next.op == MPI_SUM;
    if (!is_rounded || !(is_real(next.type) || next.type == MPI_DOUBLE)) return !memcmp(got, expected, len);
    for (size_t at = 0; is_real(next.type) && at < len / 4; at++)
        if (!(fabs(((float *)got)[at] / ((float *)expected)[at] - 1) < 1e-6)) return 0;
    for (size_t at = 0; next.type == MPI_DOUBLE && at < len / 8; at++)
        if (!(fabs(((double *)got)[at] / ((double *)expected)[at] - 1) < 1e-14)) return 0;
    return 1;
}

/* Rank 1 comes to the collective only once rank 0, which is waiting in it, has received a long message. */
static void make_behind_a_message(step next, char *send, char *recv, buffer message) {
    char *bytes = pattern(next.count, LONG_MESSAGE);
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank == 0) MPI_Irecv(message.at, LONG_MESSAGE, MPI_BYTE, 1, 0, WORLD, &request);
    if (rank == 1) usleep(2000), MPI_Ssend(bytes, LONG_MESSAGE, MPI_BYTE, 0, 0, WORLD);
    make(next, send, recv);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(rank != 0 || holds(message, bytes, LONG_MESSAGE));
    free(bytes);
}

/* Draws `steps` calls, of which a rank's share has up to `most` bytes. */
static void draw_calls(int steps, int most) {
    MPI_Datatype column, pair;
    MPI_Type_vector(2, 1, 2, MPI_INT, &column), MPI_Type_commit(&column);
    MPI_Type_contiguous(2, MPI_INT, &pair), MPI_Type_commit(&pair);
    const MPI_Datatype reduced[] = {MPI_INT, MPI_UINT32_T, MPI_LONG, MPI_FLOAT, MPI_DOUBLE, MPI_C_FLOAT_COMPLEX, MPI_SHORT};
    const MPI_Op ops[] = {MPI_SUM, MPI_SUM, MPI_MIN, MPI_MAX};
    size_t room = (size_t)(2 * most + 32) * ranks + 2 * MARGIN;
    buffer buffers[2][2], message = new_buffer(memory, LONG_MESSAGE);
    for (int side = 0; side < 2; side++) buffers[0][side] = new_buffer(memory, room), buffers[1][side] = new_buffer(HOST, room);
    for (int seed = 1; seed <= steps; seed++) {
        seed_types(seed, 0);
        step next = {.kind = seed % COLLECTIVE_KINDS, .is_in_place = !below(3), .op = ops[below(COUNT(ops))]};
        int comm_kind = below(COMM_KINDS + 6), size, item;
        next.comm = comm_kind < COMM_KINDS ? new_comm(comm_kind) : comm_kind == COMM_KINDS ? MPI_COMM_SELF : WORLD;
        MPI_Comm_size(next.comm, &size);
        next.type = next.kind <= REDUCE_SCATTER ? reduced[below(COUNT(reduced))] : below(2) ? MPI_CHAR : pair;
        if (next.type == MPI_C_FLOAT_COMPLEX) next.op = MPI_SUM;
        if (next.type == MPI_SHORT) next.op = MPI_MAX;
        MPI_Type_size(next.type, &item);
        next.root = below(size), next.count = below((below(3) ? most : 100) / item);
        int offset = MARGIN + (next.type == MPI_CHAR ? below(16) : 8 * below(2)), has_message = !below(4);
        /* In every fourth step, each rank draws its own memory, and may spread its pairs out. */
        uint64_t lot = below(4) ? 0 : next_random(&(uint64_t){seed * MOST_RANKS + rank});
        if (next.type == pair && lot & 4) next.type = column;
        size_t used = ((size_t)size * next.count * (next.type == column ? 12 : item) + 2 * MARGIN + 16) / 8 * 8;
        char *sent = new_data(2 * (seed * MOST_RANKS + rank), used, next.type), *got = malloc(used);
        char *expected = new_data(2 * (seed * MOST_RANKS + rank) + 1, used, next.type);
        buffer send = buffers[lot & 1][0], recv = buffers[lot >> 1 & 1][1];
        store(send, sent, used), store(recv, expected, used);
        make(next, sent + offset, expected + offset);
        if (has_message) make_behind_a_message(next, send.at + offset, recv.at + offset, message);
        else make(next, send.at + offset, recv.at + offset);
        load(got, recv, used);
        /* What lies behind the result is undefined. */
        size_t checked = next.kind == REDUCE_SCATTER && next.is_in_place ? offset + (size_t)next.count * item : used;
        if (!is_alike(next, got, expected, checked) || !holds(send, sent, used)) {
            fprintf(stderr, "rank %d: step %d differs: collective %d of %d items\n", rank, seed, next.kind, next.count);
            exit(1);
        }
        if (comm_kind < COMM_KINDS) MPI_Comm_free(&next.comm);
        free(sent), free(got), free(expected);
    }
}

void drawn_collectives(void) { draw_calls(150, 50000); }
void long_collectives(void) { draw_calls(25, 12 << 20); }

/* An all-reduce of a number that differs with the seed. Returns MPI's code. */
static int sum_in(buffer data, MPI_Comm comm, int seed) {
    int size, code;
    MPI_Comm_size(comm, &size);
    store(data, &seed, sizeof seed);
    code = MPI_Allreduce(MPI_IN_PLACE, data.at, 1, MPI_INT, MPI_SUM, comm);
    CHECK(code != MPI_SUCCESS || holds(data, &(int){size * seed}, sizeof seed));
    return code;
}

/* More of them than a rank has slots, with a host buffer first. */
void each_communicator(void) {
    buffer on_host = new_buffer(HOST, 4), on_gpu = new_buffer(memory, 4);
    for (int round = 0; round < 20 * COMM_KINDS; round++) {
        MPI_Comm comm = new_comm(round % COMM_KINDS);
        sum_in(on_host, comm, round), sum_in(on_gpu, comm, round);
        MPI_Comm_free(&comm);
    }
}

static void *sum_often(void *comm) {
    start_gpu();
    buffer data = new_buffer(memory, 4);
    /* A thread that was matched with another's call would get that one's number. */
    int first = 1000 * (int)((uintptr_t)comm / sizeof(MPI_Comm) % 4);
    for (int round = 0; round < 100; round++) sum_in(data, *(MPI_Comm *)comm, first + round);
    return NULL;
}

void threads_on_gpus(void) {
    _Alignas(4 * sizeof(MPI_Comm)) MPI_Comm comms[4];
    pthread_t ids[4];
    for (int index = 0; index < 4; index++) comms[index] = new_comm(0);
    sum_often(&comms[0]);
    for (int index = 0; index < 4; index++) CHECK(!pthread_create(&ids[index], NULL, sum_often, &comms[index]));
    for (int index = 0; index < 4; index++) CHECK(!pthread_join(ids[index], NULL));
}

/* The first call outlasts the others' patience. MPI forbids the second, a broadcast whose root must go on, but it works. */
void late_ranks(void) {
    buffer data = new_buffer(memory, 4);
    if (rank == 1) usleep(1300000);
    sum_in(data, WORLD, 1);
    if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Bcast(data.at, 1, MPI_INT, 0, WORLD);
    if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
    sum_in(data, WORLD, 2);
}

static void finalize(void) { MPI_Finalize(); }

/* This runs after the exit handlers that the first collective registers. */
void finalize_at_exit(void) {
    atexit(finalize);
    sum_in(new_buffer(memory, 4), WORLD, 1);
    if (rank == 0) puts("finalize_at_exit passed");
    exit(0);
}

/* Many programs reset the GPU before they end MPI. */
void reset_after_collectives(void) {
    enum { SHARE = 1 << 20 };
    sum_in(new_buffer(PLAIN, 4), WORLD, 1);
    MPI_Alltoall(MPI_IN_PLACE, 0, MPI_BYTE, new_buffer(PLAIN, ranks * SHARE).at, SHARE, MPI_BYTE, WORLD);
    CU(cuDevicePrimaryCtxReset_v2, 0);
    sum_in(new_buffer(PLAIN, 4), WORLD, 2);
}
