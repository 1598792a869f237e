/* The predefined datatypes that Open MPI composes from others, in calls whose operations outlive them. */
#include "calls.h"

enum { ITEMS = 5, LEN = ITEMS * 32 };

/* The bytes that each kind of call leaves in its buffer. */
typedef struct { char received[LEN], repeated[LEN], reduced[LEN], fetched[LEN]; } results;

/* With MPI_OP_NULL there is no reduction. */
static results use(memory_kind kind, MPI_Datatype type, MPI_Op op, const char *items) {
    results seen = {0};
    buffer from = filled(kind, items, LEN), to = filled(kind, seen.received, LEN);
    MPI_Request requests[2];
    MPI_Irecv(to.at, ITEMS, type, PREVIOUS, 0, WORLD, &requests[0]);
    MPI_Barrier(WORLD);
    MPI_Issend(from.at, ITEMS, type, NEXT, 0, WORLD, &requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    load(seen.received, to, LEN), store(to, seen.repeated, LEN);

    MPI_Recv_init(to.at, ITEMS, type, PREVIOUS, 0, WORLD, &requests[0]);
    MPI_Send_init(from.at, ITEMS, type, NEXT, 0, WORLD, &requests[1]);
    MPI_Startall(2, requests), MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
    load(seen.repeated, to, LEN), store(to, seen.reduced, LEN);

    if (op != MPI_OP_NULL) MPI_Iallreduce(from.at, to.at, ITEMS, type, op, WORLD, &requests[0]);
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
    load(seen.reduced, to, LEN), store(to, seen.fetched, LEN);

    char *exposed;
    MPI_Win window;
    MPI_Win_allocate(LEN, 1, MPI_INFO_NULL, WORLD, &exposed, &window);
    memcpy(exposed, items, LEN);
    MPI_Win_fence(0, window);
    MPI_Get(to.at, ITEMS, type, NEXT, 0, ITEMS, type, window);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
    load(seen.fetched, to, LEN);
    return seen;
}

static void compare(MPI_Datatype type, MPI_Op op, const void *items, size_t len) {
    char padded[LEN] = {0};
    memcpy(padded, items, len);
    results on_host = use(HOST, type, op, padded), on_gpu = use(memory, type, op, padded);
    CHECK(!memcmp(&on_host, &on_gpu, sizeof on_host));
}

/* Each rank has the greatest value in some items. They are static so that their padding is zero. */
#define PAIRS(type, value_type, index_type)                                                               \
    {                                                                                                     \
        static struct { value_type value; index_type index; } pairs[ITEMS];                               \
        for (int at = 0; at < ITEMS; at++) pairs[at].value = (at + rank) % ranks, pairs[at].index = rank; \
        compare(type, MPI_MINLOC, pairs, sizeof pairs), compare(type, MPI_MAXLOC, pairs, sizeof pairs);   \
    }

void predefined_types(void) {
    PAIRS(MPI_2INT, int, int)
    PAIRS(MPI_SHORT_INT, short, int)
    PAIRS(MPI_LONG_INT, long, int)
    PAIRS(MPI_FLOAT_INT, float, int)
    PAIRS(MPI_DOUBLE_INT, double, int)
    PAIRS(MPI_LONG_DOUBLE_INT, long double, int)
    PAIRS(MPI_2INTEGER, int, int)
    PAIRS(MPI_2REAL, float, float)
    PAIRS(MPI_2DOUBLE_PRECISION, double, double)
    MPI_Datatype kinds[3];
    char *bytes = pattern(rank, LEN);
    MPI_Type_create_f90_integer(9, &kinds[0]);
    MPI_Type_create_f90_real(15, 307, &kinds[1]);
    MPI_Type_create_f90_complex(6, 37, &kinds[2]);
    for (size_t kind = 0; kind < COUNT(kinds); kind++) compare(kinds[kind], MPI_OP_NULL, bytes, LEN);
    free(bytes);
}
