/* Each kind of memory. The CUDA driver is opened at run time, so that this builds without the toolkit. */
#include <dlfcn.h>

#include "client.h"

int is_gpu, is_fake_gpu, is_private;
void *stream;
static void *driver, *copies;

typedef int driver_call(uintptr_t, uintptr_t, uintptr_t, uintptr_t);
static int call(const char *name, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d) {
    driver_call *function = (driver_call *)dlsym(driver, name);
    REQUIRE(function);
    return function(a, b, c, d);
}
#define CALL(name, a, b, c, d, ...) call(name, (uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d))
#define CU(...) REQUIRE(CALL(__VA_ARGS__, 0, 0, 0, 0, 0) == 0)

static void start_context(void) {
    void *context;
    CU("cuDevicePrimaryCtxRetain", &context);
    CU("cuCtxSetCurrent", context);
    CU("cuStreamCreate", &stream, 1);
    CU("cuStreamCreate", &copies, 1);
}

void reset_context(void) {
    CU("cuDevicePrimaryCtxReset_v2");
    start_context();
}

int is_known_to_the_driver(const char *memory) {
    uint64_t id;
    enum { BUFFER_ID = 7 };
    return CALL("cuPointerGetAttribute", &id, BUFFER_ID, memory, 0, 0) == 0;
}

void choose_memory(const char *kind) {
    is_gpu = !strcmp(kind, "gpu") || !strcmp(kind, "cudaMalloc");
    is_private = !strcmp(kind, "malloc") || !strcmp(kind, "cudaMalloc");
    REQUIRE(is_gpu || is_private || !strcmp(kind, "shareable"));
    if (!is_gpu) return;
    char name[64];
    REQUIRE((driver = dlopen("libcuda.so.1", RTLD_NOW)));
    CU("cuInit");
    start_context();
    CU("cuDeviceGetName", name, sizeof name);
    is_fake_gpu = !strcmp(name, "fake GPU");
}

char *allocate(size_t size) {
    void *memory = NULL;
    if (!is_private) OK(is_gpu ? putlane_alloc_gpu(0, size, &memory) : putlane_alloc_host(size, &memory));
    else if (!is_gpu) REQUIRE((memory = calloc(1, size)));
    else CU("cuMemAlloc_v2", &memory, size), fill(memory, 0, size);
    return memory;
}

void release(char *memory) {
    if (!is_private) OK(putlane_free(memory));
    else if (is_gpu) CU("cuMemFree_v2", memory);
    else free(memory);
}

void write_to(char *memory, const void *bytes, size_t size) {
    if (is_gpu) CU("cuMemcpyHtoDAsync_v2", memory, bytes, size, copies), CU("cuStreamSynchronize", copies);
    else memcpy(memory, bytes, size);
}

void read_from(const char *memory, void *bytes, size_t size) {
    if (is_gpu) CU("cuMemcpyDtoHAsync_v2", bytes, memory, size, copies), CU("cuStreamSynchronize", copies);
    else memcpy(bytes, memory, size);
}

uint64_t word_at(const char *memory) {
    uint64_t word;
    read_from(memory, &word, sizeof word);
    return word;
}

void *pattern(unsigned seed, size_t size) {
    uint64_t *words = malloc(size + 8);
    REQUIRE(words);
    for (size_t at = 0; at * 8 < size; at++)
        words[at] = seed ? (at + 1 + ((uint64_t)seed << 32) + seed) * 0x9E3779B97F4A7C15u : 0;
    return words;
}

void fill(char *memory, unsigned seed, size_t size) {
    void *bytes = pattern(seed, size);
    if (size) write_to(memory, bytes, size);
    free(bytes);
}

int holds(const char *memory, unsigned seed, size_t size) {
    void *expected = pattern(seed, size), *found = malloc(size + 1);
    if (size) read_from(memory, found, size);
    int is_same = !memcmp(found, expected, size);
    free(expected), free(found);
    return is_same;
}

void copy_on_stream(char *to, const char *from, size_t size) { CU("cuMemcpyDtoDAsync_v2", to, from, size, stream); }
int is_stream_idle(void) { return CALL("cuStreamQuery", stream, 0, 0, 0, 0) == 0; }
void await_stream(void) { CU("cuStreamSynchronize", stream); }
void begin_capture(void) { CU("cuStreamBeginCapture_v2", stream); }

void end_capture_and_launch(void) {
    void *graph, *executable;
    CU("cuStreamEndCapture", stream, &graph);
    CU("cuGraphInstantiateWithFlags", &executable, graph);
    CU("cuGraphLaunch", executable, stream);
}

/* cudaFree holds the context's lock until every stream is idle. */
void wait_for_the_context(void) {
    void *memory;
    CU("cuMemAlloc_v2", &memory, 4 * MIB);
    CU("cuMemFree_v2", memory);
}
