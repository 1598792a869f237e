/* The fake CUDA driver's imitations of putlane's kernels. */
#include "driver.h"

/* Like the real kernel, it faults on host memory that is not pinned. */
typedef struct { address to, from; int32_t to_stride, from_stride; uint32_t len, rows; } strided_run;
static int copy_runs(const strided_run *runs, unsigned count, stream *s) {
    int status = reach((address)runs, count * sizeof *runs) ? OK : FAULT;
    for (const strided_run *r = runs; !status && r < runs + count; r++)
        for (int64_t row = 0; !status && row < r->rows; row++)
            status = cuMemcpyDtoDAsync_v2(r->to + row * r->to_stride, r->from + row * r->from_stride, r->len, s);
    return status;
}

static int store(stream *s, address at, uint64_t value, int adds) {
    return at ? enqueue(s, (copy){.to = reach(at, 8), .len = 8, .stores = 1, .adds = adds, .value = value}) : OK;
}
static int window_put(stream *s, uint64_t **a) {
    if (*a[2] && ((*a[0] | *a[1] | *a[2]) % 16 || cuMemcpyDtoDAsync_v2(*a[0], *a[1], *a[2], s))) return FAULT;
    /* PCI carries no atomic writes between GPUs. */
    if (*a[5] && is_remote(*a[3]) && !link_is("nvlink")) return FAULT;
    return store(s, *a[3], *a[4], *a[5] != 0);
}
static int window_wait(stream *s, uint64_t **a) {
    void *word = reach(*a[1], 8), *has_ended = reach(*a[3], 8);
    copy wait = {.to = word, .from = has_ended, .len = 8, .value = *a[2], .word = word, .has_ended = has_ended};
    return store(s, *a[0], *a[2], 0) || enqueue(s, wait) ? FAULT : OK;
}

/* Serves the orders that are there, and leaves at once. */
typedef struct { _Atomic uint64_t orders[256][2], served[16], ended_launch; } board;
static int serve_copies(board *b, uint64_t launch) {
    uint64_t number = 0;
    for (int worker = 0; worker < 16; worker++) number += b->served[worker];
    for (;; b->served[number++ % 16]++) {
        uint64_t first = b->orders[number % 256][0], second = b->orders[number % 256][1], lap = (number / 256 + 1) % 16;
        if (first >> 60 != lap || second >> 60 != lap) break;
        size_t len = (first >> 48 & 0xfff) << 12 | (second >> 48 & 0xfff);
        address to = first & 0xfffffffffff8, from = second << 16 >> 16;
        /* The fence within one GPU would not order a write that leaves it. */
        if (first & 1 && (is_remote(to) || (find(to) && find(to)->is_pinned))) return FAULT;
        if (first & 2 && !reach(to, 8)) return FAULT;
        uint64_t value = first >> 48 << 60 | second << 4 >> 4;
        if ((first & 6) == 6) land(reach(to, 8), (char *)&value, 8, 8);
        else if (first & 2) add_to(reach(to, 8), value);
        else if ((to | from) % 16 || cuMemcpyDtoDAsync_v2(to, from, len, NULL)) return FAULT;
    }
    b->ended_launch = launch;
    return OK;
}

int cuLaunchKernel(void *function, unsigned columns, unsigned rows, unsigned layers, unsigned x, unsigned y,
                   unsigned z, unsigned shared, stream *s, void **arguments) {
    if (!function || !s || !columns || shared || refuses(__func__)) return INVALID_VALUE;
    if (strstr(function, "putlane_put") == function) return window_put(s, (uint64_t **)arguments);
    if (strstr(function, "putlane_wait") == function) return window_wait(s, (uint64_t **)arguments);
    if (strstr(function, "putlane_copy_runs") == function) return copy_runs(*(void **)arguments[0], columns, s);
    if (strstr(function, "putlane_serve_copies") != function || columns * rows != 16 || layers * x * y * z != 512)
        return INVALID_VALUE;
    return is_faulty() ? OK : serve_copies(*(board **)arguments[0], *(uint64_t *)arguments[2]);
}

int cuModuleLoadData(const void **module, const char *source) {
    if (strstr(source, "is_spoiled")) is_spoiled = 0;
    return *module = source, refuses(__func__) ? NOT_SUPPORTED : OK;
}
int cuModuleUnload(void) { return OK; }
int cuModuleGetGlobal_v2(int **word) { return *word = &is_spoiled, OK; }
/* A function is its name in the source. */
int cuModuleGetFunction(const char **function, const char *module, const char *name) {
    return (*function = strstr(module, name)) ? OK : INVALID_VALUE;
}
