// Exchanges of many short messages, each by GIN and by NCCL's send and receive. A function queues one exchange.
#pragma once

#include <random>

#include "windows.cuh"

constexpr int THREADS = 512;
// The signal 0 is left to the caller.
constexpr ncclGinSignal_t ALL_TO_ALL = 1, DISPATCH = 2, COMBINE = 3;

inline void send_and_receive(std::function<void(int peer)> with) {
    NCCL(ncclGroupStart());
    for (int peer = 0; peer < ranks; peer++) with(peer);
    NCCL(ncclGroupEnd());
}

inline void all_to_all_by_send(size_t share) {
    send_and_receive([=](int peer) {
        NCCL(ncclSend(source + peer * share, share, ncclUint32, peer, comm, stream));
        NCCL(ncclRecv(sink + peer * share, share, ncclUint32, peer, comm, stream));
    });
}

// As in NVIDIA's own benchmark, every block passes a barrier before and after, and the first one puts.
__global__ void all_to_all_by_gin(Windows w, size_t bytes) {
    ncclGin gin(w.comm, 0);
    ncclTeam world = ncclTeamWorld(w.comm);
    uint64_t before = gin.readSignal(ALL_TO_ALL);
    barrier(gin);
    if (blockIdx.x == 0) {
        int peer = threadIdx.x;
        if (peer < world.nRanks) gin.put(world, peer, w.sink, world.rank * bytes, w.source, peer * bytes, bytes, ncclGin_SignalInc{ALL_TO_ALL});
        gin.waitSignal(block, ALL_TO_ALL, before + world.nRanks);
    }
    gin.flush(block);
    barrier(gin);
}

// A mixture of experts. Each token goes to some experts, which lie on any ranks, and comes back from each.
constexpr int TOKENS = 128, CHOICES = 8, EXPERTS_ON_A_RANK = 16, COPIES = TOKENS * CHOICES, MOST_RANKS = 4;
// In rows of a token's length: where the source has the copies that have come back, and those that are packed for a send.
constexpr int RETURNED = TOKENS, PACKED = RETURNED + COPIES;

// A copy of a token. Its expert's rank has it in the sink's row `origin * COPIES + slot`, sorted by expert.
struct Copy { int rank, slot; };
struct Routes {
    Copy of[MOST_RANKS][COPIES];
    int counts[MOST_RANKS][MOST_RANKS];
};
inline Routes routes;
__device__ Routes routes_on_gpu;

// Every rank draws the same.
inline void draw_routes() {
    REQUIRE(ranks <= MOST_RANKS);
    std::mt19937 random(1);
    routes = {};
    for (int origin = 0; origin < ranks; origin++) {
        std::vector<std::vector<int>> copies(ranks * EXPERTS_ON_A_RANK);
        std::vector<int> experts(copies.size());
        for (size_t expert = 0; expert < experts.size(); expert++) experts[expert] = expert;
        for (int copy = 0; copy < COPIES; copy++) {
            if (copy % CHOICES == 0) std::shuffle(experts.begin(), experts.end(), random);
            copies[experts[copy % CHOICES]].push_back(copy);
        }
        for (size_t expert = 0; expert < copies.size(); expert++) {
            int target = expert / EXPERTS_ON_A_RANK;
            for (int copy : copies[expert]) routes.of[origin][copy] = {target, routes.counts[origin][target]++};
        }
    }
    CUDA(cudaMemcpyToSymbol(routes_on_gpu, &routes, sizeof routes));
}

#define EACH_COPY_OF_A_WARP \
    for (int copy = (blockIdx.x * THREADS + threadIdx.x) / 32; copy < COPIES; copy += gridDim.x * THREADS / 32)

__device__ inline void copy_row(unsigned *to, int to_row, const unsigned *from, int from_row, size_t words) {
    for (size_t i = threadIdx.x % 32; i < words / 4; i += 32) ((uint4 *)(to + to_row * words))[i] = ((const uint4 *)(from + from_row * words))[i];
}

