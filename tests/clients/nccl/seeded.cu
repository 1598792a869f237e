// One rank of a seeded scenario that prints a digest of its whole receive buffer after each operation, so that two
// networks can be compared line by line. It covers each operation, eagerly and in a graph, on each kind of memory.
// Usage: seeded RANK RANKS FOLDER LARGEST_BYTES SEED
#include <cuda.h>

#include <cmath>
#include <random>

#include "job.cuh"

#define DRIVER(call) REQUIRE((call) == CUDA_SUCCESS)

// PyTorch's expandable segments map allocations of this size side by side.
constexpr size_t SEGMENT = 20 << 20, BYTES = 2 * SEGMENT, WORDS = BYTES / 4;

static std::mt19937_64 draws;
__device__ unsigned long long digest;

__global__ void add_to_digest(const unsigned *data, size_t count) {
    unsigned long long sum = 0;
    EACH_INDEX(count) sum += data[i] * (2 * i * 0x9E3779B97F4A7C15 + 1);
    atomicAdd(&digest, sum);
}

static unsigned *expandable() {
    CUdeviceptr base;
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED, properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties.allocFlags.gpuDirectRDMACapable = 1;
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    DRIVER(cuMemAddressReserve(&base, BYTES, 0, 0, 0));
    for (size_t at = 0; at < BYTES; at += SEGMENT) {
        CUmemGenericAllocationHandle segment;
        DRIVER(cuMemCreate(&segment, SEGMENT, &properties, 0));
        DRIVER(cuMemMap(base + at, SEGMENT, 0, segment, 0));
    }
    DRIVER(cuMemSetAccess(base, BYTES, &access, 1));
    return (unsigned *)base;
}

static unsigned *allocate(const std::string &kind) {
    void *buffer = nullptr;
    if (kind == "plain") CUDA(cudaMalloc(&buffer, BYTES));
    if (kind == "vmm") NCCL(ncclMemAlloc(&buffer, BYTES));
    if (kind == "managed") CUDA(cudaMallocManaged(&buffer, BYTES));
    return buffer ? (unsigned *)buffer : expandable();
}

// Both buffers hold `count` words, of which each rank has an equal share.
static void start(const std::string &name, const unsigned *from, unsigned *to, size_t count, int root) {
    size_t share = count / ranks;
    if (name == "all-reduce") NCCL(ncclAllReduce(from, to, count, ncclUint32, ncclSum, comm, stream));
    if (name == "all-gather") NCCL(ncclAllGather(from, to, share, ncclUint32, comm, stream));
    if (name == "reduce-scatter") NCCL(ncclReduceScatter(from, to, share, ncclUint32, ncclSum, comm, stream));
    if (name == "broadcast") NCCL(ncclBroadcast(from, to, count, ncclUint32, root, comm, stream));
    if (name == "reduce") NCCL(ncclReduce(from, to, count, ncclUint32, ncclSum, root, comm, stream));
    if (name == "all-to-all") NCCL(ncclAlltoAll(from, to, share, ncclUint32, comm, stream));
    if (name == "gather") NCCL(ncclGather(from, to, share, ncclUint32, root, comm, stream));
    if (name == "scatter") NCCL(ncclScatter(from, to, share, ncclUint32, root, comm, stream));
    if (name == "send/recv") {
        NCCL(ncclGroupStart());
        NCCL(ncclSend(from, count, ncclUint32, next(), comm, stream));
        NCCL(ncclRecv(to, count, ncclUint32, previous(), comm, stream));
        NCCL(ncclGroupEnd());
    }
}

// All ranks make the same draws. One rank's buffers cross from the first segment into the second, and the others' do not.
static void step(const std::string &kind, const std::string &name, bool in_graph, size_t least, size_t most) {
    size_t count = least * std::pow((double)most / least, draws() % 1001 / 1000.0);
    count = std::max<size_t>(count / ranks, 1) * ranks;
    int root = draws() % ranks, crosser = draws() % ranks, registrar = draws() % (ranks + 2);
    size_t inside = draws() % (WORDS / 2 - count), across = WORDS / 2 - 1 - draws() % (count - 1);
    size_t offset = rank == crosser ? across : inside;
    // Either one rank registers its buffers, or all do, or none.
    void *handles[2] = {};
    if (registrar == rank || registrar == ranks) {
        for (int index : {0, 1}) {
            ncclResult_t result = ncclCommRegister(comm, (index ? sink : source) + offset, count * 4, &handles[index]);
            // NCCL 2.32 refuses managed memory itself.
            REQUIRE(result == ncclSuccess || kind == "managed");
            if (result != ncclSuccess) handles[index] = nullptr;
        }
    }
    auto operate = [&] { start(name, source + offset, sink + offset, count, root); };
    cudaGraphExec_t runnable = in_graph ? capture(operate) : nullptr;
    for (int run = 0; run <= in_graph; run++) {
        prepare(WORDS);
        fill<<<64, 512, 0, stream>>>(sink, WORDS, ++seed, rank);
        if (in_graph) CUDA(cudaGraphLaunch(runnable, stream));
        else operate();
        add_to_digest<<<64, 512, 0, stream>>>(sink, WORDS);
        NCCL(finish());
    }
    unsigned long long sum, zero = 0;
    CUDA(cudaMemcpyFromSymbol(&sum, digest, sizeof sum));
    CUDA(cudaMemcpyToSymbol(digest, &zero, sizeof zero));
    printf("step %s %s, %s, %zu words, crosser %d, registrar %d: %016llx\n", in_graph ? "captured" : "eager",
           name.c_str(), kind.c_str(), count, crosser, registrar, sum);
    if (in_graph) CUDA(cudaGraphExecDestroy(runnable));
    for (void *handle : handles)
        if (handle) NCCL(ncclCommDeregister(comm, handle));
}

int main(int argc, char **argv) {
    alarm(90);
    begin(argc, argv);
    REQUIRE(ranks > 1 && largest < WORDS / 2);
    draws.seed(atol(argv[5]));
    for (const char *kind : {"plain", "vmm", "expandable", "managed"}) {
        source = allocate(kind), sink = allocate(kind);
        for (const char *name : {"all-reduce", "all-gather", "reduce-scatter", "broadcast", "reduce", "all-to-all",
                                 "gather", "scatter", "send/recv"}) {
            for (bool in_graph : {false, true}) {
                // A short message, one of about a chunk, and one far above the largest chunk.
                step(kind, name, in_graph, 2, 16384);
                step(kind, name, in_graph, 16384, largest / 4);
                step(kind, name, in_graph, largest / 4, largest);
            }
        }
    }
    NCCL(ncclCommDestroy(comm));
}
