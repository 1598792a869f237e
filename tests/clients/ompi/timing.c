/* Times ping-pongs when the benchmark says so. Between orders both ranks sleep on a socket, so that several jobs
 * can take turns on the same two cores. */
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

/* The seconds that one way takes. Each order moves new bytes, and checks them and the gaps. */
static double ping_pong(const message *sent, int trips) {
    static int order;
    char *source = pattern(order, sent->span), *expected = pattern(order + rank, sent->span);
    order += 2;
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

/* Takes one of the last two cores. */
static void pin(void) {
    cpu_set_t allowed, mine;
    int core = CPU_SETSIZE;
    CHECK(!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) >= 2);
    for (int passed = 0; passed <= rank;) core--, passed += !!CPU_ISSET(core, &allowed);
    CPU_ZERO(&mine);
    CPU_SET(core, &mine);
    CHECK(!sched_setaffinity(0, sizeof mine, &mine));
}

/* An order is a message's number and a count of round trips. The answer is the time. */
void timing(void) {
    static message messages[6];
    describe(&messages[0], HOST, 1, 0);
    describe(&messages[1], HOST, 64, 0);
    describe(&messages[2], MAPPED, 1, 0);
    describe(&messages[3], MAPPED, 64, 0);
    describe(&messages[4], memory, BLOCKS, 0);
    describe(&messages[5], memory, BLOCKS, 1);
    pin();
    struct sockaddr_un address = {AF_UNIX, ""};
    int line = socket(AF_UNIX, SOCK_STREAM, 0), order[2];
    CHECK(getenv("TIMING_SOCKET"));
    strncpy(address.sun_path, getenv("TIMING_SOCKET"), sizeof address.sun_path - 1);
    CHECK(!connect(line, (void *)&address, sizeof address));
    while (recv(line, order, sizeof order, MSG_WAITALL) == sizeof order) {
        double seconds = ping_pong(&messages[order[0]], order[1]);
        CHECK(write(line, &seconds, sizeof seconds) == sizeof seconds);
    }
}
