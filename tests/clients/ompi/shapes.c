/* One large datatype of each kind, for counting the copies that it takes. Host buffers give the expected bytes. */
#include "client.h"

enum { BLOCKS = 4096, SLOT = 32, SPAN = BLOCKS * SLOT };

static void send_shape(MPI_Datatype type, int count) {
    char *mine = pattern(rank, SPAN);
    buffer both[2] = {filled(HOST, mine, SPAN), filled(memory, mine, SPAN)};
    MPI_Type_commit(&type);
    for (int index = 0; index < 2; index++) {
        if (rank == 0) MPI_Send(both[index].at, count, type, 1, 0, MPI_COMM_WORLD);
        else MPI_Recv(both[index].at, count, type, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    CHECK(holds(both[1], both[0].at, SPAN) && holds(both[1], mine, SPAN) == (rank == 0));
    MPI_Type_free(&type);
}

/* 64 x 64 rows of 8 bytes, out of a box that is larger on every axis but the first. */
void subarray(void) {
    MPI_Datatype type;
    MPI_Type_create_subarray(3, (int[]){64, 80, 6}, (int[]){64, 64, 2}, (int[]){0, 7, 1}, MPI_ORDER_C, MPI_INT, &type);
    send_shape(type, 1);
}

void indexed(void) {
    static int lengths[BLOCKS], offsets[BLOCKS];
    uint64_t state = 1;
    for (int block = 0; block < BLOCKS; block++) {
        lengths[block] = 1 + next_random(&state) % 15;
        offsets[block] = block * SLOT + next_random(&state) % 16;
    }
    MPI_Datatype type;
    MPI_Type_indexed(BLOCKS, lengths, offsets, MPI_BYTE, &type);
    send_shape(type, 1);
}

/* An array of structures, two of whose members are sent. */
void structs(void) {
    MPI_Datatype type;
    MPI_Type_create_struct(2, (int[]){2, 1}, (MPI_Aint[]){0, 16}, (MPI_Datatype[]){MPI_INT, MPI_DOUBLE}, &type);
    MPI_Type_create_resized(type, 0, SLOT, &type);
    send_shape(type, BLOCKS / 2);
}
