// One rank of a real NCCL job on windows, which checks every word that it receives.
// Usage: windows_check RANK RANKS FOLDER LARGEST_BYTES MODE...
#include <atomic>
#include <thread>

#include "windows.cuh"

#if HAS_GIN
// Words for each peer, up to the most that fit.
static std::vector<size_t> shares() {
    size_t most = largest / ranks / BLOCKS;
    return {1, 2, 255, 4096, std::min<size_t>(100003, most), most};
}

// The words that block `blockIdx.x` has for or from a rank.
__device__ size_t part_of(int rank, size_t count) { return (rank * BLOCKS + blockIdx.x) * count; }

// Expects every rank's part for us. No end of a kernel comes between the signal and this look.
__device__ void check_parts(const unsigned *sink, size_t count, unsigned seed, int rank, int ranks) {
    for (int peer = 0; peer < ranks; peer++) {
        for (size_t i = threadIdx.x; i < count; i += blockDim.x) {
            unsigned expected = word(seed, peer, part_of(rank, count) + i);
            if (sink[part_of(peer, count) + i] != expected) atomicAdd(&wrong_words, 1);
        }
    }
}

enum Way { PUTS, VALUES, GETS };
// It changes both halves of a signal.
constexpr uint64_t WIDE_STEP = (1ull << 33) + 1;

// An all-to-all, to ourselves too. A part goes in two puts, and only the second has a signal.
template <Way way> __global__ void exchange(Windows w, const unsigned *sink, size_t count, unsigned seed) {
    ncclGin gin(w.comm, blockIdx.x % w.comm.ginContextCount);
    ncclTeam world = ncclTeamWorld(w.comm);
    const unsigned id = blockIdx.x;
    const int peer = threadIdx.x;
    const uint64_t signalled = gin.readSignal(id), counted = gin.readCounter(id);
    const size_t ours = part_of(world.rank, count) * 4, theirs = part_of(peer, count) * 4, half = count / 2 * 4;
    barrier(gin);
    if (peer < world.nRanks) {
        if constexpr (way == PUTS) {
            gin.put(world, peer, w.sink, ours, w.source, theirs, half, ncclGin_None{}, ncclGin_CounterInc{id});
            gin.put(world, peer, w.sink, ours + half, w.source, theirs + half, count * 4 - half, ncclGin_SignalInc{id});
        }
        if constexpr (way == VALUES) {
            for (size_t i = 0; i < count; i++) gin.putValue(world, peer, w.sink, ours + i * 4, word(seed, world.rank, theirs / 4 + i));
            gin.signal(world, peer, ncclGin_SignalAdd{id, WIDE_STEP});
        }
#if HAS_HOST_CALLS
        if constexpr (way == GETS) gin.get(world, peer, w.source, ours, w.sink, theirs, count * 4);
#endif
    }
    if constexpr (way == GETS) gin.flush(block);
    else gin.waitSignal(block, id, signalled + world.nRanks * (way == PUTS ? 1 : WIDE_STEP));
    check_parts(sink, count, seed, world.rank, world.nRanks);
    if constexpr (way == PUTS) gin.waitCounter(block, id, counted + world.nRanks);
    gin.flush(block);
    barrier(gin);
}

template <Way way> static void start_exchange(size_t count) {
    exchange<way><<<BLOCKS, 256, 0, stream>>>(windows, sink, count, seed);
}

template <Way way> static void exchanges(std::vector<size_t> counts) {
    NCCL(create_device_comm());
    for (size_t count : counts) {
        prepare(largest);
        start_exchange<way>(count);
        verify("an exchange by GIN", count);
    }
}

static void deadlocks() {
    exchanges<PUTS>({2});
    call_behind([] { start_exchange<PUTS>(shares().back()); }, [] {});
}

__global__ void put_once(Windows w, int peer) {
    ncclGin(w.comm, 0).put(ncclTeamWorld(w.comm), peer, w.sink, 0, w.source, 0, 8, ncclGin_SignalInc{0});
}

// The last rank dies. The others must hear of it, abort, and go on without it.
static void recovery() {
    exchanges<PUTS>({2});
    reduce_scatter(2, [](auto call) { call(); });
    if (rank == ranks - 1) usleep(300000), raise(SIGKILL);
#if HAS_HOST_CALLS
    // From this release NCCL asks the plugin for errors. An abort ends the waits of its own kernels, but not of ours.
    NCCL(ncclReduceScatter(source, sink, 2, ncclFloat, ncclSum, comm, stream));
    REQUIRE(finish() == ncclRemoteError);
#else
    // Before it, only a put can fail. These are too few to fill NCCL's queue.
    ncclResult_t error = ncclSuccess;
    for (int tries = 0; tries < 100 && error == ncclSuccess; tries++) {
        put_once<<<1, 1, 0, stream>>>(windows, ranks - 1);
        usleep(100000);
        NCCL(ncclCommGetAsyncError(comm, &error));
    }
    REQUIRE(error == ncclRemoteError);
#endif
    // The other survivors must have heard of the real loss first.
    usleep(500000);
    NCCL(ncclCommAbort(comm));
    CUDA(cudaStreamSynchronize(stream));
    ranks--, has_device_comm = false;
    join();
    register_windows();
    exchanges<PUTS>(shares());
}

