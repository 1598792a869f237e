/* Times MPI's calls when the benchmark says so. Between orders all ranks sleep on a socket, so that several jobs
 * can take turns on the same cores. */
#include <sched.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "client.h"

enum { BLOCKS = 4096, SLOT = 12 };

typedef struct { MPI_Datatype type; int count, lengths[BLOCKS], offsets[BLOCKS]; size_t span; buffer data; } message;

/* Doubles in `count` blocks. Irregular blocks are 1 to 7 long, with 1 to 11 between them. */
static void describe(message *made, memory_kind kind, int count, int is_irregular) {
    uint64_t state = 1;
    for (int block = 0; block < count; block++) {
        made->lengths[block] = is_irregular ? 1 + next_random(&state) % 7 : 1;
        made->offsets[block] = is_irregular ? block * SLOT + (int)(next_random(&state) % 5) : block * 3;
    }
    if (is_irregular) MPI_Type_indexed(count, made->lengths, made->offsets, MPI_DOUBLE, &made->type);
    else if (count > 1) MPI_Type_vector(count, 1, 3, MPI_DOUBLE, &made->type);
    else made->type = MPI_DOUBLE;
    MPI_Type_commit(&made->type);
    made->count = count, made->span = count * SLOT * 8, made->data = new_buffer(kind, made->span);
}

/* Each order moves new bytes. */
static int order;

/* The seconds that one way takes. It checks the bytes and the gaps. */
static double ping_pong(const message *sent, int trips) {
    char *source = pattern(order, sent->span), *expected = pattern(order + rank, sent->span);
    store(sent->data, expected, sent->span);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int way = 0; way < 2 * trips; way++) {
        if (way % 2 == rank) MPI_Send(sent->data.at, 1, sent->type, !rank, 0, MPI_COMM_WORLD);
        else MPI_Recv(sent->data.at, 1, sent->type, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    double seconds = (MPI_Wtime() - start) / (2 * trips);
    for (int block = 0; block < sent->count; block++)
        memcpy(expected + 8 * sent->offsets[block], source + 8 * sent->offsets[block], 8 * sent->lengths[block]);
    CHECK(holds(sent->data, expected, sent->span));
    free(source), free(expected);
    return seconds;
}

typedef enum { SENDRECV, WAITALL, ALLREDUCE, REDUCE_SCATTER, ALLGATHER, BCAST, ALLTOALL, ALLTOALLV } exchange_call;

/* `count` is that of the longer buffer. */
static void make_call(exchange_call call, void *send, void *recv, int count) {
    MPI_Datatype type = MPI_UINT32_T;
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Request requests[2];
    int share = count / ranks, counts[] = {share, share}, offsets[] = {0, share};
    switch (call) {
        case SENDRECV: MPI_Sendrecv(send, count, type, !rank, 0, recv, count, type, !rank, 0, world, MPI_STATUS_IGNORE); break;
        case WAITALL:
            MPI_Irecv(recv, count, type, !rank, 0, world, &requests[0]);
            MPI_Isend(send, count, type, !rank, 0, world, &requests[1]);
            MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
            break;
        case ALLREDUCE: MPI_Allreduce(send, recv, count, type, MPI_SUM, world); break;
        case REDUCE_SCATTER: MPI_Reduce_scatter_block(send, recv, share, type, MPI_SUM, world); break;
        case ALLGATHER: MPI_Allgather(send, share, type, recv, share, type, world); break;
        case BCAST: MPI_Bcast(rank ? recv : send, count, type, 0, world); break;
        case ALLTOALL: MPI_Alltoall(send, share, type, recv, share, type, world); break;
        case ALLTOALLV: MPI_Alltoallv(send, counts, offsets, type, recv, counts, offsets, type, world); break;
    }
}

/* A word of a rank's input. */
static uint32_t given_by(uint32_t sender, uint32_t index) { return (index + order) * 0x9e3779b1u + sender * 0x85ebca6bu; }

/* Each stretch of a result is a multiple of one stretch of the inputs. */
static void check_result(exchange_call call, const uint32_t *words, uint32_t count, uint32_t share) {
    int is_sum = call == ALLREDUCE || call == REDUCE_SCATTER, has_shares = call >= ALLGATHER && call != BCAST;
    uint32_t stretch = has_shares ? share : count, first = call == REDUCE_SCATTER || call >= ALLTOALL ? rank * share : 0, wrong = 0;
    for (uint32_t part = 0; part * stretch < count; part++) {
        uint32_t sender = has_shares ? part : is_sum || call == BCAST ? 0 : !rank;
        uint32_t times = is_sum ? ranks : 1, others = is_sum ? ranks * (ranks - 1) / 2 * (given_by(1, 0) - given_by(0, 0)) : 0;
        for (uint32_t index = 0; index < stretch; index++)
            wrong |= words[part * stretch + index] ^ (times * given_by(sender, first + index) + others);
    }
    CHECK(!wrong);
}

/* The seconds that one call takes. By hand, the program itself copies its GPU buffers through pinned ones. */
static double exchange(exchange_call call, memory_kind kind, int is_by_hand, size_t len, int trips) {
    enum { MOST_ON_HEAP = 64, MOST = 64 << 20 };
    static buffer kept[MAPPED + 1][2];
    CHECK(len <= (kind == HOST ? MOST_ON_HEAP : MOST) && (ranks == 2 || (call >= ALLREDUCE && call != ALLTOALLV)));
    buffer *own = kept[kind], *pinned = kept[PINNED];
    for (int side = 0; side < 2; side++) {
        if (!own[side].at) own[side] = new_buffer(kind, kind == HOST ? MOST_ON_HEAP : MOST);
        if (!pinned[side].at) pinned[side] = new_buffer(PINNED, MOST);
    }
    size_t share = len / 4 / ranks, count = share * ranks;
    size_t sent = call == ALLGATHER ? share : call == BCAST && rank ? 0 : count;
    size_t received = call == REDUCE_SCATTER ? share : call == BCAST && !rank ? 0 : count;
    unprototyped to_host = is_by_hand ? driver_function("cuMemcpyDtoH_v2") : NULL;
    unprototyped to_gpu = is_by_hand ? driver_function("cuMemcpyHtoD_v2") : NULL;
    buffer *given = is_by_hand ? pinned : own;
    uint32_t *words = (uint32_t *)pinned[0].at;
    for (size_t index = 0; index < count; index++) words[index] = given_by(rank, index);
    store(own[0], words, 4 * count);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int trip = 0; trip < trips; trip++) {
        if (is_by_hand && sent) CHECK(!to_host(pinned[0].at, own[0].at, 4 * sent));
        make_call(call, given[0].at, given[1].at, count);
        if (is_by_hand && received) CHECK(!to_gpu(own[1].at, pinned[1].at, 4 * received));
    }
    double seconds = (MPI_Wtime() - start) / trips;
    if (received) load(words, own[1], 4 * received), check_result(call, words, received, share);
    return seconds;
}

