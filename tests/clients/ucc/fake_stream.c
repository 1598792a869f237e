/* Preloaded, it gives libucc executors for CUDA streams on a machine without a GPU. They only make a stream wait. */
#define _GNU_SOURCE
#include "fake_stream.h"

#include <assert.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

enum { CUDA_STREAM = 0, FIELD_TASK_TYPES = 2, OK = 0, IN_PROGRESS = 1 };

typedef struct {
    uint64_t mask;
    int kind;
    uint64_t task_types;
} parameters;

/* libucc's own executors start with their kind too. */
typedef struct {
    int kind;
    fake_stream *stream;
    unsigned place;
} executor;

#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

int ucc_ee_executor_init(const parameters *given, executor **made) {
    if (given->kind != CUDA_STREAM) return NEXT(ucc_ee_executor_init)(given, made);
    assert(given->mask & FIELD_TASK_TYPES && given->task_types == 0);
    *made = calloc(1, sizeof **made);
    return OK;
}

int ucc_ee_executor_start(executor *e, void *stream) {
    if (e->kind != CUDA_STREAM) return NEXT(ucc_ee_executor_start)(e, stream);
    e->stream = stream;
    e->place = e->stream->queued++;
    return OK;
}

int ucc_ee_executor_status(const executor *e) {
    if (e->kind != CUDA_STREAM) return NEXT(ucc_ee_executor_status)(e);
    return e->place == e->stream->passed && e->place < e->stream->reachable ? OK : IN_PROGRESS;
}

int ucc_ee_executor_stop(executor *e) {
    if (e->kind != CUDA_STREAM) return NEXT(ucc_ee_executor_stop)(e);
    /* The real one would spin for ever. */
    assert(ucc_ee_executor_status(e) == OK);
    e->stream->passed++;
    e->stream = NULL;
    return OK;
}

int ucc_ee_executor_finalize(executor *e) {
    if (e->kind != CUDA_STREAM) return NEXT(ucc_ee_executor_finalize)(e);
    assert(!e->stream);
    free(e);
    return OK;
}
