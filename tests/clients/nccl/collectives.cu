// One rank of a job whose collectives libputlane-nccl.so takes. Each mode holds it to one part of NCCL's contract, and
// passes on NCCL alone too, unless it asks what was taken.
// Usage: collectives RANK RANKS FOLDER LARGEST_BYTES MODE...
#include <cuda.h>

#include <cmath>
#include <random>

#include "job.cuh"

// All ranks make the same draws from the first, and each its own from the second.
static std::mt19937_64 shared_draws(1), own_draws;

static bool is_taken(ncclComm_t communicator) {
    auto largest_taken = (uint64_t(*)(void *))dlsym(RTLD_DEFAULT, "putlane_nccl_largest_taken");
    return largest_taken && largest_taken(communicator) > 0;
}

__global__ void pause_for(long long cycles) {
    for (long long began = clock64(); clock64() - began < cycles;) {}
}

static void all_reduce(size_t count, cudaStream_t on = stream) {
    NCCL(ncclAllReduce(source, sink, count, ncclUint32, ncclSum, comm, on));
}

static void checked_all_reduce(const char *what, size_t count = 1001) {
    prepare(count);
    all_reduce(count);
    expect(sink, count, 0, ranks - 1);
    verify(what, count);
}

// ---- A seeded mix. Its seeds live on the GPU, so that every replay of a graph sends other words.

struct Strand {
    cudaStream_t stream;
    unsigned *from, *to, *seed;
};

__global__ void fill_next(unsigned *data, size_t count, const unsigned *seed, unsigned salt, int rank) {
    EACH_INDEX(count) data[i] = word(*seed + salt, rank, i);
}

// Word `i` is that of rank `i / share` if `first` is negative, and else the sum over the ranks from `first` to `last`.
__global__ void compare_next(const unsigned *data, size_t count, const unsigned *seed, unsigned salt, int first, int last,
                             size_t offset, size_t share) {
    EACH_INDEX(count) {
        unsigned sum = first < 0 ? word(*seed + salt, i / share, i % share) : 0;
        for (int rank = first; rank >= 0 && rank <= last; rank++) sum += word(*seed + salt, rank, offset + i);
        if (data[i] != sum) atomicAdd(&wrong_words, 1);
    }
}

__global__ void advance(unsigned *seed) { *seed += 1000003; }

static Strand new_strand() {
    Strand strand;
    CUDA(cudaStreamCreateWithFlags(&strand.stream, cudaStreamNonBlocking));
    for (unsigned **buffer : {&strand.from, &strand.to}) CUDA(cudaMalloc(buffer, 4 * (largest + 64)));
    CUDA(cudaMalloc(&strand.seed, 4));
    CUDA(cudaMemset(strand.seed, 0, 4));
    return strand;
}

// Fills a strand's input for a random call. Returns the call, and the check that follows it.
static std::pair<std::function<void()>, std::function<void()>> draw_call(const Strand &strand) {
    enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE, SEND_RECV };
    int kind = shared_draws() % 32 ? shared_draws() % 4 : REDUCE + shared_draws() % 2, root = shared_draws() % ranks;
    double most = shared_draws() % 200 ? 4096 : largest / ranks;
    size_t share = std::pow(most, shared_draws() % 1001 / 1000.0), count = share * ranks;
    unsigned salt = shared_draws(), *from = strand.from + own_draws() % 2 * (own_draws() % 8), *seed = strand.seed;
    unsigned *to = strand.to + own_draws() % 2 * (own_draws() % 8);
    cudaStream_t on = strand.stream;
    if (kind != SEND_RECV && own_draws() % 2) {
        to = from + (kind == REDUCE_SCATTER ? rank * share : 0);
        if (kind == ALL_GATHER) from += rank * share;
    }
    if (own_draws() % 64 == 0) pause_for<<<1, 1, 0, on>>>(own_draws() % 100000);
    int blocks = count > 65536 ? 16 : 1;
    fill_next<<<blocks, 512, 0, on>>>(from, kind == ALL_GATHER ? share : count, seed, salt, rank);
    auto call = [=] {
        if (kind == ALL_REDUCE) NCCL(ncclAllReduce(from, to, count, ncclUint32, ncclSum, comm, on));
        if (kind == ALL_GATHER) NCCL(ncclAllGather(from, to, share, ncclUint32, comm, on));
        if (kind == REDUCE_SCATTER) NCCL(ncclReduceScatter(from, to, share, ncclUint32, ncclSum, comm, on));
        if (kind == BROADCAST) NCCL(ncclBroadcast(from, to, count, ncclUint32, root, comm, on));
        if (kind == REDUCE) NCCL(ncclReduce(from, to, count, ncclUint32, ncclSum, root, comm, on));
        if (kind != SEND_RECV) return;
        NCCL(ncclGroupStart());
        NCCL(ncclSend(from, count, ncclUint32, next(), comm, on));
        NCCL(ncclRecv(to, count, ncclUint32, previous(), comm, on));
        NCCL(ncclGroupEnd());
    };
    int sender = kind == ALL_GATHER ? -1 : kind == BROADCAST ? root : previous();
    bool is_sum = kind == ALL_REDUCE || kind == REDUCE_SCATTER || kind == REDUCE;
    size_t length = kind == REDUCE_SCATTER ? share : kind == REDUCE && rank != root ? 0 : count;
    return {call, [=] {
                compare_next<<<blocks, 512, 0, on>>>(to, length, seed, salt, is_sum ? 0 : sender, is_sum ? ranks - 1 : sender,
                                                     kind == REDUCE_SCATTER ? rank * share : 0, share);
            }};
}

