/* A profiling tool of the usual kind. It says whether the buffer that it is shown is the program's GPU memory. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int MPI_Allreduce(const void *send, void *recv, int count, void *type, void *op, void *comm) {
    void *(*pages_of)(const void *) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "fake_pages_of");
    int (*profiled)(const void *, void *, int, void *, void *, void *) = dlsym(RTLD_DEFAULT, "PMPI_Allreduce");
    printf("the profiler saw %s memory\n", pages_of(send) ? "GPU" : "host");
    return profiled(send, recv, count, type, op, comm);
}
