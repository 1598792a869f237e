/* Reductions for which Open MPI's own CUDA support copies the wrong range to the host. */
#include "client.h"

enum { SHARE = 100, ITEMS = 2 * SHARE, LEAD = 3 };

/* In place, the buffer holds every rank's share. */
void in_place_reduce_scatter(void) {
    int mine[ITEMS], expected[ITEMS];
    for (int index = 0; index < ITEMS; index++) mine[index] = index * (rank + 2);
    for (int index = 0; index < SHARE; index++) expected[index] = (rank * SHARE + index) * 5;
    buffer data = filled(memory, mine, sizeof mine);
    MPI_Reduce_scatter_block(MPI_IN_PLACE, data.at, SHARE, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(holds(data, expected, SHARE * sizeof *expected));
}

/* MPI_DOUBLE_INT ends in padding, so two shares are longer than twice the span of one. */
void padded_reduce_scatter(void) {
    struct { double value; int place; } mine[ITEMS], found[SHARE];
    for (int index = 0; index < ITEMS; index++) mine[index].value = rank, mine[index].place = 1000 * rank + index;
    buffer from = filled(memory, mine, sizeof mine), to = filled(memory, mine, sizeof found);
    MPI_Reduce_scatter_block(from.at, to.at, SHARE, MPI_DOUBLE_INT, MPI_MAXLOC, MPI_COMM_WORLD);
    load(found, to, sizeof found);
    for (int index = 0; index < SHARE; index++)
        CHECK(found[index].value == 1 && found[index].place == 1000 + rank * SHARE + index);
}

static void add_after_lead(void *from, void *to, int *count, MPI_Datatype *type) {
    (void)type;
    for (int index = LEAD; index < LEAD + *count; index++) ((int *)to)[index] += ((int *)from)[index];
}

/* A datatype whose items start some way after the buffer's address. What lies before and after them must stay. */
void displaced_reductions(void) {
    enum { ALLREDUCE, REDUCE, SCAN, EXSCAN, SCATTER, LOCAL, LEN = LEAD + ITEMS + 1 };
    MPI_Datatype type;
    MPI_Op op;
    MPI_Type_create_indexed_block(1, 1, (int[]){LEAD}, MPI_INT, &type);
    MPI_Type_commit(&type);
    MPI_Op_create(add_after_lead, 1, &op);
    for (int call = ALLREDUCE; call <= LOCAL; call++) {
        int mine[LEN], expected[LEN];
        for (int index = 0; index < LEN; index++) mine[index] = index * (rank + 2), expected[index] = -1;
        buffer from = filled(memory, mine, sizeof mine), to = filled(memory, expected, sizeof expected);
        if (call == ALLREDUCE) MPI_Allreduce(from.at, to.at, SHARE, type, op, MPI_COMM_WORLD);
        if (call == REDUCE) MPI_Reduce(from.at, rank ? to.at : NULL, SHARE, type, op, 1, MPI_COMM_WORLD);
        if (call == SCAN) MPI_Scan(from.at, to.at, SHARE, type, op, MPI_COMM_WORLD);
        if (call == EXSCAN) MPI_Exscan(from.at, to.at, SHARE, type, op, MPI_COMM_WORLD);
        if (call == SCATTER) MPI_Reduce_scatter_block(from.at, to.at, SHARE, type, op, MPI_COMM_WORLD);
        if (call == LOCAL) MPI_Reduce_local(from.at, to.at, SHARE, type, op);
        /* Rank 1 has a result from every call. */
        for (int index = LEAD; index < LEAD + SHARE; index++) {
            int results[] = {index * 5, index * 5, index * 5, index * 2, (index + SHARE) * 5, index * 3 - 1};
            expected[index] = results[call];
        }
        CHECK(rank == 0 || holds(to, expected, sizeof expected));
    }
    MPI_Op_free(&op);
    MPI_Type_free(&type);
}
