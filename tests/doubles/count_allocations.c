/* Preloaded, it counts the allocations that putlane's own libraries ask for. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stddef.h>
#include <string.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static _Atomic unsigned long count;

unsigned long putlane_allocations(void) { return count; }

static void note(void *caller) {
    Dl_info info;
    if (!dladdr(caller, &info) || !info.dli_fname) return;
    if (strstr(info.dli_fname, "putlane.so") || strstr(info.dli_fname, "putlane-ompi.so")) count++;
}

void *malloc(size_t size) { return note(__builtin_return_address(0)), __libc_malloc(size); }
void *calloc(size_t n, size_t size) { return note(__builtin_return_address(0)), __libc_calloc(n, size); }
void *realloc(void *old, size_t size) { return note(__builtin_return_address(0)), __libc_realloc(old, size); }

int posix_memalign(void **out, size_t align, size_t size) {
    note(__builtin_return_address(0));
    return (*out = __libc_memalign(align, size)) ? 0 : ENOMEM;
}
