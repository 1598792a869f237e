/* The calls that involve no other rank. */
#include "calls.h"

/* The packed bytes start some way into their buffer, and the room that is offered is longer than they are. */
enum { LEAD = 5, SPARE = 9 };

static int room(void) {
    int size;
    MPI_Type_size(now.send_type, &size);
    return LEAD + now.count * size + SPARE;
}

static void pack(void) {
    int position = LEAD;
    MPI_Pack(SENT, now.recv, room(), &position, WORLD);
    CHECK(position == room() - SPARE);
}

static void unpack(void) {
    int position = LEAD;
    MPI_Unpack(now.send, room(), &position, RECEIVED, WORLD);
    CHECK(position == room() - SPARE);
}

static void pack_external(void) {
    MPI_Aint position = LEAD;
    MPI_Pack_external("external32", SENT, now.recv, room(), &position);
    CHECK(position == room() - SPARE);
}

static void unpack_external(void) {
    MPI_Aint position = LEAD;
    MPI_Unpack_external("external32", now.send, room(), &position, RECEIVED);
    CHECK(position == room() - SPARE);
}

static void reduce_local(void) { MPI_Reduce_local(now.send, RECEIVED, now.op); }

const test_case LOCAL_CALLS[] = {
    {"MPI_Pack", pack, ANY_TYPE, BLOCKING},
    {"MPI_Unpack", unpack, ANY_TYPE, BLOCKING},
    {"MPI_Pack_external", pack_external, 0, BLOCKING},
    {"MPI_Unpack_external", unpack_external, 0, BLOCKING},
    {"MPI_Reduce_local", reduce_local, ANY_TYPE, BLOCKING},
    {0},
};
