/* The collectives, in each of their three forms. Where MPI ignores an argument, they pass rubbish for it. */
#include "calls.h"

#if OMPI_MAJOR_VERSION >= 5
#define INIT(name) MPI_##name##_init
#define INIT_PREFIX "MPI_"
#else
#define INIT(name) MPIX_##name##_init
#define INIT_PREFIX "MPIX_"
#endif

#define CALL(name, immediate, ...) do { \
        MPI_Request request; \
        if (now.form == BLOCKING) MPI_##name(__VA_ARGS__); \
        if (now.form == IMMEDIATE) MPI_##immediate(__VA_ARGS__, &request), finish(&request); \
        if (now.form == PERSISTENT) INIT(name)(__VA_ARGS__, MPI_INFO_NULL, &request), repeat(&request); \
    } while (0)

#define INPUT (now.is_in_place ? MPI_IN_PLACE : now.send)

/* This rank's view of the scene's communicator. */
typedef struct { int rank, size, peers, root, is_root; } view;

static view look(void) {
    view seen;
    MPI_Comm_rank(now.comm, &seen.rank);
    MPI_Comm_size(now.comm, &seen.size);
    seen.peers = seen.size, seen.root = now.seed % ranks, seen.is_root = seen.root == rank;
    if (!now.is_inter) return seen;
    MPI_Comm_remote_size(now.comm, &seen.peers);
    seen.root = seen.is_root ? MPI_ROOT : seen.root % 2 == rank % 2 ? MPI_PROC_NULL : seen.root / 2;
    return seen;
}

/* Uneven shares, in falling order and with room between them. Share `index` lacks `(index + shift) % 3` items. */
typedef struct {
    int counts[MOST_RANKS], offsets[MOST_RANKS], bytes[MOST_RANKS];
    MPI_Aint long_bytes[MOST_RANKS];
    MPI_Datatype types[MOST_RANKS];
} shares;

static int uneven(int index) { return now.count > 2 && index % 3 == 2 && now.count < 100 ? 0 : now.count - index % 3 % 2; }

static shares spread(int peers, int shift, MPI_Datatype type) {
    shares made;
    for (int index = 0; index < peers; index++) {
        made.counts[index] = shift < 0 ? now.count : uneven(index + shift);
        made.offsets[index] = (peers - 1 - index) * (now.count + 1);
        made.long_bytes[index] = made.bytes[index] = (MPI_Aint)item(NULL, type, made.offsets[index]);
        made.types[index] = type;
    }
    return made;
}

static void Bcast(void) { CALL(Bcast, Ibcast, RECEIVED, look().root, now.comm); }

/* The buffer that only the root has, and its datatype. */
#define ROOTS(buffer) (seen.is_root ? buffer : NULL)
#define ROOTS_TYPE(type) (seen.is_root ? type : MPI_DATATYPE_NULL)
#define IN_PLACE_AT_ROOT(buffer) (seen.is_root && now.is_in_place ? MPI_IN_PLACE : buffer)

static void Gather(void) {
    view seen = look();
    CALL(Gather, Igather, IN_PLACE_AT_ROOT(now.send), now.count, now.send_type, now.recv, now.count,
         ROOTS_TYPE(now.recv_type), seen.root, now.comm);
}

static void Gatherv(void) {
    view seen = look();
    shares all = spread(seen.peers, 0, now.recv_type);
    CALL(Gatherv, Igatherv, IN_PLACE_AT_ROOT(now.send), uneven(seen.rank), now.send_type, now.recv, ROOTS(all.counts),
         ROOTS(all.offsets), ROOTS_TYPE(now.recv_type), seen.root, now.comm);
}

static void Scatter(void) {
    view seen = look();
    CALL(Scatter, Iscatter, now.send, now.count, ROOTS_TYPE(now.send_type), IN_PLACE_AT_ROOT(now.recv), now.count,
         now.recv_type, seen.root, now.comm);
}

static void Scatterv(void) {
    view seen = look();
    shares all = spread(seen.peers, 0, now.send_type);
    CALL(Scatterv, Iscatterv, now.send, ROOTS(all.counts), ROOTS(all.offsets), ROOTS_TYPE(now.send_type),
         IN_PLACE_AT_ROOT(now.recv), uneven(seen.rank), now.recv_type, seen.root, now.comm);
}

static void Allgather(void) { CALL(Allgather, Iallgather, INPUT, now.count, now.send_type, RECEIVED, now.comm); }

static void Allgatherv(void) {
    view seen = look();
    shares all = spread(seen.peers, 0, now.recv_type);
    CALL(Allgatherv, Iallgatherv, INPUT, uneven(seen.rank), now.send_type, now.recv, all.counts, all.offsets,
         now.recv_type, now.comm);
}

static void Alltoall(void) { CALL(Alltoall, Ialltoall, INPUT, now.count, now.send_type, RECEIVED, now.comm); }

static void Alltoallv(void) {
    view seen = look();
    shares all = spread(seen.peers, seen.rank, now.recv_type);
    CALL(Alltoallv, Ialltoallv, INPUT, all.counts, all.offsets, now.send_type, now.recv, all.counts, all.offsets,
         now.recv_type, now.comm);
}

static void Alltoallw(void) {
    view seen = look();
    shares out = spread(seen.peers, seen.rank, now.send_type), in = spread(seen.peers, seen.rank, now.recv_type);
    CALL(Alltoallw, Ialltoallw, INPUT, out.counts, out.bytes, out.types, now.recv, in.counts, in.bytes, in.types,
         now.comm);
}

