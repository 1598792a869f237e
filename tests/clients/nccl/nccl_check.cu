// One rank of a real NCCL job that checks every word it receives.
// Usage: nccl_check RANK RANKS FOLDER LARGEST_BYTES MODE...
// A mode of the form NAME=VALUE sets that variable, and goes on in a new communicator.
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <nccl.h>
#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <vector>

#define REQUIRE(condition)                                                       \
    do {                                                                         \
        if (!(condition)) {                                                      \
            printf("rank %d, line %d: %s failed\n", rank, __LINE__, #condition); \
            _exit(1);                                                            \
        }                                                                        \
    } while (0)
#define CUDA(call) REQUIRE((call) == cudaSuccess)
#define NCCL(call) REQUIRE((call) == ncclSuccess)

static int rank, ranks;
static std::string folder;
static size_t largest;  // in words
static ncclComm_t comm;
static std::vector<ncclComm_t> earlier_comms;
static cudaStream_t stream;
static unsigned *source, *sink, seed;
__device__ unsigned long long wrong_words;

__device__ unsigned word(unsigned seed, int rank, size_t index) {
    return ((unsigned)index + seed * 7919) * 0x9E3779B1 ^ (rank + 1) * 0x01000193;
}

#define EACH_INDEX(count) \
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)

__global__ void fill(unsigned *data, size_t count, unsigned seed, int rank) {
    EACH_INDEX(count) data[i] = word(seed, rank, i);
}

// Expects the sum, over the ranks from `first` to `last`, of their words from `offset` on.
__global__ void compare(const unsigned *data, size_t count, unsigned seed, int first, int last, size_t offset) {
    EACH_INDEX(count) {
        unsigned sum = 0;
        for (int rank = first; rank <= last; rank++) sum += word(seed, rank, offset + i);
        if (data[i] != sum) atomicAdd(&wrong_words, 1);
    }
}

// Each instance is loaded at its first launch.
template <int N> __global__ void idle() {}

static void prepare(size_t count) { fill<<<64, 512, 0, stream>>>(source, count, ++seed, rank); }

static void expect(const unsigned *data, size_t count, int first, int last, size_t offset = 0) {
    compare<<<64, 512, 0, stream>>>(data, count, seed, first, last, offset);
}

// A network error leaves the kernels spinning, so it has to be asked for.
static ncclResult_t finish() {
    ncclResult_t error = ncclSuccess;
    while (error == ncclSuccess && cudaStreamQuery(stream) == cudaErrorNotReady) {
        NCCL(ncclCommGetAsyncError(comm, &error));
        usleep(100);
    }
    return error;
}

static void verify(const char *what, size_t count) {
    unsigned long long wrong;
    NCCL(finish());
    CUDA(cudaMemcpyFromSymbol(&wrong, wrong_words, sizeof wrong));
    if (wrong) printf("%llu wrong words in %s of %zu words\n", wrong, what, count);
    REQUIRE(wrong == 0);
}

static void join(const char *network = nullptr) {
    static int generation;
    std::string path = folder + "/id-" + std::to_string(generation++), draft = path + ".draft";
    ncclUniqueId id;
    FILE *file;
    if (rank == 0) {
        NCCL(ncclGetUniqueId(&id));
        REQUIRE((file = fopen(draft.c_str(), "w")) && fwrite(&id, sizeof id, 1, file) && !fclose(file));
        REQUIRE(rename(draft.c_str(), path.c_str()) == 0);
    }
    while (!(file = fopen(path.c_str(), "r"))) usleep(1000);
    REQUIRE(fread(&id, sizeof id, 1, file) && !fclose(file));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.splitShare = 1;
    if (network) config.netName = network;
    NCCL(ncclCommInitRankConfig(&comm, ranks, id, rank, &config));
}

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
    int previous = (rank + ranks - 1) % ranks;
    NCCL(ncclGroupStart());
    NCCL(ncclSend(source, count, ncclUint32, (rank + 1) % ranks, comm, stream));
    NCCL(ncclRecv(sink, count, ncclUint32, previous, comm, stream));
    NCCL(ncclGroupEnd());
    expect(sink, count, previous, previous);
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
    cudaGraph_t captured;
    cudaGraphExec_t runnable;
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    start_all_reduce(largest);
    CUDA(cudaStreamEndCapture(stream, &captured));
    CUDA(cudaGraphInstantiateWithFlags(&runnable, captured, 0));
    for (int run = 0; run < 3; run++) {
        prepare(largest);
        CUDA(cudaGraphLaunch(runnable, stream));
        expect(sink, largest, 0, ranks - 1);
        verify("a graph's all-reduce", largest);
    }
    CUDA(cudaGraphExecDestroy(runnable));
    CUDA(cudaGraphDestroy(captured));
}

