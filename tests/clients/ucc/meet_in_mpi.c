/* Ranks that mpirun has started. */
#include "job.h"

#include <mpi.h>

void meet(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}

ucc_status_t gather_start(void *from, void *to, size_t len, void *unused, void **request) {
    (void)unused;
    *request = malloc(sizeof(MPI_Request));
    MPI_Iallgather(from, len, MPI_BYTE, to, len, MPI_BYTE, MPI_COMM_WORLD, *request);
    return UCC_OK;
}

ucc_status_t gather_test(void *request) {
    int is_done;
    MPI_Test(request, &is_done, MPI_STATUS_IGNORE);
    return is_done ? UCC_OK : UCC_INPROGRESS;
}

ucc_status_t gather_free(void *request) { return free(request), UCC_OK; }

void part(void) { MPI_Finalize(); }