/* A line whose ends have one neighbor missing, a graph, or a distributed graph with more sources than destinations. */
static MPI_Comm topology(void) {
    static MPI_Comm made[3];
    if (!made[0]) {
        int ends[MOST_RANKS], edges[2 * MOST_RANKS], all[MOST_RANKS], len = 0, weights[] = {1, 1};
        for (int index = 0; index < ranks; index++) {
            if (index > 0) edges[len++] = index - 1;
            if (index < ranks - 1) edges[len++] = index + 1;
            ends[index] = len, all[index] = index + 1;
        }
        int sources = rank ? 0 : ranks < 3 ? ranks - 1 : 2;
        MPI_Cart_create(WORLD, 1, &ranks, (int[]){0}, 0, &made[0]);
        MPI_Graph_create(WORLD, ranks, ends, edges, 0, &made[1]);
        MPI_Dist_graph_create_adjacent(WORLD, sources, all, weights, rank == 1 || rank == 2, (int[]){0}, weights,
                                       MPI_INFO_NULL, 0, &made[2]);
    }
    return made[ranks > 1 ? now.seed % 3 : 0];
}

static void Neighbor_allgather(void) { CALL(Neighbor_allgather, Ineighbor_allgather, SENT, RECEIVED, topology()); }
static void Neighbor_alltoall(void) { CALL(Neighbor_alltoall, Ineighbor_alltoall, SENT, RECEIVED, topology()); }

static void Neighbor_allgatherv(void) {
    shares in = spread(2, -1, now.recv_type);
    CALL(Neighbor_allgatherv, Ineighbor_allgatherv, SENT, now.recv, in.counts, in.offsets, now.recv_type, topology());
}

static void Neighbor_alltoallv(void) {
    shares all = spread(2, -1, now.recv_type);
    CALL(Neighbor_alltoallv, Ineighbor_alltoallv, now.send, all.counts, all.offsets, now.send_type, now.recv,
         all.counts, all.offsets, now.recv_type, topology());
}

static void Neighbor_alltoallw(void) {
    shares out = spread(2, -1, now.send_type), in = spread(2, -1, now.recv_type);
    CALL(Neighbor_alltoallw, Ineighbor_alltoallw, now.send, out.counts, out.long_bytes, out.types, now.recv, in.counts,
         in.long_bytes, in.types, topology());
}

#define REDUCED INPUT, RECEIVED, now.op

static void Reduce(void) {
    view seen = look();
    CALL(Reduce, Ireduce, IN_PLACE_AT_ROOT(now.send), ROOTS(now.recv), now.count, now.recv_type, now.op, seen.root,
         now.comm);
}

static void Allreduce(void) { CALL(Allreduce, Iallreduce, REDUCED, now.comm); }
static void Scan(void) { CALL(Scan, Iscan, REDUCED, now.comm); }
static void Exscan(void) { CALL(Exscan, Iexscan, REDUCED, now.comm); }

/* Two groups must scatter the same number of items in all. */
static void Reduce_scatter(void) {
    shares all = spread(look().size, now.is_inter ? -1 : 0, now.recv_type);
    if (now.is_inter && ranks % 2) return;
    CALL(Reduce_scatter, Ireduce_scatter, INPUT, now.recv, all.counts, now.recv_type, now.op, now.comm);
}

static void Reduce_scatter_block(void) {
    if (now.is_inter && ranks % 2) return;
    CALL(Reduce_scatter_block, Ireduce_scatter_block, REDUCED, now.comm);
}

#define FORMS(name, immediate, allows) \
    {"MPI_" #name, name, allows, BLOCKING}, {"MPI_" #immediate, name, allows, IMMEDIATE}, \
    {INIT_PREFIX #name "_init", name, allows, PERSISTENT}

const test_case COLLECTIVES[] = {
    FORMS(Bcast, Ibcast, MOVES | INTER),
    FORMS(Gather, Igather, MOVES | IN_PLACE | INTER),
    FORMS(Gatherv, Igatherv, MOVES | IN_PLACE | INTER),
    FORMS(Scatter, Iscatter, MOVES | IN_PLACE | INTER),
    FORMS(Scatterv, Iscatterv, MOVES | IN_PLACE | INTER),
    FORMS(Allgather, Iallgather, MOVES | IN_PLACE | INTER),
    FORMS(Allgatherv, Iallgatherv, MOVES | IN_PLACE | INTER),
    FORMS(Alltoall, Ialltoall, MOVES | IN_PLACE | INTER),
    FORMS(Alltoallv, Ialltoallv, MOVES | IN_PLACE | INTER),
    FORMS(Alltoallw, Ialltoallw, MOVES | IN_PLACE | INTER),
    FORMS(Neighbor_allgather, Ineighbor_allgather, MOVES),
    FORMS(Neighbor_allgatherv, Ineighbor_allgatherv, MOVES),
    FORMS(Neighbor_alltoall, Ineighbor_alltoall, MOVES),
    FORMS(Neighbor_alltoallv, Ineighbor_alltoallv, MOVES),
    FORMS(Neighbor_alltoallw, Ineighbor_alltoallw, MOVES),
    FORMS(Reduce, Ireduce, NO_LEAD | ANY_TYPE | IN_PLACE | INTER),
    FORMS(Allreduce, Iallreduce, ANY_TYPE | IN_PLACE | INTER),
    FORMS(Scan, Iscan, ANY_TYPE | IN_PLACE),
    FORMS(Exscan, Iexscan, ANY_TYPE | IN_PLACE),
    FORMS(Reduce_scatter, Ireduce_scatter, ANY_TYPE | IN_PLACE | INTER),
    FORMS(Reduce_scatter_block, Ireduce_scatter_block, ANY_TYPE | IN_PLACE | INTER),
    {0},
};
