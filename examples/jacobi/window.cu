// Halos through a putlane window: two puts with signal and two waits, all in the stream's order.
#include "exchange.cuh"

namespace {

struct ThroughWindow : Exchange {
    share s;
    putlane_group_t *group;
    putlane_window_t *window;
    uint64_t exchanges = 0;

    ThroughWindow(const share &ours, int device) : s(ours) {
        const char *lane;
        must(putlane_alloc_gpu(device, s.bytes, (void **)&memory));
        must(putlane_group_create(rank, ranks, allgather, nullptr, TIMEOUT_MS, &group));
        must(putlane_window_register(group, memory, s.bytes, &window));
        must(putlane_window_lane(window, s.below, &lane));
        name = std::string("window-") + lane;
    }

    ~ThroughWindow() override {
        must(putlane_window_deregister(window, TIMEOUT_MS));
        must(putlane_group_destroy(group));
        must(putlane_free(memory));
    }

    void queue(int grid, cudaStream_t stream) override {
        auto send = [&](int row, int to, int halo, size_t signal) {
            must(putlane_put_signal_on_stream(window, to, row_at(&s, grid, halo), memory + row_at(&s, grid, row),
                                              s.nx * sizeof(float), signal, exchanges, stream));
        };
        exchanges++;
        send(1, s.above, s.rows_above + 1, FROM_BELOW);
        send(s.rows, s.below, 0, FROM_ABOVE);
        must(putlane_wait_signal_on_stream(window, FROM_BELOW, exchanges, stream));
        must(putlane_wait_signal_on_stream(window, FROM_ABOVE, exchanges, stream));
    }

    void check() override { must(putlane_group_status(group)); }
};

}  // namespace

std::unique_ptr<Exchange> through_window(const share &s, int device) {
    return std::make_unique<ThroughWindow>(s, device);
}
