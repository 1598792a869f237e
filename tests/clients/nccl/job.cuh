// What the ranks of a real NCCL job share: their meeting, and the words that they send and check.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <nccl.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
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

inline int rank, ranks;
inline std::string folder;
inline size_t largest;  // in words
inline ncclComm_t comm;
inline cudaStream_t stream;
inline unsigned *source, *sink, seed;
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

inline int next() { return (rank + 1) % ranks; }
inline int previous() { return (rank + ranks - 1) % ranks; }

inline void prepare(size_t count) { fill<<<64, 512, 0, stream>>>(source, count, ++seed, rank); }

inline void expect(const unsigned *data, size_t count, int first, int last, size_t offset = 0) {
    compare<<<64, 512, 0, stream>>>(data, count, seed, first, last, offset);
}

// A network error leaves the kernels spinning, so it has to be asked for.
inline ncclResult_t finish() {
    ncclResult_t error = ncclSuccess;
    while (error == ncclSuccess && cudaStreamQuery(stream) == cudaErrorNotReady) {
        NCCL(ncclCommGetAsyncError(comm, &error));
        usleep(100);
    }
    return error;
}

inline void verify(const char *what, size_t count) {
    unsigned long long wrong;
    NCCL(finish());
    CUDA(cudaMemcpyFromSymbol(&wrong, wrong_words, sizeof wrong));
    if (wrong) printf("%llu wrong words in %s of %zu words\n", wrong, what, count);
    REQUIRE(wrong == 0);
}

// Rank 0 makes it, and the others wait for that.
inline ncclUniqueId next_id() {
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
    return id;
}

inline void join(const char *network = nullptr) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.splitShare = 1;
    if (network) config.netName = network;
    NCCL(ncclCommInitRankConfig(&comm, ranks, next_id(), rank, &config));
}

inline cudaGraphExec_t capture(std::function<void()> work) {
    cudaGraph_t captured;
    cudaGraphExec_t runnable;
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    CUDA(cudaStreamEndCapture(stream, &captured));
    CUDA(cudaGraphInstantiateWithFlags(&runnable, captured, 0));
    CUDA(cudaGraphDestroy(captured));
    return runnable;
}

// Makes calls that wait for the work that `start` has queued, while they hold their context's lock.
inline void call_behind(std::function<void()> start, std::function<void()> check) {
    void *device, *pinned;
    static int launches;
    void (*const unloaded[])() = {idle<0>, idle<1>, idle<2>, idle<3>, idle<4>};
    const std::pair<const char *, std::function<void()>> calls[] = {
        {"cudaFree", [&] { CUDA(cudaFree(device)); device = nullptr; }},
        {"cudaFreeHost", [&] { CUDA(cudaFreeHost(pinned)); pinned = nullptr; }},
        {"a blocking copy", [&] { CUDA(cudaMemcpy(pinned, device, 1 << 20, cudaMemcpyDeviceToHost)); }},
        {"a first launch", [&] { unloaded[++launches % 5]<<<1, 1, 0, stream>>>(); }},
        {"5000 launches", [&] { for (int i = 0; i < 5000; i++) idle<0><<<1, 1, 0, stream>>>(); }},
    };
    for (auto &[name, call] : calls) {
        for (int early = 0; early < 2; early++) {
            CUDA(cudaMalloc(&device, 1 << 20));
            CUDA(cudaMallocHost(&pinned, 1 << 20));
            prepare(largest);
            // The early rank's kernel is sure to be spinning when it makes the call.
            if (rank != early) usleep(50000);
            start();
            if (rank == early) REQUIRE(cudaStreamQuery(stream) == cudaErrorNotReady);
            call();
            check();
            verify(name, largest);
            CUDA(cudaFree(device));
            CUDA(cudaFreeHost(pinned));
        }
        printf("finished with %s\n", name);
    }
}

// Takes RANK RANKS FOLDER LARGEST_BYTES, which at least one mode must follow, and joins the others.
inline void begin(int argc, char **argv) {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    REQUIRE(argc > 5);
    rank = atoi(argv[1]), ranks = atoi(argv[2]), folder = argv[3], largest = atol(argv[4]) / 4;
    // A blocking stream, so that a copy on the default one waits for the collectives.
    CUDA(cudaStreamCreate(&stream));
    Dl_info library;
    REQUIRE(dladdr(dlsym(RTLD_DEFAULT, "ncclGetVersion"), &library));
    printf("NCCL is %s\n", library.dli_fname);
    join();
}