// Calls that wait for the collective's kernel while they hold their context's lock.
static void deadlocks() {
    void *device, *pinned;
    int launches = 0;
    void (*const unloaded[])() = {idle<0>, idle<1>, idle<2>, idle<3>};
    const std::pair<const char *, std::function<void()>> calls[] = {
        {"cudaFree", [&] { CUDA(cudaFree(device)); device = nullptr; }},
        {"cudaFreeHost", [&] { CUDA(cudaFreeHost(pinned)); pinned = nullptr; }},
        {"a blocking copy", [&] { CUDA(cudaMemcpy(pinned, device, 1 << 20, cudaMemcpyDeviceToHost)); }},
        {"a first launch", [&] { unloaded[launches++ % 4]<<<1, 1, 0, stream>>>(); }},
        {"5000 launches", [&] { for (int i = 0; i < 5000; i++) idle<0><<<1, 1, 0, stream>>>(); }},
    };
    // NCCL connects at first use, and that waits for every rank. A small collective takes another protocol.
    for (size_t count : {(size_t)2, largest}) all_reduce(count);
    for (auto &[name, call] : calls) {
        for (int early = 0; early < 2; early++) {
            CUDA(cudaMalloc(&device, 1 << 20));
            CUDA(cudaMallocHost(&pinned, 1 << 20));
            prepare(largest);
            // The early rank's kernel is sure to be spinning when it makes the call.
            if (rank != early) usleep(50000);
            for (size_t count : {(size_t)2, largest, largest}) start_all_reduce(count);
            if (rank == early) REQUIRE(cudaStreamQuery(stream) == cudaErrorNotReady);
            call();
            expect(sink, largest, 0, ranks - 1);
            verify(name, largest);
            CUDA(cudaFree(device));
            CUDA(cudaFreeHost(pinned));
        }
        printf("finished with %s\n", name);
    }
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

int main(int argc, char **argv) {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    REQUIRE(argc > 5);
    rank = atoi(argv[1]), ranks = atoi(argv[2]), folder = argv[3], largest = atol(argv[4]) / 4;
    const std::map<std::string, std::function<void()>> modes = {
        {"all-reduce", [] { all_reduce(2), all_reduce(largest); }},
        {"collectives", collectives},
        {"registered", registered},
        {"graph", graph},
        {"deadlocks", deadlocks},
        {"recovery", recovery},
        {"refused", refused},
        {"split", split},
        {"on-socket", [] { keep_communicator(), join("Socket"); }},
    };
    // A blocking stream, so that a copy on the default one waits for the collectives.
    CUDA(cudaStreamCreate(&stream));
    for (unsigned **buffer : {&source, &sink}) CUDA(cudaMalloc(buffer, largest * 4 + 256));
    Dl_info library;
    REQUIRE(dladdr(dlsym(RTLD_DEFAULT, "ncclGetVersion"), &library));
    printf("NCCL is %s\n", library.dli_fname);
    join();
    for (int index = 5; index < argc; index++) {
        if (strchr(argv[index], '=')) putenv(argv[index]), keep_communicator(), join();
        else modes.at(argv[index])();
    }
    NCCL(ncclCommDestroy(comm));
    for (; !earlier_comms.empty(); earlier_comms.pop_back()) NCCL(ncclCommDestroy(earlier_comms.back()));
    puts("every word was right");
}
