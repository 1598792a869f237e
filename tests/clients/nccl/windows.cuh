// The job's buffers as NCCL windows, and its communicator for kernels. Build it with the headers of the NCCL that runs.
#pragma once

#include "job.cuh"

#define HAS_GIN (NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 7))
#define HAS_HOST_CALLS (NCCL_VERSION_CODE >= NCCL_VERSION(2, 30, 7))

#if HAS_GIN
#include <nccl_device.h>

// Each block has a barrier, a signal and a counter of its own.
#ifndef BLOCKS
#define BLOCKS 4
#endif
constexpr int CONTEXTS = 4;
constexpr ncclCoopCta block;

struct Windows {
    ncclDevComm comm;
    ncclWindow_t source, sink;
};

inline Windows windows;
inline bool has_device_comm;

inline void allocate_buffers() {
    for (unsigned **buffer : {&source, &sink}) NCCL(ncclMemAlloc((void **)buffer, largest * 4));
}

// Where NCCL has no GIN device, the windows are NULL.
inline void register_windows() {
    NCCL(ncclCommWindowRegister(comm, source, largest * 4, &windows.source, NCCL_WIN_COLL_SYMMETRIC));
    NCCL(ncclCommWindowRegister(comm, sink, largest * 4, &windows.sink, NCCL_WIN_COLL_SYMMETRIC));
}

inline ncclResult_t create_device_comm() {
    if (has_device_comm) return ncclSuccess;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 7)
    ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
#else
    ncclDevCommRequirements needs = {};
#endif
    needs.ginContextCount = CONTEXTS;
    needs.railGinBarrierCount = needs.ginSignalCount = needs.ginCounterCount = BLOCKS;
    ncclResult_t result = ncclDevCommCreate(comm, &needs, &windows.comm);
    has_device_comm = result == ncclSuccess;
    return result;
}

// Each rank is a node, so its rail has all ranks.
__device__ inline void barrier(ncclGin gin) {
    ncclGinBarrierSession<ncclCoopCta> session(block, gin, ncclTeamTagRail(), blockIdx.x);
    session.sync(block, cuda::memory_order_acq_rel, ncclGinFenceLevel::Relaxed);
}

// Returns once all ranks' streams have come as far.
inline void meet() {
    static unsigned *token;
    if (!token) CUDA(cudaMalloc(&token, sizeof *token));
    NCCL(ncclAllReduce(token, token, 1, ncclUint32, ncclSum, comm, stream));
    NCCL(finish());
}

// Each rank's share of the memory in use on the GPU, which they have to themselves.
inline size_t gpu_mib() {
    size_t free, total;
    meet();
    CUDA(cudaMemGetInfo(&free, &total));
    meet();
    return ((total - free) >> 20) / ranks;
}

inline void end() {
    if (has_device_comm) NCCL(ncclDevCommDestroy(comm, &windows.comm));
    for (ncclWindow_t window : {windows.source, windows.sink}) {
        if (window) NCCL(ncclCommWindowDeregister(comm, window));
    }
    NCCL(ncclCommDestroy(comm));
    puts("every word was right");
}

// Small whole numbers, whose sums are exact. NCCL's kernels for windows reduce no integers.
__global__ void fill_floats(float *data, size_t count, unsigned seed, int rank) {
    EACH_INDEX(count) data[i] = word(seed, rank, i) >> 20;
}

__global__ void compare_sums(const float *data, size_t count, unsigned seed, int ranks, size_t offset) {
    EACH_INDEX(count) {
        float sum = 0;
        for (int rank = 0; rank < ranks; rank++) sum += word(seed, rank, offset + i) >> 20;
        if (data[i] != sum) atomicAdd(&wrong_words, 1);
    }
}

// `work` is given the call to make, as often as it likes.
inline void reduce_scatter(size_t share, std::function<void(std::function<void()>)> work) {
    fill_floats<<<64, 512, 0, stream>>>((float *)source, share * ranks, ++seed, rank);
    work([=] { NCCL(ncclReduceScatter(source, sink, share, ncclFloat, ncclSum, comm, stream)); });
    compare_sums<<<64, 512, 0, stream>>>((float *)sink, share, seed, ranks, rank * share);
    verify("reduce-scatter", share);
}
#endif

#if HAS_HOST_CALLS
inline void wait_for(int peer, int signals) {
    ncclWaitSignalDesc_t wanted = {signals, peer, 0, 0};
    NCCL(ncclWaitSignal(1, &wanted, comm, stream));
}
#endif
