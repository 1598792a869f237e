/* A program for any C library. It opens the library that is named, which is linked to an NCCL, and calls that both ways. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

int main(int count, char **arguments) {
    if (!dlsym(RTLD_NEXT, "malloc") || dlsym(RTLD_DEFAULT, "nothing")) return 1;
    if (count < 2) return 0;
    void *caller = dlopen(arguments[1], RTLD_NOW);
    if (!caller) return 2;
    int (*linked)(void *, size_t, void *, void *) = dlsym(caller, "all_reduce");
    int (*opened)(void *, void *, size_t, int, int, void *, void *) = dlsym(caller, "ncclAllReduce");
    return linked(NULL, 1, NULL, NULL) || opened(NULL, NULL, 2, 0, 0, NULL, NULL);
}
