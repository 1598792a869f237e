/* Buffers of every kind. The driver is opened at first use, so host cases run without one. */
#include <dlfcn.h>
#include <sys/mman.h>

#include "client.h"

#define VMM_GRANULE ((size_t)2 << 20)

int rank, ranks;

void fail(const char *condition, const char *file, int line) {
    fprintf(stderr, "rank %d: %s:%d: failed: %s\n", rank, file, line, condition);
    exit(1);
}

unprototyped driver_function(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *function;
    CHECK(driver && (function = dlsym(driver, name)));
    return function;
}

void start_gpu(void) {
    void *context;
    CU(cuInit, 0);
    CU(cuDevicePrimaryCtxRetain, &context, 0);
    CU(cuCtxSetCurrent, context);
}

static char *new_vmm(size_t len) {
    struct { int type, handle_types, location_type, device; uint64_t rest[2]; } properties = {1, 0, 1, 0, {0}};
    struct { int location_type, device, flags; } access = {1, 0, 3};
    uint64_t handle, zero = 0;
    char *at;
    len = (len / VMM_GRANULE + 1) * VMM_GRANULE;
    CU(cuMemCreate, &handle, len, &properties, zero);
    CU(cuMemAddressReserve, &at, len, zero, zero, zero);
    CU(cuMemMap, at, len, zero, handle, zero);
    CU(cuMemSetAccess, at, len, &access, zero + 1);
    return at;
}

buffer new_buffer(memory_kind kind, size_t len) {
    char *at = NULL;
    if (kind != HOST && kind != MAPPED) start_gpu();
    switch (kind) {
        case HOST: CHECK(at = malloc(len)); break;
        case PLAIN: CU(cuMemAlloc_v2, &at, len); break;
        case VMM: at = new_vmm(len); break;
        case POOL: CU(cuMemAllocAsync, &at, len, NULL); break;
        case MANAGED: CU(cuMemAllocManaged, &at, len, 1); break;
        case PINNED: CU(cuMemHostAlloc, &at, len, 0); break;
        case MAPPED: at = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); break;
    }
    CHECK(at != MAP_FAILED);
    return (buffer){at, kind};
}

static void copy(memory_kind kind, void *to, const void *from, size_t len) {
    if (kind == HOST || kind == MAPPED) return (void)memcpy(to, from, len);
    CU(cuMemcpy, to, from, len);
    CU(cuStreamSynchronize, NULL);
}

void store(buffer to, const void *from, size_t len) { copy(to.kind, to.at, from, len); }
void load(void *to, buffer from, size_t len) { copy(from.kind, to, from.at, len); }

buffer filled(memory_kind kind, const void *bytes, size_t len) {
    buffer made = new_buffer(kind, len);
    store(made, bytes, len);
    return made;
}

int holds(buffer actual, const void *expected, size_t len) {
    char *bytes = malloc(len);
    load(bytes, actual, len);
    int is_same = !memcmp(bytes, expected, len);
    free(bytes);
    return is_same;
}

uint64_t next_random(uint64_t *state) {
    uint64_t mixed = *state = *state * 6364136223846793005u + 1442695040888963407u;
    mixed = (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15u;
    return mixed ^ mixed >> 29;
}

char *pattern(uint64_t seed, size_t len) {
    uint64_t *words = malloc(len + 8);
    for (size_t index = 0; index <= len / 8; index++) words[index] = next_random(&seed);
    return (char *)words;
}