/* Takes one of the last cores. */
static void pin(void) {
    cpu_set_t allowed, mine;
    int core = CPU_SETSIZE;
    CHECK(!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) >= ranks);
    for (int passed = 0; passed <= rank;) core--, passed += !!CPU_ISSET(core, &allowed);
    CPU_ZERO(&mine);
    CPU_SET(core, &mine);
    CHECK(!sched_setaffinity(0, sizeof mine, &mine));
}

static double obey(const char *place, const char *work, size_t size, int trips) {
    static message messages[MAPPED + 1][3];
    memory_kind kind = !strcmp(place, "heap") ? HOST : !strcmp(place, "mmap") ? MAPPED : memory;
    static const char *const CALLS[] = {"Sendrecv", "Waitall", "Allreduce", "Reduce_scatter_block", "Allgather", "Bcast", "Alltoall", "Alltoallv"};
    static const char *const SHAPES[] = {"double", "vector", "indexed"};
    for (size_t call = 0; call < COUNT(CALLS); call++)
        if (!strcmp(work, CALLS[call])) return exchange(call, kind, !strcmp(place, "by_hand"), size, trips);
    size_t shape = 0;
    while (strcmp(work, SHAPES[shape])) CHECK(++shape < COUNT(SHAPES));
    message *sent = &messages[kind][shape];
    CHECK(size <= BLOCKS);
    if (sent->count != (int)size) describe(sent, kind, size, !strcmp(work, "indexed"));
    return ping_pong(sent, trips);
}

/* An order is a line of four words, and the answer is the time.
 *   heap, mmap, GPU or by_hand
 *   a call, or the datatype of a ping-pong
 *   the call's bytes, or the datatype's blocks
 *   how many calls or round trips */
void timing(void) {
    /* Host buffers are timed in a program that also uses the GPU. */
    start_gpu();
    pin();
    struct sockaddr_un address = {AF_UNIX, ""};
    int line = socket(AF_UNIX, SOCK_STREAM, 0), trips;
    CHECK(getenv("TIMING_SOCKET"));
    strncpy(address.sun_path, getenv("TIMING_SOCKET"), sizeof address.sun_path - 1);
    CHECK(!connect(line, (void *)&address, sizeof address));
    FILE *orders = fdopen(line, "r");
    char place[16], work[32];
    for (size_t size; fscanf(orders, "%15s %31s %zu %d", place, work, &size, &trips) == 4; order += 2) {
        double seconds = obey(place, work, size, trips);
        CHECK(write(line, &seconds, sizeof seconds) == sizeof seconds);
    }
}