// The first thread puts, and no block ends until the word is set or a minute has passed.
__global__ void fill_the_gpu(Windows w, volatile int *word) {
    if (threadIdx.x == 0) {
        // Our copy kernel has left by then, and the other blocks have taken its place.
        for (long long began = clock64(); clock64() - began < 10000000;) {}
        if (blockIdx.x == 0) ncclGin(w.comm, 0).put(ncclTeamWorld(w.comm), 1, w.sink, 0, w.source, 0, 1024);
        for (long long began = clock64(); !*word && clock64() - began < 100000000000;) __nanosleep(1000000);
    }
    __syncthreads();
}

// The put must fail, and must not land once there is room.
static void full_gpu() {
    int *word;
    exchanges<PUTS>({2});
    CUDA(cudaMallocHost(&word, sizeof *word));
    *word = 0;
    fill<<<64, 512, 0, stream>>>(sink, 256, ++seed, rank);
    meet();
    if (rank == 0) fill_the_gpu<<<4096, 512, 0, stream>>>(windows, word);
    ncclResult_t error = ncclSuccess;
    for (int tries = 0; tries < 400 && error == ncclSuccess; tries++) {
        usleep(100000);
        NCCL(ncclCommGetAsyncError(comm, &error));
    }
    *word = 1;
    REQUIRE(error != ncclSuccess);
    usleep(500000);
    expect(sink, 256, rank, rank);
    CUDA(cudaStreamSynchronize(stream));
    NCCL(ncclCommAbort(comm));
    has_device_comm = false;
    join();
    verify("memory that a failed put was for", 256);
    windows = {};
}

static void reduce_scatters() {
    for (size_t share : shares()) reduce_scatter(share * BLOCKS, [](auto call) { call(); });
}

static void all_to_alls() {
    for (size_t share : shares()) {
        prepare(share * ranks);
        NCCL(ncclAlltoAll(source, sink, share, ncclUint32, comm, stream));
        for (int peer = 0; peer < ranks; peer++) expect(sink + peer * share, share, peer, peer, rank * share);
        verify("all-to-all", share);
    }
}

// As in a job without putlane, the device API is refused, and collectives on the same buffers work.
static void refused() {
    REQUIRE(create_device_comm() != ncclSuccess);
    reduce_scatters();
}

// Rank 0 exits with everything open, which must not look like a loss to the others.
static void early_exit() {
    exchanges<PUTS>({2});
    if (rank != 0) usleep(2000000);
    ncclResult_t error;
    NCCL(ncclCommGetAsyncError(comm, &error));
    NCCL(error);
    puts("every word was right");
    exit(0);
}

#if HAS_HOST_CALLS
// The first signal tells the sender that we have read its last words.
static void start_ring(size_t count) {
    NCCL(ncclSignal(previous(), 0, 0, 0, comm, stream));
    wait_for(next(), 1);
    NCCL(ncclPutSignal(source, count, ncclUint32, next(), windows.sink, 0, 0, 0, 0, comm, stream));
    wait_for(previous(), 1);
}

static void ring(size_t count, std::function<void()> start) {
    prepare(count);
    start();
    expect(sink, count, previous(), previous());
    verify("a ring of ncclPutSignal", count);
}

static void host_calls() {
    for (size_t share : shares()) ring(share * ranks, [=] { start_ring(share * ranks); });
}

static void host_calls_in_a_graph() {
    cudaGraphExec_t runnable = capture([] { start_ring(largest); });
    for (int run = 0; run < 3; run++) ring(largest, [=] { CUDA(cudaGraphLaunch(runnable, stream)); });
    CUDA(cudaGraphExecDestroy(runnable));
}

static void host_deadlocks() {
    ring(2, [] { start_ring(2); });
    call_behind([] { start_ring(largest); }, [] { expect(sink, largest, previous(), previous()); });
}

