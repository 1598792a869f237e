/* Cases in which Open MPI reads GPU memory with the CPU even when CUDA is set up. */
#include "client.h"

enum { SHARE = 1000 };

static void sum(int is_local) {
    int mine[SHARE], sums[SHARE];
    for (int index = 0; index < SHARE; index++) mine[index] = index, sums[index] = 2 * index;
    buffer from = filled(memory, mine, sizeof mine), to = filled(memory, mine, sizeof mine);
    MPI_Request request = MPI_REQUEST_NULL;
    if (is_local) MPI_Reduce_local(from.at, to.at, SHARE, MPI_INT, MPI_SUM);
    else MPI_Iallreduce(from.at, to.at, SHARE, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(holds(to, sums, sizeof sums));
}

void iallreduce(void) { sum(0); }
void reduce_local(void) { sum(1); }

/* A datatype of absolute addresses. */
void bottom(void) {
    char *bytes = pattern(0, SHARE), packed[SHARE];
    buffer data = filled(memory, bytes, SHARE);
    MPI_Datatype type;
    MPI_Type_create_hindexed_block(1, SHARE, (MPI_Aint[]){(MPI_Aint)data.at}, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    MPI_Pack(MPI_BOTTOM, 1, type, packed, SHARE, &(int){0}, MPI_COMM_SELF);
    CHECK(!memcmp(packed, bytes, SHARE));
    MPI_Type_free(&type);
}
