/* The fake driver's graphs. They are only numbers, and a capture records nothing. */
#include "driver.h"

enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED };

static _Atomic uintptr_t graphs, captured;
static _Atomic bool is_invalidated;

int cuGraphCreate(uintptr_t *graph) { return *graph = ++graphs, OK; }
int cuGraphDestroy(void) { return OK; }
int cuGraphDebugDotPrint(uintptr_t graph, const char *path) {
    FILE *file = fopen(path, "w");
    if (!file) return INVALID_VALUE;
    fprintf(file, "digraph dot {\nsubgraph cluster_%zu {\nlabel=\"graph_%zu\" graph[style=\"dashed\"];\n}\n}\n", graph, graph);
    return fclose(file), OK;
}

int cuStreamBeginCapture_v2(void) {
    is_invalidated = false;
    captured = ++graphs;
    return OK;
}
int cuStreamEndCapture(stream *s, uintptr_t *graph) {
    return (void)s, *graph = atomic_exchange(&captured, 0), is_invalidated ? CAPTURE_INVALIDATED : OK;
}

#ifndef OLD_DRIVER
int cuCtxRecordEvent(context *c, event *e) {
    if (captured) return atomic_store(&is_invalidated, true), CAPTURE_UNSUPPORTED;
    return c == current() ? e->awaits_spinner = true, OK : INVALID_CONTEXT;
}
#endif