// Queues about so many calls on two strands, alone and in groups, and returns how many.
static size_t queue_calls(const Strand *strands, size_t calls) {
    size_t queued = 0;
    for (; queued < calls; queued++) {
        int which = shared_draws() % 2;
        auto [call, check] = draw_call(strands[which]);
        if (shared_draws() % 8) {
            call(), check();
            continue;
        }
        auto [other_call, other_check] = draw_call(strands[!which]);
        NCCL(ncclGroupStart());
        call(), other_call();
        NCCL(ncclGroupEnd());
        check(), other_check(), queued++;
    }
    return queued;
}

static void mix() {
    struct Graph {
        Strand strands[2];
        cudaGraphExec_t runnable;
        size_t calls;
    } graphs[3];
    Strand eager[2] = {new_strand(), new_strand()};
    for (Graph &graph : graphs) graph.strands[0] = new_strand(), graph.strands[1] = new_strand();
    CUDA(cudaDeviceSynchronize());
    size_t wanted = atol(getenv("TEST_CALLS") ? getenv("TEST_CALLS") : "20000"), made = queue_calls(eager, 200);
    cudaEvent_t link;
    CUDA(cudaEventCreateWithFlags(&link, cudaEventDisableTiming));
    auto follow = [&](cudaStream_t later, cudaStream_t earlier) {
        CUDA(cudaEventRecord(link, earlier));
        CUDA(cudaStreamWaitEvent(later, link));
    };
    cudaStream_t usual = stream;
    while (made < wanted) {
        for (Graph &graph : graphs) {
            stream = graph.strands[0].stream;
            graph.runnable = capture([&] {
                follow(graph.strands[1].stream, stream);
                for (Strand &strand : graph.strands) advance<<<1, 1, 0, strand.stream>>>(strand.seed);
                graph.calls = queue_calls(graph.strands, 100);
                follow(stream, graph.strands[1].stream);
            });
        }
        // Nothing but the communicator orders these streams.
        for (size_t until = std::min(wanted, made + 20000); made < until;) {
            Graph &graph = graphs[shared_draws() % 3];
            CUDA(cudaGraphLaunch(graph.runnable, graph.strands[0].stream));
            made += graph.calls + queue_calls(eager, shared_draws() % 30);
        }
        CUDA(cudaDeviceSynchronize());
        for (Graph &graph : graphs) CUDA(cudaGraphExecDestroy(graph.runnable));
    }
    stream = usual;
    verify("the mix", made);
    printf("made %zu calls\n", made);
}

// ---- One part of the contract each

