/* The fake driver's streams and events, and the copies that they run. */
#include "driver.h"

static _Atomic size_t streamed_copies;
size_t fake_streamed_copies(void) { return streamed_copies; }
static stream *hold(stream *s) { return (void)atomic_fetch_add(&s->users, 1), s; }
static void let_go(stream *s) {
    if (s && !--s->users) free(s);
}

int enqueue(stream *s, copy work) {
    if (!current() || (s && s->owner && s->owner->id != s->owner_id)) return INVALID_CONTEXT;
    int is_copy = !work.kernel && !work.awaited;
    if (is_copy && !work.len) return OK;
    if (is_copy && (!work.to || (!work.from && !work.stores))) return INVALID_VALUE;
    if (!s) return land(work.to, work.from, work.len, 4), OK;
    streamed_copies += !work.awaited;
    copy *c = malloc(sizeof *c);
    *c = work;
    pthread_mutex_lock(&s->mutex);
    *(s->first ? &s->last->next : &s->first) = c;
    s->last = c;
    s->queued++;
    pthread_mutex_unlock(&s->mutex);
    return OK;
}

/* Does the stream's work up to this number, and returns whether it got that far. */
static int run(stream *s, uint64_t until) {
    /* Two streams may wait for each other's earlier work. */
    if (s->done >= until) return 1;
    pthread_mutex_lock(&s->mutex);
    for (; s->done < until; s->done++) {
        copy *c = s->first;
        int status = c->kernel ? (is_full() ? NOT_READY : run_launch(c->kernel)) : c->awaited && !run(c->awaited, c->value) ? NOT_READY : OK;
        if (status == NOT_READY) break;
        if (status) s->fault = status;
        if (c->is_slow) usleep(2400);
        if (c->stores) land(c->to, (char *)&c->value, 8, 8);
        else if (c->len) land(c->to, c->from, c->len, 4);
        s->first = c->next;
        let_go(c->awaited), free(c);
    }
    int is_done = s->done >= until;
    pthread_mutex_unlock(&s->mutex);
    return is_done;
}

static stream *_Atomic live_streams[256];
static void note_stream(stream *old, stream *new) {
    for (int i = 0; i < 256; i++)
        if (atomic_compare_exchange_strong(&live_streams[i], &(stream *){old}, new)) return;
}
int cuStreamCreate(stream **out) {
    *(*out = malloc(sizeof **out)) = (stream){.users = 1, .owner = current(), .owner_id = current() ? current()->id : 0, .mutex = PTHREAD_MUTEX_INITIALIZER};
    return note_stream(NULL, *out), OK;
}
int cuStreamCreateWithPriority(stream **out) { return cuStreamCreate(out), (*out)->is_urgent = true, OK; }
static int is_stale(const stream *s) { return s->owner && s->owner->id != s->owner_id; }
/* The real driver may crash on a stream that has gone with its context. */
int advance(stream *s) {
    if (s && is_stale(s)) abort();
    return !s ? OK : run(s, s->queued) ? s->fault : NOT_READY;
}
int cuStreamSynchronize(stream *s) {
    int status;
    while ((status = advance(s)) == NOT_READY) sched_yield();
    return status;
}
int cuStreamQuery(stream *s) { return is_faulty() ? FAULT : advance(s); }
int cuStreamIsCapturing(stream *s, int *status) { return (void)s, *status = 0, OK; }
int cuStreamGetCaptureInfo_v2(stream *s, int *status) { return cuStreamIsCapturing(s, status); }
int cuCtxSynchronize(void) {
    for (int i = 0; i < 256; i++) {
        stream *s = live_streams[i];
        if (s && s->owner == current() && !is_stale(s)) cuStreamSynchronize(s);
    }
    return OK;
}
int cuStreamDestroy_v2(stream *s) {
    return is_faulty() ? OK : cuStreamSynchronize(s), note_stream(s, NULL), let_go(s), OK;
}
int cuEventCreate(event **out) { return *out = calloc(1, sizeof **out), OK; }
int cuEventDestroy_v2(event *e) { return let_go(e->on), free(e), OK; }
int cuEventRecord(event *e, stream *s) { return let_go(e->on), *e = (event){hold(s), s->queued, 0, false}, OK; }
int cuEventQuery(event *e) {
    if (e->awaits_spinner) return is_spinning() ? NOT_READY : OK;
    return is_faulty() ? FAULT : !e->on || (e->queries++ && run(e->on, e->after)) ? OK : NOT_READY;
}
int cuStreamWaitEvent(stream *s, event *e) {
    return !s ? INVALID_VALUE : !e->on || e->on == s ? OK : enqueue(s, (copy){.awaited = hold(e->on), .value = e->after});
}

/* A copy into GPU memory at `to`, which the CPU reaches at `shadow`. */
static int write_gpu(stream *s, address to, void *shadow, const void *from, size_t len) {
    if (is_remote(to) && link_is("lossy")) len = 0;
    return enqueue(s, (copy){.to = shadow, .from = from, .len = len, .is_slow = is_remote(to) && link_is("slow")});
}
int cuMemcpyAsync(address to, address from, size_t len, stream *s) {
    if (s && refuses(__func__)) return FAULT;
    return write_gpu(s, to, reach_any(to, len), reach_any(from, len), len);
}
int cuMemcpy(address to, address from, size_t len) { return cuMemcpyAsync(to, from, len, NULL); }
int cuMemcpyHtoDAsync_v2(address to, const void *from, size_t len, stream *s) {
    return write_gpu(s, to, reach(to, len), from, len);
}
int cuMemcpyDtoHAsync_v2(void *to, address from, size_t len, stream *s) {
    return enqueue(s, (copy){.to = to, .from = reach(from, len), .len = len});
}
int cuMemcpyDtoDAsync_v2(address to, address from, size_t len, stream *s) {
    return write_gpu(s, to, reach(to, len), reach(from, len), len);
}

int cuStreamWriteValue64_v2(stream *s, address to, uint64_t value, unsigned flags) {
    if (!s || flags || to % 8 || refuses(__func__)) return NOT_SUPPORTED;
    return enqueue(s, (copy){.to = reach(to, 8), .len = 8, .stores = 1, .value = value});
}

int cuMemsetD8Async(address to, unsigned char value, size_t len) {
    char *bytes = reach(to, len) ? reach(to, len) : state_of_module(to, len);
    return bytes ? (memset(bytes, value, len), OK) : INVALID_VALUE;
}

typedef struct { size_t x, y; int type; char *host; address device; void *array; size_t pitch; } plane;
typedef struct { plane from, to; size_t width, height; } copy_2d;
static char *row_of(const plane *p, size_t row, size_t len) {
    address at = p->device + row * p->pitch;
    if (p->type == HOST) return p->host + row * p->pitch;
    return p->type == DEVICE ? reach(at, len) : p->type == UNIFIED ? reach_any(at, len) : NULL;
}
int cuMemcpy2DAsync_v2(const copy_2d *c, stream *s) {
    int overlaps = c->height > 1 && (c->to.pitch < c->width || c->from.pitch < c->width);
    int status = overlaps || refuses(__func__) ? INVALID_VALUE : OK;
    for (size_t row = 0; !status && row < c->height; row++)
        status = enqueue(s, (copy){.to = row_of(&c->to, row, c->width), .from = row_of(&c->from, row, c->width), .len = c->width});
    return status;
}
