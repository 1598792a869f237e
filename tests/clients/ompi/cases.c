/* Fixed cases, each checked against bytes that are worked out without MPI. */
#include <dlfcn.h>
#include <pthread.h>

#include "client.h"

enum { ROWS = 4096, ROW = 8, STRIDE = 24, SPAN = ROWS * STRIDE, SHARE = 1000 };

static MPI_Datatype new_vector(void) {
    MPI_Datatype type;
    MPI_Type_vector(ROWS, 1, STRIDE / ROW, MPI_DOUBLE, &type);
    MPI_Type_commit(&type);
    return type;
}

static void copy_rows(char *to, const char *from) {
    for (size_t at = 0; at < SPAN; at += STRIDE) memcpy(to + at, from + at, ROW);
}

void vector(void) {
    MPI_Datatype type = new_vector();
    char *sent = pattern(0, SPAN), *expected = pattern(rank, SPAN);
    buffer data = filled(memory, expected, SPAN);
    if (rank == 0) MPI_Send(data.at, 1, type, 1, 0, MPI_COMM_WORLD);
    else MPI_Recv(data.at, 1, type, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    copy_rows(expected, sent);
    CHECK(holds(data, expected, SPAN));
    MPI_Type_free(&type);
}

void allreduce(void) {
    int mine[SHARE], sums[SHARE];
    for (int index = 0; index < SHARE; index++) mine[index] = index * (rank + 2), sums[index] = index * 5;
    buffer from = filled(memory, mine, sizeof mine), to = filled(memory, mine, sizeof mine);
    MPI_Allreduce(from.at, to.at, SHARE, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(holds(to, sums, sizeof sums));
}

/* Small shares go through host memory. Large ones go from GPU to GPU, once the first have set that up. */
void alltoall(void) {
    for (size_t share = SHARE; share <= SHARE << 10; share <<= 5) {
        char *expected = malloc(2 * share);
        for (int peer = 0; peer < 2; peer++)
            memcpy(expected + peer * share, pattern(peer, 2 * share) + rank * share, share);
        buffer from = filled(memory, pattern(rank, 2 * share), 2 * share);
        buffer to = filled(memory, pattern(2, 2 * share), 2 * share);
        MPI_Alltoall(from.at, share, MPI_BYTE, to.at, share, MPI_BYTE, MPI_COMM_WORLD);
        CHECK(holds(to, expected, 2 * share));
    }
}

void self_alltoall(void) {
    char *sent = pattern(0, SHARE);
    buffer from = filled(memory, sent, SHARE), to = filled(memory, pattern(1, SHARE), SHARE);
    MPI_Alltoall(from.at, SHARE, MPI_BYTE, to.at, SHARE, MPI_BYTE, MPI_COMM_SELF);
    CHECK(holds(to, sent, SHARE));
}

/* Open MPI moves buffers that overlap as memmove does. */
void shift(void) {
    enum { LEN = 5 << 20, BY = 1001 };
    char *expected = pattern(0, LEN + BY);
    buffer data = filled(memory, expected, LEN + BY);
    for (int to = 0; to <= BY; to += BY) {
        MPI_Alltoall(data.at + BY - to, LEN, MPI_BYTE, data.at + to, LEN, MPI_BYTE, MPI_COMM_SELF);
        memmove(expected + to, expected + BY - to, LEN);
        CHECK(holds(data, expected, LEN + BY));
    }
}

/* One datatype that reaches into two GPU allocations and the host, packed into each kind. */
void scattered(void) {
    enum { PARTS = 12, PART = 40 };
    char *bytes = pattern(0, SPAN), expected[PARTS * PART];
    buffer homes[3] = {filled(memory, bytes, SPAN), filled(HOST, bytes, SPAN), filled(memory, bytes, SPAN)};
    MPI_Aint offsets[PARTS];
    for (int part = 0; part < PARTS; part++) {
        offsets[part] = (MPI_Aint)homes[part / 2 % 3].at - (MPI_Aint)homes[0].at + part * 100;
        memcpy(expected + part * PART, bytes + part * 100, PART);
    }
    MPI_Datatype type;
    MPI_Type_create_hindexed_block(PARTS, PART, offsets, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    for (int home = 0; home < 2; home++) {
        buffer packed = filled(homes[home].kind, bytes, sizeof expected);
        MPI_Pack(homes[0].at, 1, type, packed.at, sizeof expected, &(int){0}, MPI_COMM_SELF);
        CHECK(holds(packed, expected, sizeof expected));
    }
    MPI_Type_free(&type);
}

static void *pack_and_unpack(void *argument) {
    const buffer *pair = argument;
    MPI_Datatype type = new_vector();
    char packed[ROWS * ROW];
    for (int round = 0; round < 20; round++) {
        MPI_Pack(pair[0].at, 1, type, packed, sizeof packed, &(int){0}, MPI_COMM_SELF);
        MPI_Unpack(packed, sizeof packed, &(int){0}, pair[1].at, 1, type, MPI_COMM_SELF);
    }
    MPI_Type_free(&type);
    return NULL;
}

/* The threads have no current context. */
void threads(void) {
    enum { THREADS = 4 };
    buffer pairs[THREADS][2];
    pthread_t ids[THREADS];
    for (int index = 0; index < 2 * THREADS; index++)
        pairs[index / 2][index % 2] = filled(memory, pattern(index, SPAN), SPAN);
    for (int index = 0; index < THREADS; index++)
        CHECK(!pthread_create(&ids[index], NULL, pack_and_unpack, pairs[index]));
    for (int index = 0; index < THREADS; index++) {
        char *expected = pattern(2 * index + 1, SPAN);
        copy_rows(expected, pattern(2 * index, SPAN));
        CHECK(!pthread_join(ids[index], NULL) && holds(pairs[index][1], expected, SPAN));
    }
}

/* As cudaDeviceReset. */
void reset(void) { CU(cuDevicePrimaryCtxReset_v2, 0); }

/* Says how far CUDA has been started, and checks that there is no context. */
void idle(void) {
    void *context = NULL;
    int flags, is_active = 0, is_initialised = driver_function("cuCtxGetCurrent")(&context) == 0;
    if (is_initialised) CU(cuDevicePrimaryCtxGetState, 0, &flags, &is_active);
    CHECK(!context && !is_active);
    printf("CUDA is %s\n", is_initialised ? "initialised" : "untouched");
}

static int queries_to_pack(const void *from) {
    char packed[ROW];
    int before = driver_function("fake_pointer_queries")();
    MPI_Pack(from, ROW, MPI_BYTE, packed, ROW, &(int){0}, MPI_COMM_SELF);
    CHECK(!memcmp(packed, from, ROW));
    return driver_function("fake_pointer_queries")() - before;
}

/* The fake driver is asked about a mapping, which could be anything, but not about the stack, statics or the heap. */
void few_queries(void) {
    static char zeroed[SPAN];
    char local[ROW] = "stack";
    start_gpu();
    CHECK(queries_to_pack(local) == 0 && queries_to_pack(zeroed + SPAN - ROW) == 0);
    for (int grown = 0; grown < 100; grown++) CHECK(queries_to_pack(pattern(grown, SPAN)) == 0);
    CHECK(queries_to_pack(new_buffer(MAPPED, ROW).at) > 0);
}

static void *internal(const char *name) {
    void *function = dlsym(RTLD_DEFAULT, name);
    CHECK(function);
    return function;
}

/* Only the openib BTL of 4.x starts copies on a stream. This makes the calls that ob1 makes for it. */
void async_copy(void) {
    enum { FLAGS = 5, IS_MANAGED = 0x10000000 };
    void *(*create)(int, int) = internal("opal_convertor_create");
    void (*classify)(void *, void *) = internal("mca_cuda_convertor_init");
    void (*use_stream)(void *, void *) = internal("opal_cuda_set_copy_function_async");
    void *(*copy)(void *, void *, size_t, void *) = internal("opal_cuda_memcpy");
    char *sent = pattern(0, SHARE);
    buffer from = filled(memory, sent, SHARE), to = filled(PINNED, pattern(1, SHARE), SHARE);
    uint32_t *convertor = create(*(int *)internal("opal_local_arch"), 0);
    void *stream;
    CU(cuStreamCreate, &stream, 1);
    classify(convertor, from.at);
    CHECK(!!(convertor[FLAGS] & IS_MANAGED) == (memory == MANAGED));
    use_stream(convertor, stream);
    copy(to.at, from.at, SHARE, convertor);
    if (memcmp(to.at, sent, SHARE)) puts("the copy was still to be made");
    CU(cuStreamSynchronize, stream);
    CHECK(!memcmp(to.at, sent, SHARE));
}

/* Two users come, and go with one call too many, as Open MPI's components do. */
void extra_users(void) {
    int (*stage_one)(void) = internal("mca_common_cuda_stage_one_init");
    void (*fini)(void) = internal("mca_common_cuda_fini");
    CHECK(stage_one() == 0 && stage_one() == 0);
    for (int call = 0; call < 3; call++) fini();
}
