// One rank of a benchmark of NCCL's windows. Rank 0 prints a line for each mode and size: the median time in µs.
// Usage: windows_bench RANK RANKS FOLDER LARGEST_BYTES MODE:BYTES...
#define BLOCKS 16
#include "windows.cuh"

#if HAS_HOST_CALLS
#include "many_puts.cuh"

constexpr int BATCHES = 5;

// The median time of one of the operations that `run` queues. A batch lasts about 20 ms on rank 0.
static double median_time(std::function<void(int)> run) {
    auto time = [&](int count) {
        meet();
        auto began = std::chrono::steady_clock::now();
        run(count);
        CUDA(cudaStreamSynchronize(stream));
        return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - began).count() / count;
    };
    static int *count;
    if (!count) CUDA(cudaMallocHost(&count, sizeof *count));
    time(2);
    *count = std::clamp<int>(20000 / time(2), 1, 1000);
    NCCL(ncclBroadcast(count, count, 1, ncclInt, 0, comm, stream));
    NCCL(finish());
    std::vector<double> times;
    for (int batch = 0; batch < BATCHES; batch++) times.push_back(time(*count));
    std::sort(times.begin(), times.end());
    return times[BATCHES / 2];
}

// A message goes round the ring, and each rank sends its own words. The time is that of one hop.
static double ring(size_t words, std::function<void(int)> run) {
    prepare(words);
    double time = median_time(run) / ranks;
    expect(sink, words, previous(), previous());
    verify("a ring", words);
    return time;
}

static double ring_of_calls(size_t words, std::function<void()> send, std::function<void()> receive) {
    return ring(words, [&](int laps) {
        while (laps--) rank == 0 ? (send(), receive()) : (receive(), send());
    });
}

static double by_send(size_t words) {
    return ring_of_calls(
        words, [=] { NCCL(ncclSend(source, words, ncclUint32, next(), comm, stream)); },
        [=] { NCCL(ncclRecv(sink, words, ncclUint32, previous(), comm, stream)); });
}

static double by_put_signal(size_t words) {
    return ring_of_calls(
        words, [=] { NCCL(ncclPutSignal(source, words, ncclUint32, next(), windows.sink, 0, 0, 0, 0, comm, stream)); },
        [] { wait_for(previous(), 1); });
}

__global__ void laps_by_gin(Windows w, size_t bytes, uint64_t done, int laps) {
    ncclGin gin(w.comm, 0);
    ncclTeam world = ncclTeamWorld(w.comm);
    for (uint64_t lap = done + 1; lap <= done + laps; lap++) {
        if (world.rank != 0) gin.waitSignal(ncclCoopThread(), 0, lap);
        gin.put(world, (world.rank + 1) % world.nRanks, w.sink, 0, w.source, 0, bytes, ncclGin_SignalInc{0});
        if (world.rank == 0) gin.waitSignal(ncclCoopThread(), 0, lap);
    }
    gin.flush(ncclCoopThread());
}

static double by_gin(size_t words) {
    static uint64_t done;
    NCCL(create_device_comm());
    return ring(words, [=](int laps) {
        laps_by_gin<<<1, 1, 0, stream>>>(windows, words * 4, done, laps);
        done += laps;
    });
}

static double median_time_of(std::function<void()> once) {
    return median_time([&](int count) {
        while (count--) once();
    });
}

static double all_to_all(size_t words, bool is_by_gin) {
    size_t share = std::max<size_t>(words / ranks, 1);
    if (is_by_gin) NCCL(create_device_comm());
    prepare(share * ranks);
    double time = median_time_of([=] {
        if (is_by_gin) all_to_all_by_gin<<<BLOCKS, THREADS, 0, stream>>>(windows, share * 4);
        else all_to_all_by_send(share);
    });
    for (int peer = 0; peer < ranks; peer++) expect(sink + peer * share, share, peer, peer, rank * share);
    verify("an all-to-all", words);
    return time;
}

// The size is that of a token.
static double experts(size_t words, bool is_by_gin) {
    static uint64_t round;
    REQUIRE(words % 4 == 0 && std::max(ranks * COPIES, PACKED + COPIES) * words <= largest);
    if (is_by_gin) NCCL(create_device_comm());
    draw_routes();
    prepare(TOKENS * words);
    double time = median_time_of([=] {
        if (!is_by_gin) return experts_by_send(words);
        round++;
        for (bool is_back : {false, true}) experts_by_gin<<<BLOCKS, THREADS, 0, stream>>>(windows, source, sink, words, is_back, round);
    });
    compare_copies<<<64, THREADS, 0, stream>>>(source, sink, words, seed, rank, ranks);
    verify("experts", words);
    return time;
}

static double by_reduce_scatter(size_t words) {
    double time;
    reduce_scatter(std::max<size_t>(words / ranks, 1), [&](auto call) { time = median_time_of(call); });
    return time;
}

static void report_costs() {
    int threads = 0;
    char line[256];
    size_t mib = gpu_mib();
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "Threads: %d", &threads);
    fclose(status);
    if (rank == 0) printf("result threads 0 %d\nresult gpu-MiB 0 %zu\n", threads, mib);
}

int main(int argc, char **argv) {
    const std::map<std::string, std::function<double(size_t)>> modes = {
        {"send", by_send}, {"put-signal", by_put_signal}, {"gin", by_gin}, {"reduce-scatter", by_reduce_scatter},
        {"all-to-all", [](size_t words) { return all_to_all(words, false); }},
        {"gin-all-to-all", [](size_t words) { return all_to_all(words, true); }},
        {"experts", [](size_t words) { return experts(words, false); }},
        {"gin-experts", [](size_t words) { return experts(words, true); }}};
    begin(argc, argv);
    allocate_buffers();
    register_windows();
    report_costs();
    for (int index = 5; index < argc; index++) {
        std::string mode = strtok(argv[index], ":");
        size_t bytes = atol(strtok(nullptr, ""));
        double time = modes.at(mode)(bytes / 4);
        if (rank == 0) printf("result %s %zu %.1f\n", mode.c_str(), bytes, time);
    }
    end();
}
#else
int main() { REQUIRE(!"NCCL 2.30.7 or later"); }
#endif
