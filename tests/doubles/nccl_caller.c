/* A library that is linked to an NCCL, as PyTorch's is. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

int ncclAllReduce(void *from, void *to, size_t count, int type, int operation, void *comm, void *stream);

int all_reduce(void *buffer, size_t count, void *comm, void *stream) {
    return ncclAllReduce(buffer, buffer, count, 1, 0, comm, stream);
}

/* Whether a search of the default scope, and one of the next, find a symbol from here. */
int finds(const char *name) { return !!dlsym(RTLD_DEFAULT, name) + 2 * !!dlsym(RTLD_NEXT, name); }