__global__ void add_in_window(Windows w, uint64_t *word) {
    ncclGin gin(w.comm, 0);
    ncclTeam world = ncclTeamWorld(w.comm);
    barrier(gin);
    if (threadIdx.x < world.nRanks) gin.signal(world, threadIdx.x, ncclGin_VASignalAdd{w.sink, 8, 1ull << world.rank});
    gin.waitSignal(block, w.sink, 8, (1ull << world.nRanks) - 1);
    barrier(gin);
    if (*(volatile uint64_t *)word != (1ull << world.nRanks) - 1) atomicAdd(&wrong_words, 1);
}

static void signals_in_a_window() {
    NCCL(create_device_comm());
    CUDA(cudaMemsetAsync(sink, 0, 16, stream));
    add_in_window<<<1, 32, 0, stream>>>(windows, (uint64_t *)sink + 1);
    verify("a signal in a window", 2);
}
#endif

#if HAS_HOST_CALLS
static void prepare_one_put() {}

static void start_one_put() {
    if (rank == 1) return wait_for(0, 1);
    NCCL(ncclPutSignal(source, largest, ncclUint32, 1, windows.sink, 0, 0, 0, 0, comm, stream));
}
#else
__global__ void put_or_wait(Windows w, size_t bytes) {
    ncclGin gin(w.comm, 0);
    if (bytes && w.comm.rank == 0) gin.put(ncclTeamWorld(w.comm), 1, w.sink, 0, w.source, 0, bytes, ncclGin_SignalInc{0});
    if (bytes && w.comm.rank == 1) gin.waitSignal(ncclCoopThread(), 0, 1);
    if (bytes) gin.flush(ncclCoopThread());
}

// A kernel's first launch would wait for the stream.
static void prepare_one_put() {
    NCCL(create_device_comm());
    put_or_wait<<<1, 1, 0, stream>>>(windows, 0);
}

static void start_one_put() { put_or_wait<<<1, 1, 0, stream>>>(windows, largest * 4); }
#endif

// The communicator's first operation reaches the plugin while its origin and its target are both inside `call`. The
// plugin may make its context only then.
static void first_put_behind(std::function<void()> call) {
    prepare_one_put();
    prepare(largest);
    meet();
    if (rank == 0) CUDA(cudaLaunchHostFunc(stream, [](void *) { usleep(500000); }, nullptr));
    start_one_put();
    REQUIRE(cudaStreamQuery(stream) == cudaErrorNotReady);
    call();
    if (rank == 1) expect(sink, largest, 0, 0);
    verify("the first put", largest);
}

static void first_put_behind_a_free() {
    void *device;
    CUDA(cudaMalloc(&device, 1 << 20));
    first_put_behind([=] { CUDA(cudaFree(device)); });
}

static void first_put_behind_a_launch() {
    first_put_behind([] { idle<5><<<1, 1, 0, stream>>>(); });
}

static void report_memory() { printf("MiB %s windows: %zu\n", windows.sink ? "with" : "without", gpu_mib()); }

// Another thread asks for errors during `call`, as PyTorch's watchdog does.
static void watched(std::function<void()> call) {
    std::atomic<bool> is_made = false;
    std::thread watchdog([&] {
        for (ncclResult_t error; !is_made; usleep(100)) NCCL(ncclCommGetAsyncError(comm, &error));
    });
    call();
    is_made = true;
    watchdog.join();
}

int main(int argc, char **argv) {
    const std::map<std::string, std::function<void()>> modes = {
        {"puts", [] { exchanges<PUTS>(shares()); }},
        {"values", [] { exchanges<VALUES>({1, 300}); }},
        {"deadlocks", deadlocks},
        {"recovery", recovery},
        {"full-gpu", full_gpu},
        {"reduce-scatter", reduce_scatters},
        {"all-to-all", all_to_alls},
        {"refused", refused},
        {"watched", [] { watched([] { NCCL(create_device_comm()); }); }},
        {"first-put-behind-a-free", first_put_behind_a_free},
        {"first-put-behind-a-launch", first_put_behind_a_launch},
        {"memory", report_memory},
        {"early-exit", early_exit},
#if HAS_HOST_CALLS
        {"gets", [] { exchanges<GETS>(shares()); }},
        {"window-signals", signals_in_a_window},
        {"host-calls", host_calls},
        {"graph", host_calls_in_a_graph},
        {"host-deadlocks", host_deadlocks},
#endif
    };
    alarm(60);
    begin(argc, argv);
    allocate_buffers();
    // Up to NCCL 2.29.3, GIN already connects here.
    if (argv[5] == std::string("watched")) watched(register_windows);
    else register_windows();
    for (int index = 5; index < argc; index++) modes.at(argv[index])();
    end();
}
#else
int main() { REQUIRE(!"an NCCL with GIN"); }
#endif
