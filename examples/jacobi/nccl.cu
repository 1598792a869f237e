// Halos by NCCL's send and receive, on plain, registered or window memory.
#include <dlfcn.h>

#include <cstdio>

#include "nccl.cuh"

#ifndef NCCL_WIN_COLL_SYMMETRIC
#define NCCL_WIN_COLL_SYMMETRIC 1
#endif

namespace {

// Older releases lack some calls, and the library at run time need not be the one that we were built with.
template <typename... Arguments> auto optional(const char *name) {
    return (ncclResult_t(*)(Arguments...))dlsym(RTLD_DEFAULT, name);
}

void warn(const char *what, const char *instead) {
    if (rank == 0) fprintf(stderr, "warning: this NCCL %s; using %s\n", what, instead);
}

struct ThroughNccl : NcclExchange {
    bool is_from_nccl = false;
    void *window = nullptr, *registration = nullptr;

    ThroughNccl(const options &o, const share &ours) : NcclExchange(ours) {
        if (o.user_buffer_reg || o.symmetric_memory_reg) allocate_registered(o);
        if (!memory) CUDA(cudaMalloc(&memory, s.bytes));
        name = window ? "nccl-symmetric" : registration ? "nccl-registered" : "nccl";
        if (is_from_nccl && !o.csv) fprintf(stderr, "rank %d has its grids at %p\n", rank, (void *)memory);
    }

    void allocate_registered(const options &o) {
        auto allocate = optional<void **, size_t>("ncclMemAlloc");
        auto as_buffer = optional<ncclComm_t, void *, size_t, void **>("ncclCommRegister");
        auto as_window = optional<ncclComm_t, void *, size_t, void **, int>("ncclCommWindowRegister");
        if (!allocate || !as_buffer) return warn("lacks ncclMemAlloc or ncclCommRegister", "plain buffers");
        NCCL(allocate((void **)&memory, s.bytes));
        is_from_nccl = true;
        if (o.symmetric_memory_reg) {
            if (as_window) NCCL(as_window(comm, memory, s.bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
            if (window) return;
            warn(as_window ? "has no windows for these ranks" : "lacks ncclCommWindowRegister", "ncclCommRegister");
        }
        NCCL(as_buffer(comm, memory, s.bytes, &registration));
        if (!registration) warn("did not register the grids", "them unregistered");
    }

    ~ThroughNccl() override {
        if (window) NCCL((optional<ncclComm_t, void *>("ncclCommWindowDeregister")(comm, window)));
        if (registration) NCCL((optional<ncclComm_t, void *>("ncclCommDeregister")(comm, registration)));
        NCCL(ncclCommDestroy(comm));
        if (is_from_nccl) NCCL(optional<void *>("ncclMemFree")(memory));
        else CUDA(cudaFree(memory));
    }

    void queue(int grid, cudaStream_t stream) override {
        NCCL(ncclGroupStart());
        NCCL(ncclSend(row(grid, 1), s.nx, ncclFloat, s.above, comm, stream));
        NCCL(ncclRecv(row(grid, s.rows + 1), s.nx, ncclFloat, s.below, comm, stream));
        NCCL(ncclSend(row(grid, s.rows), s.nx, ncclFloat, s.below, comm, stream));
        NCCL(ncclRecv(row(grid, 0), s.nx, ncclFloat, s.above, comm, stream));
        NCCL(ncclGroupEnd());
    }
};

}  // namespace

std::unique_ptr<Exchange> through_nccl(const options &o, const share &s) {
    return std::make_unique<ThroughNccl>(o, s);
}
