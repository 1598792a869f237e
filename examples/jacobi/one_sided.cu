// Halos that are put into an NCCL window: by calls on the host, or from inside a kernel. The device API needs the
// headers of the release that runs.
#include "nccl.cuh"

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 7)
#include <nccl_device.h>

namespace {

struct InNcclWindow : NcclExchange {
    ncclWindow_t window;

    explicit InNcclWindow(const share &ours) : NcclExchange(ours) {
        NCCL(ncclMemAlloc((void **)&memory, s.bytes));
        NCCL(ncclCommWindowRegister(comm, memory, s.bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
        if (!window) fail("this NCCL has no windows for these ranks; start the solver with `putlane run`");
    }

    ~InNcclWindow() override {
        NCCL(ncclCommWindowDeregister(comm, window));
        NCCL(ncclCommDestroy(comm));
        NCCL(ncclMemFree(memory));
    }
};

struct Halo {
    int peer;
    size_t from, to;
};

// Thread 0 sends upwards and thread 1 downwards, and each direction has a signal. No flush is needed: a row is
// overwritten only after the next exchange, which its receiver begins once it has the row.
__global__ void exchange_halos(ncclDevComm comm, ncclWindow_t window, Halo up, Halo down, size_t bytes, uint64_t count) {
    ncclGin gin(comm, 0);
    Halo halo = threadIdx.x == 0 ? up : down;
    gin.put(ncclTeamWorld(comm), halo.peer, window, halo.to, window, halo.from, bytes, ncclGin_SignalInc{threadIdx.x});
    gin.waitSignal(ncclCoopThread(), threadIdx.x, count);
}

struct ByGin : InNcclWindow {
    ncclDevComm on_device;
    uint64_t exchanges = 0;

    explicit ByGin(const share &ours) : InNcclWindow(ours) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 7)
        ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
        needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
#else
        ncclDevCommRequirements needs = {};
        needs.ginForceEnable = true;
#endif
        needs.ginContextCount = 1;
        needs.ginSignalCount = 2;
        NCCL(ncclDevCommCreate(comm, &needs, &on_device));
        name = "nccl-gin";
    }

    ~ByGin() override { NCCL(ncclDevCommDestroy(comm, &on_device)); }

    void queue(int grid, cudaStream_t stream) override {
        Halo up = {s.above, row_at(&s, grid, 1), row_at(&s, grid, s.rows_above + 1)};
        Halo down = {s.below, row_at(&s, grid, s.rows), row_at(&s, grid, 0)};
        exchange_halos<<<1, 2, 0, stream>>>(on_device, window, up, down, s.nx * sizeof(float), ++exchanges);
        CUDA(cudaGetLastError());
    }
};

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 0)
struct ByPutSignal : InNcclWindow {
    explicit ByPutSignal(const share &ours) : InNcclWindow(ours) { name = "nccl-put-signal"; }

    void queue(int grid, cudaStream_t stream) override {
        auto send = [&](int index, int peer, int halo) {
            NCCL(ncclPutSignal(row(grid, index), s.nx, ncclFloat, peer, window, row_at(&s, grid, halo), 0, 0, 0, comm,
                               stream));
        };
        NCCL(ncclGroupStart());
        send(1, s.above, s.rows_above + 1);
        send(s.rows, s.below, 0);
        NCCL(ncclGroupEnd());
        // NCCL counts signals by peer, and both neighbours may be one.
        bool is_one = s.above == s.below;
        ncclWaitSignalDesc_t signals[] = {{is_one ? 2 : 1, s.above, 0, 0}, {1, s.below, 0, 0}};
        NCCL(ncclWaitSignal(is_one ? 1 : 2, signals, comm, stream));
    }
};
#endif

}  // namespace
#endif

std::unique_ptr<Exchange> into_nccl_window(const options &o, [[maybe_unused]] const share &s) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 7)
    if (o.gin) return std::make_unique<ByGin>(s);
#endif
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 0)
    if (o.put_signal) return std::make_unique<ByPutSignal>(s);
#endif
    fail("%s needs a later NCCL than the solver was built with", o.gin ? "-gin" : "-put_signal");
}
