/* Takes the ranks from mpirun, so that they may be on several machines. */
#include <mpi.h>
#include <stdlib.h>

#include "launch.h"

static int is_started;

void launch(int count) {
    int provided;
    (void)count;
    is_started = MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided) == MPI_SUCCESS;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}

int allgather(const void *mine, void *all, size_t size, void *user) {
    (void)user;
    return MPI_Allgather(mine, size, MPI_BYTE, all, size, MPI_BYTE, MPI_COMM_WORLD);
}

void finish(int status) {
    if (is_started && status) MPI_Abort(MPI_COMM_WORLD, status);
    if (is_started) MPI_Finalize();
    exit(status);
}
