// What the exchanges through NCCL share.
#pragma once

#include <nccl.h>

#include <vector>

#include "exchange.cuh"

#define NCCL(call)                                                                    \
    do {                                                                              \
        ncclResult_t result = (call);                                                 \
        if (result != ncclSuccess) fail("%s: %s", #call, ncclGetErrorString(result)); \
    } while (0)

// Whoever derives from it destroys the communicator.
struct NcclExchange : Exchange {
    share s;
    ncclComm_t comm;

    explicit NcclExchange(const share &ours) : s(ours) {
        ncclUniqueId id = {};
        std::vector<ncclUniqueId> ids(ranks);
        if (rank == 0) NCCL(ncclGetUniqueId(&id));
        if (allgather(&id, ids.data(), sizeof id, nullptr)) fail("the allgather failed");
        NCCL(ncclCommInitRank(&comm, ranks, ids[0], rank));
    }

    char *row(int grid, int index) { return memory + row_at(&s, grid, index); }

    void check() override {
        ncclResult_t late_error;
        NCCL(ncclCommGetAsyncError(comm, &late_error));
        NCCL(late_error);
    }
};