// Where a rank's copies for a peer begin among its packed ones.
__host__ __device__ inline int packed_row(const Routes &routes, int origin, int peer) {
    int row = PACKED;
    while (peer--) row += routes.counts[origin][peer];
    return row;
}

__global__ void pack(unsigned *source, int rank, size_t words, bool is_back) {
    EACH_COPY_OF_A_WARP {
        auto [peer, slot] = routes_on_gpu.of[rank][copy];
        int packed = packed_row(routes_on_gpu, rank, peer) + slot;
        copy_row(source, is_back ? RETURNED + copy : packed, source, is_back ? packed : copy / CHOICES, words);
    }
}

inline void experts_by_send(size_t words) {
    pack<<<BLOCKS, THREADS, 0, stream>>>(source, rank, words, false);
    for (bool is_back : {false, true}) {
        send_and_receive([=](int peer) {
            std::pair<unsigned *, size_t> ours = {source + packed_row(routes, rank, peer) * words, routes.counts[rank][peer] * words},
                                          theirs = {sink + peer * COPIES * words, routes.counts[peer][rank] * words};
            if (is_back) std::swap(ours, theirs);
            NCCL(ncclSend(ours.first, ours.second, ncclUint32, peer, comm, stream));
            NCCL(ncclRecv(theirs.first, theirs.second, ncclUint32, peer, comm, stream));
        });
    }
    pack<<<BLOCKS, THREADS, 0, stream>>>(source, rank, words, true);
}

// One put for each copy that leaves its rank, and then a signal from each block to each peer.
__global__ void experts_by_gin(Windows w, unsigned *source, unsigned *sink, size_t words, bool is_back, uint64_t round) {
    ncclGin gin(w.comm, blockIdx.x % CONTEXTS);
    ncclTeam world = ncclTeamWorld(w.comm);
    size_t bytes = words * 4;
    EACH_COPY_OF_A_WARP for (int origin = 0; origin < world.nRanks; origin++) {
        auto [target, slot] = routes_on_gpu.of[origin][copy];
        if ((is_back ? target : origin) != world.rank) continue;
        int peer = is_back ? origin : target, at_expert = origin * COPIES + slot;
        int from = is_back ? at_expert : copy / CHOICES, to = is_back ? RETURNED + copy : at_expert;
        if (peer == world.rank) {
            copy_row(is_back ? source : sink, to, is_back ? sink : source, from, words);
        } else if (threadIdx.x % 32 == 0) {
            gin.put(world, peer, is_back ? w.source : w.sink, to * bytes, is_back ? w.sink : w.source, from * bytes, bytes);
        }
    }
    __syncthreads();
    int peer = threadIdx.x;
    ncclGinSignal_t signal = is_back ? COMBINE : DISPATCH;
    if (peer < world.nRanks && peer != world.rank) gin.signal(world, peer, ncclGin_SignalInc{signal});
    gin.waitSignal(block, signal, round * (world.nRanks - 1) * BLOCKS / CONTEXTS);
    gin.flush(block);
}

// Each copy must have reached its expert, and come back.
__global__ void compare_copies(const unsigned *source, const unsigned *sink, size_t words, unsigned seed, int rank, int ranks) {
    EACH_INDEX(COPIES * words) {
        size_t copy = i / words, in_tokens = copy / CHOICES * words + i % words;
        bool is_wrong = source[RETURNED * words + i] != word(seed, rank, in_tokens);
        for (int origin = 0; origin < ranks; origin++) {
            auto [target, slot] = routes_on_gpu.of[origin][copy];
            is_wrong |= target == rank && sink[(origin * COPIES + slot) * words + i % words] != word(seed, origin, in_tokens);
        }
        if (is_wrong) atomicAdd(&wrong_words, 1);
    }
}
