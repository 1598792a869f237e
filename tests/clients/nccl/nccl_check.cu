// One rank of a real NCCL job that checks every word it receives.
// Usage: nccl_check RANK RANKS FOLDER LARGEST_BYTES MODE...
// A mode of the form NAME=VALUE sets that variable, and goes on in a new communicator.
#include "job.cuh"

static std::vector<ncclComm_t> earlier_comms;

// The earlier communicator stays, so that the plugin is not started afresh.
static void keep_communicator() {
    earlier_comms.push_back(comm);
    puts("a new communicator");
}

// The child borrows its parent's connections and its context in the plugin.
static void split() {
    keep_communicator();
    NCCL(ncclCommSplit(earlier_comms.back(), 0, rank, &comm, nullptr));
}

static void start_all_reduce(size_t count) {
    NCCL(ncclAllReduce(source, sink, count, ncclUint32, ncclSum, comm, stream));
}

static void all_reduce(size_t count) {
    prepare(count);
    start_all_reduce(count);
    expect(sink, count, 0, ranks - 1);
    verify("all-reduce", count);
}

static void five_collectives(size_t count) {
    size_t share = (count + ranks - 1) / ranks;
    all_reduce(count);

    prepare(share);
    NCCL(ncclAllGather(source, sink, share, ncclUint32, comm, stream));
    for (int peer = 0; peer < ranks; peer++) expect(sink + peer * share, share, peer, peer);
    verify("all-gather", count);

    prepare(share * ranks);
    NCCL(ncclReduceScatter(source, sink, share, ncclUint32, ncclSum, comm, stream));
    expect(sink, share, 0, ranks - 1, rank * share);
    verify("reduce-scatter", count);

    prepare(count);
    int root = seed % ranks;
    NCCL(ncclBroadcast(source, sink, count, ncclUint32, root, comm, stream));
    expect(sink, count, root, root);
    verify("broadcast", count);

    prepare(count);
    NCCL(ncclGroupStart());
    NCCL(ncclSend(source, count, ncclUint32, next(), comm, stream));
    NCCL(ncclRecv(sink, count, ncclUint32, previous(), comm, stream));
    NCCL(ncclGroupEnd());
    expect(sink, count, previous(), previous());
    verify("send/recv", count);
}

static void collectives() {
    for (size_t count : {2, 255, 4096, 16384, 100003, 262144, 4194304}) {
        if (count < largest) five_collectives(count);
    }
    five_collectives(largest);
}

static void with_registration() {
    void *handles[2];
    NCCL(ncclCommRegister(comm, source, largest * 4 + 256, &handles[0]));
    NCCL(ncclCommRegister(comm, sink, largest * 4 + 256, &handles[1]));
    collectives();
    for (void *handle : handles) NCCL(ncclCommDeregister(comm, handle));
}

static void registered() {
    with_registration();
    unsigned *plain[] = {source, sink};
    for (unsigned **buffer : {&source, &sink}) NCCL(ncclMemAlloc((void **)buffer, largest * 4 + 256));
    with_registration();
    for (unsigned *buffer : {source, sink}) NCCL(ncclMemFree(buffer));
    source = plain[0], sink = plain[1];
}

// Capture makes NCCL connect and register buffers while CUDA forbids many calls.
static void graph() {
    cudaGraphExec_t runnable = capture([] { start_all_reduce(largest); });
    for (int run = 0; run < 3; run++) {
        prepare(largest);
        CUDA(cudaGraphLaunch(runnable, stream));
        expect(sink, largest, 0, ranks - 1);
        verify("a graph's all-reduce", largest);
    }
    CUDA(cudaGraphExecDestroy(runnable));
}

static void deadlocks() {
    // NCCL connects at first use, and that waits for every rank. A small collective takes another protocol.
    for (size_t count : {(size_t)2, largest}) all_reduce(count);
    auto start = [] {
        for (size_t count : {(size_t)2, largest, largest}) start_all_reduce(count);
    };
    call_behind(start, [] { expect(sink, largest, 0, ranks - 1); });
}

// The last rank dies. The others must hear of it, abort, and go on without it.
static void recovery() {
    all_reduce(largest);
    if (rank == ranks - 1) usleep(300000), raise(SIGKILL);
    auto began = std::chrono::steady_clock::now();
    start_all_reduce(largest);
    REQUIRE(finish() == ncclRemoteError);
    REQUIRE(std::chrono::steady_clock::now() - began < std::chrono::seconds(5));
    // An abort is a lost peer to the other survivors too; they must have heard of the real one first.
    usleep(500000);
    NCCL(ncclCommAbort(comm));
    ranks--;
    join();
    five_collectives(largest);
}

// The first collective must end in an error, of the call itself or a later one. A rank that waits for ever is ended.
static void refused() {
    alarm(12);
    ncclResult_t result = ncclAllReduce(source, sink, largest, ncclUint32, ncclSum, comm, stream);
    bool is_at_once = result != ncclSuccess;
    if (!is_at_once) result = finish();
    REQUIRE(result != ncclSuccess);
    printf("refused %s: %s\n", is_at_once ? "at once" : "later", ncclGetErrorString(result));
    // The other ranks should find the cause themselves, before they find us gone.
    usleep(500000);
    NCCL(ncclCommAbort(comm));
    exit(0);
}

// NCCL would unload the plugin with its last communicator.
static void afresh() {
    NCCL(ncclCommDestroy(comm));
    join();
}

// The last rank ends as soon as its own part of a collective is done, with no teardown.
static void exit_at_once() {
    all_reduce(2);
    if (rank == ranks - 1) _exit(0);
    puts("every word was right");
    _exit(0);
}

// Prints the memory that all ranks hold on the GPU, once this communicator has made all its connections.
static void memory() {
    size_t free, total;
    collectives();
    CUDA(cudaMemGetInfo(&free, &total));
    printf("GPU MiB %zu\n", (total - free) >> 20);
    all_reduce(2);
}

int main(int argc, char **argv) {
    const std::map<std::string, std::function<void()>> modes = {
        {"all-reduce", [] { all_reduce(2), all_reduce(largest); }},
        {"collectives", collectives},
        {"registered", registered},
        {"graph", graph},
        {"deadlocks", deadlocks},
        {"recovery", recovery},
        {"refused", refused},
        {"split", split},
        {"afresh", afresh},
        {"exit-at-once", exit_at_once},
        {"memory", memory},
        {"another", [] { keep_communicator(), join(); }},
        {"on-socket", [] { keep_communicator(), join("Socket"); }},
    };
    begin(argc, argv);
    for (unsigned **buffer : {&source, &sink}) CUDA(cudaMalloc(buffer, largest * 4 + 256));
    for (int index = 5; index < argc; index++) {
        if (strchr(argv[index], '=')) putenv(argv[index]), keep_communicator(), join();
        else modes.at(argv[index])();
    }
    NCCL(ncclCommDestroy(comm));
    for (; !earlier_comms.empty(); earlier_comms.pop_back()) NCCL(ncclCommDestroy(earlier_comms.back()));
    puts("every word was right");
}
