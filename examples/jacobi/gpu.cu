// Jacobi on the GPU. The host only queues work: no step waits for it.
#include <algorithm>
#include <cstdlib>

#include "exchange.cuh"

// Relaxes `count` rows, `stride` apart from `first` on, of a grid of `height` rows whose last lies above its first.
__global__ void relax(float *to, const float *from, size_t nx, int height, int first, int stride, int count) {
    size_t x = 1 + blockIdx.x * blockDim.x + threadIdx.x;
    for (int index = blockIdx.y; index < count && x < nx - 1; index += gridDim.y) {
        int y = first + index * stride, above = y ? y - 1 : height - 1, below = y + 1 < height ? y + 1 : 0;
        float beside = from[y * nx + x - 1] + from[y * nx + x + 1];
        to[y * nx + x] = 0.25f * (beside + (from[above * nx + x] + from[below * nx + x]));
    }
}

static void relax_rows(float *to, const float *from, int nx, int height, int first, int stride, int count,
                       cudaStream_t stream) {
    if (count < 1) return;
    dim3 blocks((nx + 255) / 256, std::min(count, 1024));
    relax<<<blocks, 256, 0, stream>>>(to, from, nx, height, first, stride, count);
    CUDA(cudaGetLastError());
}

static float *solve_alone(const options &o) {
    float *whole = allocate_rows(&o, o.ny), *grids[2];
    size_t bytes = (size_t)o.nx * o.ny * sizeof(float);
    fill_rows(&o, whole, 0, o.ny);
    for (float *&grid : grids) {
        CUDA(cudaMalloc(&grid, bytes));
        CUDA(cudaMemcpy(grid, whole, bytes, cudaMemcpyHostToDevice));
    }
    for (int done = 0; done < o.niter; done++)
        relax_rows(grids[!(done % 2)], grids[done % 2], o.nx, o.ny, 0, 1, o.ny, nullptr);
    CUDA(cudaMemcpy(whole, grids[o.niter % 2], bytes, cudaMemcpyDeviceToHost));
    for (float *grid : grids) CUDA(cudaFree(grid));
    return whole;
}

struct Solver {
    const options &o;
    share s;
    std::unique_ptr<Exchange> exchange;
    // The exchange and the rows that it sends go on `edges`. With overlap, the other rows go on `inside`.
    cudaStream_t edges, inside;
    cudaEvent_t edges_done, inside_done;
    float *on_host;

    Solver(const options &given, int device) : o(given), s(share_of(&o)), on_host(allocate_rows(&o, s.rows + 2)) {
        int least, greatest;
        if (o.put_signal || o.gin) exchange = into_nccl_window(o, s);
        else exchange = o.nccl ? through_nccl(o, s) : through_window(s, device);
        CUDA(cudaDeviceGetStreamPriorityRange(&least, &greatest));
        CUDA(cudaStreamCreateWithPriority(&edges, cudaStreamNonBlocking, greatest));
        CUDA(cudaStreamCreateWithPriority(&inside, cudaStreamNonBlocking, least));
        for (cudaEvent_t *event : {&edges_done, &inside_done})
            CUDA(cudaEventCreateWithFlags(event, cudaEventDisableTiming));
        fill_rows(&o, on_host, s.first_row - 1, s.rows + 2);
        for (int grid = 0; grid < 2; grid++)
            CUDA(cudaMemcpyAsync(row(grid, 0), on_host, bytes(s.rows + 2), cudaMemcpyHostToDevice, edges));
    }

    ~Solver() { free(on_host); }

    float *row(int grid, int index) { return (float *)(exchange->memory + row_at(&s, grid, index)); }
    size_t bytes(int rows) { return (size_t)rows * s.nx * sizeof(float); }

    void step(int to) {
        auto compute = [&](int first, int stride, int count, cudaStream_t stream) {
            relax_rows(row(to, 0), row(!to, 0), s.nx, s.rows + 2, first, stride, count, stream);
        };
        if (o.overlap) {
            // Each stream reads rows that the other wrote in the step before.
            CUDA(cudaStreamWaitEvent(edges, inside_done, 0));
            CUDA(cudaStreamWaitEvent(inside, edges_done, 0));
            compute(1, s.rows - 1, std::min(s.rows, 2), edges);
            CUDA(cudaEventRecord(edges_done, edges));
            compute(2, 1, s.rows - 2, inside);
            CUDA(cudaEventRecord(inside_done, inside));
        } else {
            compute(1, 1, s.rows, edges);
        }
        exchange->queue(to, edges);
    }

    // A failure of NCCL's leaves its kernels spinning, so it has to be asked for.
    void settle() {
        for (cudaStream_t stream : {edges, inside}) {
            while (cudaStreamQuery(stream) == cudaErrorNotReady) exchange->check();
            CUDA(cudaStreamSynchronize(stream));
        }
        exchange->check();
    }

    // The seconds that `count` calls of `work` take, on a GPU that was idle and with all ranks starting together.
    template <typename Work> double time(int count, Work work) {
        settle();
        largest(0);
        double began = seconds();
        for (int done = 0; done < count; done++) work(done);
        settle();
        return seconds() - began;
    }

    size_t compare(int grid, const float *whole) {
        CUDA(cudaMemcpy(on_host, row(grid, 0), bytes(s.rows + 2), cudaMemcpyDeviceToHost));
        return count_wrong(&o, &s, on_host, whole);
    }
};

int main(int argc, char **argv) {
    options o = start(argc, argv, 1);
    int gpus, last = o.niter % 2, status;
    CUDA(cudaGetDeviceCount(&gpus));
    CUDA(cudaSetDevice(rank % gpus));
    // NCCL refuses two ranks of one machine on one GPU.
    if (ranks > gpus) setenv("NCCL_HOSTID", ("jacobi-" + std::to_string(rank)).c_str(), 0);
    float *whole = solve_alone(o);
    {
        Solver solver(o, rank % gpus);
        // NCCL connects at its first exchange. This one changes nothing.
        solver.time(1, [&](int) { solver.exchange->queue(0, solver.edges); });
        double solving = solver.time(o.niter, [&](int done) { solver.step(!(done % 2)); });
        size_t wrong = solver.compare(last, whole);

        // The exchange alone, into halos that have been wiped.
        for (int halo : {0, solver.s.rows + 1})
            CUDA(cudaMemsetAsync(solver.row(last, halo), 0, solver.bytes(1), solver.edges));
        double exchanging = solver.time(o.niter, [&](int) { solver.exchange->queue(last, solver.edges); });
        wrong += solver.compare(last, whole);
        status = report(&o, solver.exchange->name.c_str(), solving, exchanging, wrong);
    }
    free(whole);
    finish(status);
}
