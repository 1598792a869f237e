/* Host programs that pass NULL where MPI allows it. Turning CUDA support on must not break them. */
#include "client.h"

/* Rank 0 has the counter, at this displacement, and the other rank exposes nothing. */
static void count_ranks(MPI_Win window, const int *counter, MPI_Aint displacement) {
    MPI_Win_fence(0, window);
    MPI_Accumulate(&(int){1}, 1, MPI_INT, 0, displacement, 1, MPI_INT, MPI_SUM, window);
    MPI_Put(NULL, 0, MPI_INT, 0, displacement, 0, MPI_INT, window);
    MPI_Get(NULL, 0, MPI_INT, 0, displacement, 0, MPI_INT, window);
    MPI_Win_fence(0, window);
    CHECK(rank != 0 || *counter == ranks);
    MPI_Win_free(&window);
}

void empty_windows(void) {
    static int counter;
    int *allocated;
    MPI_Aint size = rank ? 0 : sizeof counter;
    MPI_Win window;
    MPI_Win_create(rank ? NULL : &counter, size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    count_ranks(window, &counter, 0);

    MPI_Win_allocate(size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &allocated, &window);
    if (rank == 0) *allocated = 0;
    count_ranks(window, allocated, 0);

    MPI_Aint address = (MPI_Aint)&counter;
    counter = 0;
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    if (rank == 0) MPI_Win_attach(window, &counter, size);
    MPI_Bcast(&address, 1, MPI_AINT, 0, MPI_COMM_WORLD);
    count_ranks(window, &counter, address);
}

void empty_messages(void) {
    int sum = 0;
    MPI_Sendrecv(NULL, 0, MPI_INT, !rank, 0, NULL, 0, MPI_INT, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Bcast(NULL, 0, MPI_INT, 0, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, NULL, 0, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Reduce(&(int){1}, rank ? NULL : &sum, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
    CHECK(rank != 0 || sum == ranks);
}
