// The ways in which the GPU solver exchanges its halos.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <string>

#include "grid.h"

#define CUDA(call)                                                                  \
    do {                                                                            \
        cudaError_t error = (call);                                                 \
        if (error != cudaSuccess) fail("%s: %s", #call, cudaGetErrorString(error)); \
    } while (0)

struct Exchange {
    std::string name;
    // The share's bytes, on the GPU.
    char *memory = nullptr;

    virtual ~Exchange() = default;
    // Queues the sending of a grid's first and last rows, and the wait for its halos.
    virtual void queue(int grid, cudaStream_t stream) = 0;
    // Ends the job if a peer or the network has failed.
    virtual void check() = 0;
};

std::unique_ptr<Exchange> through_window(const share &s, int device);
std::unique_ptr<Exchange> through_nccl(const options &o, const share &s);
std::unique_ptr<Exchange> into_nccl_window(const options &o, const share &s);
