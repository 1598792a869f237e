/* The CUDA driver and putlane are found at run time, so that one program runs with and without them. */
#include "buffers.h"

#include <dlfcn.h>
#include <putlane/ucc.h>
#include <unistd.h>

#define SHIM(name) ((__typeof__(name) *)dlsym(RTLD_DEFAULT, #name))
/* Every argument that we pass is an integer or a pointer. */
#define CU(name, ...) EXPECT(0, ((int (*)())driver(#name))(__VA_ARGS__))

static const size_t VMM_GRANULE = 2 << 20;

static void *driver(const char *name) {
    static void *library;
    if (!library) {
        void *primary;
        CHECK((library = dlopen("libcuda.so.1", RTLD_LAZY)));
        CU(cuInit, 0);
        CU(cuDevicePrimaryCtxRetain, &primary, 0);
        CU(cuCtxPushCurrent_v2, primary);
    }
    CHECK(dlsym(library, name));
    return dlsym(library, name);
}

memory_kind kind_named(const char *name) {
    const char *names[] = {"malloc", "shareable", "gpu", "gpu-vmm", "gpu-managed"};
    memory_kind kind = 0;
    while (strcmp(names[kind], name)) CHECK(++kind < COUNT(names));
    /* UCC looks for a CUDA context when it makes its own. */
    if (kind >= GPU) driver("cuInit");
    return kind;
}

bool is_shimmed(void) { return SHIM(putlane_ucc_alloc) && !getenv("PUTLANE_DISABLE"); }

static size_t granules(size_t len) { return (len + VMM_GRANULE - 1) / VMM_GRANULE * VMM_GRANULE; }

static char *allocate_vmm(size_t len) {
    /* Pinned, exportable as a descriptor, on device 0; then read and write access from there. */
    int properties[8] = {1, 1, 1, 0}, access[3] = {1, 0, 3};
    uint64_t handle, none = 0;
    char *memory;
    CU(cuMemCreate, &handle, len, properties, none);
    CU(cuMemAddressReserve, &memory, len, none, none, none);
    CU(cuMemMap, memory, len, none, handle, none);
    CU(cuMemSetAccess, memory, len, access, (size_t)1);
    CU(cuMemRelease, handle);
    return memory;
}

char *allocate(memory_kind kind, size_t len) {
    void *memory = NULL;
    switch (kind) {
    case MALLOC: memory = malloc(len); break;
    case SHAREABLE: OK(SHIM(putlane_ucc_alloc)(len, &memory)); break;
    case GPU: CU(cuMemAlloc_v2, &memory, len); break;
    case GPU_VMM: memory = allocate_vmm(granules(len)); break;
    case GPU_MANAGED: CU(cuMemAllocManaged, &memory, len, 1); break;
    }
    CHECK(memory);
    return memory;
}

void release(memory_kind kind, char *memory, size_t len) {
    switch (kind) {
    case MALLOC: free(memory); break;
    case SHAREABLE: OK(SHIM(putlane_ucc_free)(memory)); break;
    case GPU:
    case GPU_MANAGED: CU(cuMemFree_v2, memory); break;
    case GPU_VMM:
        CU(cuMemUnmap, memory, granules(len));
        CU(cuMemAddressFree, memory, granules(len));
    }
}

void store(memory_kind kind, char *to, const void *from, size_t len) {
    if (kind < GPU) return (void)memcpy(to, from, len);
    CU(cuMemcpyHtoDAsync_v2, to, from, len, NULL);
    CU(cuStreamSynchronize, NULL);
}

void load(memory_kind kind, void *to, const char *from, size_t len) {
    if (kind < GPU) return (void)memcpy(to, from, len);
    CU(cuMemcpyDtoHAsync_v2, to, from, len, NULL);
    CU(cuStreamSynchronize, NULL);
}

size_t free_gpu_bytes(void) {
    size_t free_bytes, total;
    CU(cuMemGetInfo_v2, &free_bytes, &total);
    return free_bytes;
}

void *new_stream(void) {
    const unsigned non_blocking = 1;
    void *stream;
    CU(cuStreamCreate, &stream, non_blocking);
    return stream;
}

static void doze(void *unused) { (void)unused, usleep(20000); }

void pause_stream(void *stream) { CU(cuLaunchHostFunc, stream, doze, NULL); }

void copy_on(void *stream, char *to, const char *from, size_t len) { CU(cuMemcpyDtoDAsync_v2, to, from, len, stream); }

void wait_for_stream(void *stream) { CU(cuStreamSynchronize, stream); }
