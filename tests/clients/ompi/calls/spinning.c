/* Calls beside work of the program's own: a kernel that waits for them, as one of NCCL's may, or a graph's capture. */
#include <unistd.h>

#include "calls.h"

enum { SHARE = 1 << 20, BLOCKS = 512, NON_BLOCKING = 1, RELAXED = 2 };
/* More blocks than any GPU has room for. The threads of each divide every GPU's limit. */
enum { FILLING_BLOCKS = 4096, SPINNER_THREADS = 512 };

/* It ends once its word is set, or its time is up. A block that runs out of time sets the word for the rest. */
static const char SPINNER[] = ".version 7.0\n.target sm_52\n.address_size 64\n"
                              ".visible .entry spin_until_set(.param .u64 address, .param .u64 nanoseconds) {\n"
                              "  .reg .pred %waits; .reg .u32 %word; .reg .u64 %at, %now, %end;\n"
                              "  mov.u32 %word, %tid.x; setp.ne.u32 %waits, %word, 0; @%waits bra done;\n"
                              "  ld.param.u64 %at, [address]; ld.param.u64 %end, [nanoseconds];\n"
                              "  mov.u64 %now, %globaltimer; add.u64 %end, %end, %now;\n"
                              "again:\n"
                              "  ld.volatile.u32 %word, [%at]; mov.u64 %now, %globaltimer;\n"
                              "  setp.eq.u32 %waits, %word, 0; setp.lt.and.u64 %waits, %now, %end, %waits;\n"
                              "  @%waits bra again;\n"
                              "  st.volatile.u32 [%at], 1;\n"
                              "done:\n"
                              "  bar.sync 0; ret;\n"
                              "}\n";

static buffer on_gpu, on_host;
static _Atomic int *word;
static void *spinner, *stream;
#define LEN ((size_t)ranks * SHARE)

static void prepare(void) {
    on_gpu = new_buffer(PLAIN, LEN), on_host = new_buffer(HOST, LEN);
    word = (_Atomic int *)new_buffer(PINNED, sizeof *word).at;
    void *module;
    CU(cuModuleLoadData, &module, SPINNER);
    CU(cuModuleGetFunction, &spinner, module, "spin_until_set");
    CU(cuStreamCreate, &stream, NON_BLOCKING);
}

static void spin(void *on, unsigned blocks, uint64_t nanoseconds) {
    *word = 0;
    CU(cuLaunchKernel, spinner, blocks, 1, 1, SPINNER_THREADS, 1, 1, 0, on, (void *[]){&word, &nanoseconds}, NULL);
}

/* Gives both buffers new bytes, and makes a call on the one in host memory. */
static void rehearse(void (*call)(buffer)) {
    static int seed;
    char *bytes = pattern(++seed * MOST_RANKS + rank, LEN);
    store(on_gpu, bytes, LEN), store(on_host, bytes, LEN), free(bytes);
    call(on_host);
}

/* Makes a call while rank 0 runs so many blocks, which end only after the result has been read on the default stream. */
static void call_beside(void (*call)(buffer), unsigned blocks) {
    rehearse(call);
    int spins = blocks && rank == 0;
    if (spins) spin(stream, blocks, 10000000000);
    call(on_gpu);
    CHECK(holds(on_gpu, on_host.at, LEN));
    CHECK(!spins || !*word);
    MPI_Barrier(WORLD);
    *word = 1;
    /* A kernel of the shim's that begins only now must change nothing. */
    CU(cuCtxSynchronize);
    CHECK(holds(on_gpu, on_host.at, LEN));
}

static void sum(buffer data) { MPI_Allreduce(MPI_IN_PLACE, data.at, SHARE / 4, MPI_UNSIGNED, MPI_SUM, WORLD); }
static void exchange(buffer data) { MPI_Alltoall(MPI_IN_PLACE, 0, MPI_BYTE, data.at, SHARE, MPI_BYTE, WORLD); }
static void broadcast(buffer data) { MPI_Bcast(data.at, SHARE, MPI_BYTE, ranks - 1, WORLD); }
static void sum_alone(buffer data) {
    MPI_Reduce_scatter_block(data.at, data.at + SHARE, SHARE / 4, MPI_UNSIGNED, MPI_SUM, MPI_COMM_SELF);
}

static void receive_irregular_data(buffer data) {
    int lengths[BLOCKS], offsets[BLOCKS], len = 0;
    for (int block = 0; block < BLOCKS; block++) len += lengths[block] = 1 + block % 7, offsets[block] = 16 * block + block % 5;
    MPI_Datatype type;
    MPI_Type_indexed(BLOCKS, lengths, offsets, MPI_BYTE, &type), MPI_Type_commit(&type);
    char *sent = pattern(rank, len);
    MPI_Sendrecv(sent, len, MPI_BYTE, rank, 0, data.at, 1, type, rank, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Type_free(&type), free(sent);
}

/* Each needs a kernel of the shim's to be loaded. */
static void (*const FIRST_CALLS[])(buffer) = {sum, receive_irregular_data};

void beside_a_kernel(void) {
    prepare();
    for (size_t index = 0; index < COUNT(FIRST_CALLS); index++) call_beside(FIRST_CALLS[index], 1), call_beside(FIRST_CALLS[index], 0);
}

void beside_a_full_gpu(void) {
    void (*const calls[])(buffer) = {sum, exchange, broadcast, sum_alone, receive_irregular_data};
    prepare();
    for (size_t index = 0; index < COUNT(calls); index++)
        for (int turn = 0; turn < 3; turn++) call_beside(calls[index], turn == 1 ? FILLING_BLOCKS : 0);
}

/* The kernel outlasts the shim's wait for room. */
void behind_the_default_stream(void) {
    prepare();
    call_beside(sum, 0);
    rehearse(sum);
    if (rank == 0) spin(NULL, 1, 200000000);
    sum(on_gpu);
    CHECK(rank != 0 || *word);
    CHECK(holds(on_gpu, on_host.at, LEN));
}

void beside_a_capture(void) {
    prepare();
    void *graph;
    if (rank == 0) CU(cuStreamBeginCapture_v2, stream, RELAXED);
    for (size_t index = 0; index < COUNT(FIRST_CALLS); index++) {
        rehearse(FIRST_CALLS[index]);
        FIRST_CALLS[index](on_gpu);
        CHECK(holds(on_gpu, on_host.at, LEN));
    }
    if (rank == 0) CU(cuStreamEndCapture, stream, &graph);
    /* The shim cannot see that the capture has ended, and gives it two seconds. */
    usleep(2100000);
    for (size_t index = 0; index < COUNT(FIRST_CALLS); index++) call_beside(FIRST_CALLS[index], 0);
}