// A call reads the last one's output on another stream, with no event between them.
static void order() {
    const size_t count = 3000;
    cudaStream_t usual = stream, other;
    CUDA(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    auto first = [&](bool is_forwarded) {
        pause_for<<<1, 1, 0, stream>>>(2000000);
        if (is_forwarded) NCCL(ncclReduce(source, sink, count, ncclUint32, ncclSum, 0, comm, stream));
        else all_reduce(count);
    };
    auto second = [&](bool is_forwarded) {
        if (is_forwarded) NCCL(ncclScatter(sink, sink + count, count / ranks, ncclUint32, 0, comm, stream));
        else NCCL(ncclBroadcast(sink, sink + count, count, ncclUint32, 0, comm, stream));
    };
    for (int way = 0; way < 16; way++) {
        cudaGraphExec_t graphs[2] = {};
        if (way & 4) graphs[0] = capture([&] { first(way & 1); });
        if (way & 8) graphs[1] = capture([&] { second(way & 2); });
        prepare(count);
        if (graphs[0]) CUDA(cudaGraphLaunch(graphs[0], stream));
        else first(way & 1);
        stream = other;
        if (graphs[1]) CUDA(cudaGraphLaunch(graphs[1], stream));
        else second(way & 2);
        expect(sink + count, way & 2 ? count / ranks : count, 0, ranks - 1, way & 2 ? count / ranks * rank : 0);
        verify("a call behind another stream's", way);
        stream = usual;
        for (cudaGraphExec_t graph : graphs)
            if (graph) CUDA(cudaGraphExecDestroy(graph));
    }
}

// Rank 0 groups an all-reduce with a transfer that rank 1 makes only after its all-reduce, or before it.
static void uneven_groups() {
    const size_t count = largest / 2;
    auto transfer = [&](int sender) {
        if (rank == sender) NCCL(ncclSend(source, count, ncclUint32, !sender, comm, stream));
        if (rank == !sender) NCCL(ncclRecv(sink + count, count, ncclUint32, sender, comm, stream));
    };
    // NCCL connects at the first transfer, for which both ranks must be in the call.
    transfer(0), transfer(1);
    for (int way = 0; way < (is_taken(comm) ? 4 : 2); way++) {
        int sender = way & 1;
        prepare(count);
        if (rank == 0) NCCL(ncclGroupStart());
        if (way & 2) transfer(sender);
        all_reduce(1000);
        if (!(way & 2)) transfer(sender);
        if (rank == 0) NCCL(ncclGroupEnd());
        expect(sink, 1000, 0, ranks - 1);
        if (rank == !sender) expect(sink + count, count, sender, sender);
        verify("uneven groups", way);
    }
}

static void await(ncclResult_t result, ncclComm_t on) {
    while (result == ncclInProgress) NCCL(ncclCommGetAsyncError(on, &result));
    NCCL(result);
}

// Runs the body on another communicator, as `comm`, which it then ends.
static void within(ncclComm_t other, std::function<void()> body) {
    ncclComm_t usual = comm;
    int usual_rank = rank, usual_ranks = ranks;
    unsigned usual_seed = seed;
    REQUIRE(is_taken(other) == is_taken(usual));
    comm = other;
    NCCL(ncclCommUserRank(comm, &rank));
    NCCL(ncclCommCount(comm, &ranks));
    body();
    await(ncclCommFinalize(comm), comm);
    NCCL(ncclCommDestroy(comm));
    comm = usual, rank = usual_rank, ranks = usual_ranks, seed = usual_seed;
}

static void non_blocking() {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t made;
    ncclResult_t result = ncclCommInitRankConfig(&made, ranks, next_id(), rank, &config);
    await(result, made);
    auto mixed_groups = [] {
        for (int round = 0; round < 20; round++) {
            prepare(1000);
            NCCL(ncclGroupStart());
            all_reduce(1000);
            NCCL(ncclSend(source, 1000, ncclUint32, next(), comm, stream));
            NCCL(ncclRecv(sink + 1000, 1000, ncclUint32, previous(), comm, stream));
            await(ncclGroupEnd(), comm);
            expect(sink, 1000, 0, ranks - 1);
            expect(sink + 1000, 1000, previous(), previous());
            verify("a non-blocking group", round);
        }
    };
    within(made, [&] {
        mixed_groups();
        ncclComm_t child;
        ncclResult_t result = ncclCommSplit(comm, 0, -rank, &child, nullptr);
        await(result == ncclSuccess ? ncclInProgress : result, comm);
        REQUIRE(child);
        await(ncclInProgress, child);
        within(child, mixed_groups);
    });
}

// It needs three ranks or more.
static void children() {
    ncclComm_t child, twin;
    NCCL(ncclCommSplit(comm, rank == 0 ? NCCL_SPLIT_NOCOLOR : 7, -rank, &child, nullptr));
    REQUIRE(!child == (rank == 0));
    if (child) within(child, [] { checked_all_reduce("a child"); });
    int excluded = 1;
    if (rank != excluded) {
        NCCL(ncclCommShrink(comm, &excluded, 1, &child, nullptr, NCCL_SHRINK_DEFAULT));
        within(child, [] { checked_all_reduce("a shrunk communicator"); });
    }
    // One group holds calls on two communicators, in either order.
    NCCL(ncclCommSplit(comm, 0, rank, &twin, nullptr));
    prepare(1000);
    NCCL(ncclGroupStart());
    for (int which : {rank % 2, 1 - rank % 2})
        NCCL(ncclAllReduce(source, sink + which * 1000, 1000, ncclUint32, ncclSum, which ? twin : comm, stream));
    NCCL(ncclGroupEnd());
    for (int which : {0, 1}) expect(sink + which * 1000, 1000, 0, ranks - 1);
    verify("two communicators in a group", 1000);
    NCCL(ncclCommDestroy(twin));
}

static void max_ctas() {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.minCTAs = 1, config.maxCTAs = 2;
    ncclComm_t narrow;
    NCCL(ncclCommSplit(comm, 0, rank, &narrow, &config));
    within(narrow, [&] {
        cudaGraph_t graph;
        cudaGraphNode_t nodes[16];
        size_t count = 16, kernels = 0;
        checked_all_reduce("two blocks", largest);
        CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        all_reduce(largest);
        CUDA(cudaStreamEndCapture(stream, &graph));
        CUDA(cudaGraphGetNodes(graph, nodes, &count));
        for (size_t index = 0; index < count; index++) {
            CUDA_KERNEL_NODE_PARAMS launch;
            if (cuGraphKernelNodeGetParams(nodes[index], &launch) != CUDA_SUCCESS) continue;
            REQUIRE(launch.gridDimX <= 2);
            kernels++;
        }
        REQUIRE(kernels == 1);
        CUDA(cudaGraphDestroy(graph));
    });
}

// Rank 0 makes a communicator while its kernel waits for a call that the others make only afterwards.
static void init_behind_a_kernel() {
    ncclComm_t made;
    prepare(1000);
    if (rank == 0) all_reduce(1000);
    double began = time(nullptr);
    NCCL(ncclCommInitRank(&made, ranks, next_id(), rank));
    if (rank != 0) all_reduce(1000);
    expect(sink, 1000, 0, ranks - 1);
    verify("a call around an init", 1000);
    REQUIRE(time(nullptr) - began < 20);
    within(made, [] { checked_all_reduce("a communicator made behind a kernel"); });
}

// The last rank dies. The others hear of it, get no result, abort and go on without it.
static void death() {
    checked_all_reduce("before the death");
    if (rank == ranks - 1) raise(SIGKILL);
    for (int queued = 0; queued < 100; queued++) all_reduce(largest);
    REQUIRE(finish() == ncclRemoteError);
    REQUIRE(cudaStreamQuery(stream) == cudaErrorNotReady);
    NCCL(ncclCommAbort(comm));
    CUDA(cudaStreamSynchronize(stream));
    ranks--;
    join();
    REQUIRE(is_taken(comm));
    checked_all_reduce("after the death", largest);
}

// The last rank never makes a call, and the others shrink it away.
static void shrink_with_abort() {
    int excluded = ranks - 1;
    ncclComm_t parent = comm;
    if (rank == excluded) {
        NCCL(ncclCommAbort(comm));
        puts("every word was right");
        exit(0);
    }
    all_reduce(1000);
    NCCL(ncclCommShrink(parent, &excluded, 1, &comm, nullptr, NCCL_SHRINK_ABORT));
    CUDA(cudaStreamSynchronize(stream));
    NCCL(ncclCommAbort(parent));
    ranks--;
    checked_all_reduce("after a shrink");
}

// A rank that exits after its last call is no error for one that is slower.
static void early_exit() {
    checked_all_reduce("before an exit");
    if (rank == 0) puts("every word was right"), exit(0);
    sleep(1);
    ncclResult_t state;
    NCCL(ncclCommGetAsyncError(comm, &state));
    NCCL(state);
}

static void bad_arguments() {
    REQUIRE(ncclBroadcast(source, sink, 8, ncclUint32, ranks, comm, stream) == ncclInvalidArgument);
    REQUIRE(ncclAllReduce(source, sink, 8, (ncclDataType_t)99, ncclSum, comm, stream) == ncclInvalidArgument);
    REQUIRE(ncclAllReduce(source, sink, 8, ncclUint32, ncclSum, nullptr, stream) == ncclInvalidArgument);
    REQUIRE(ncclGroupEnd() == ncclInvalidUsage);
    all_reduce(0);
    checked_all_reduce("after bad arguments");
}

static void locked_context() {
    call_behind([] { all_reduce(largest); }, [] { expect(sink, largest, 0, ranks - 1); });
}

int main(int argc, char **argv) {
    alarm(100);
    begin(argc, argv);
    own_draws.seed(rank);
    for (unsigned **buffer : {&source, &sink}) CUDA(cudaMalloc(buffer, 4 * largest));
    // A kernel's first launch loads it, which would wait for one that is spinning.
    checked_all_reduce("the first call");
    pause_for<<<1, 1, 0, stream>>>(1);
    const std::map<std::string, void (*)()> modes = {
        {"mix", mix}, {"order", order}, {"uneven-groups", uneven_groups}, {"non-blocking", non_blocking},
        {"children", children}, {"max-ctas", max_ctas}, {"init-behind-a-kernel", init_behind_a_kernel}, {"death", death},
        {"shrink-with-abort", shrink_with_abort}, {"early-exit", early_exit}, {"bad-arguments", bad_arguments},
        {"locked-context", locked_context},
    };
    for (int mode = 5; mode < argc; mode++) {
        modes.at(argv[mode])();
        printf("passed %s\n", argv[mode]);
    }
    NCCL(ncclCommDestroy(comm));
    puts("every word was right");
}
