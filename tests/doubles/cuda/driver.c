/* A CUDA driver for machines without a GPU, and for injecting faults.
 *
 * Device memory is a memfd mapped twice: without access at its device address, so that the CPU faults on it,
 * and writable for the copies here. Copies run late, only once their event has been queried twice or their
 * stream is waited for. Where the real driver would take the lock of another context, and could deadlock, this one
 * fails. Pool memory differs only in its attributes, and the CPU can reach managed memory.
 *
 *   FAKE_CUDA_MPS          reports MPS, and runs putlane's copy kernel
 *   FAKE_CUDA_DEVICES      the GPUs that this process sees, as the digits of their numbers on the machine; "0" if unset
 *   FAKE_CUDA_LINK         joins them by `nvlink`, or by one that is `refused`, `lossy` (writes vanish) or `slow` (a copy
 *                          waits for a time slice); by PCI if unset
 *   FAKE_CUDA_GEFORCE      reports no GPUDirect RDMA
 *   FAKE_CUDA_DMA_BUF      reports DMA-BUF, for which peer_memory.c has the calls
 *   FAKE_CUDA_EXCLUSIVE    reports the exclusive compute mode
 *   FAKE_CUDA_NO_IMPORT    refuses the memory of any process but the parent
 *   FAKE_CUDA_FAULT        fails all work outside the primary context
 *   FAKE_CUDA_HOST_ALIAS   gives registered host memory another address on the GPU, and kernels fault on the CPU's
 *   FAKE_CUDA_WATCH        prints each value that the word at this offset of any GPU allocation takes. A copy lands four
 *                          bytes at a time, and only a store or an addition lands whole.
 *   FAKE_CUDA_REFUSE       names one function that fails, of those that ask `refuses`
 */
#include "driver.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static allocation *allocations;
static _Atomic uint64_t next_id = 2;
static context primaries[10] = {{1, 0}};
static int is_initialised, is_primary_active, is_spoiled;
static __thread context *stack[16];
static __thread int depth;

static context *current(void) { return depth ? stack[depth - 1] : NULL; }
int is_faulty(void) { return getenv("FAKE_CUDA_FAULT") && current() != &primaries[current() ? current()->device : 0]; }
int refuses(const char *function) {
    const char *name = getenv("FAKE_CUDA_REFUSE");
    return name && !strcmp(name, function);
}

static const char *visible(void) { return getenv("FAKE_CUDA_DEVICES") ? getenv("FAKE_CUDA_DEVICES") : "0"; }
static int is_device(int ordinal) { return ordinal >= 0 && ordinal < (int)strlen(visible()); }
int link_is(const char *kind) { return getenv("FAKE_CUDA_LINK") && !strcmp(getenv("FAKE_CUDA_LINK"), kind); }

/* A file's permission bits name the GPU that holds it, so that any process can tell. -1 if that is hidden here. */
static int device_of(int fd) {
    struct stat status;
    const char *found = fstat(fd, &status) ? NULL : strchr(visible(), '0' + (status.st_mode & 077));
    return found ? found - visible() : -1;
}

allocation *find(address at) {
    pthread_mutex_lock(&mutex);
    allocation *a = allocations;
    while (a && at - a->base >= a->len) a = a->next;
    pthread_mutex_unlock(&mutex);
    return a;
}

int is_remote(address at) {
    allocation *a = find(at);
    return a && !a->is_pinned && current() && a->device != current()->device;
}

char *reach(address at, size_t len) {
    allocation *a = find(at);
    if (!a || a->alias || len > a->len - (at - a->base) || (a->owner && a->owner != current())) return NULL;
    if (!a->owner && is_remote(at) && !(a->readers >> current()->device & 1)) return NULL;
    return a->shadow + (at - a->base);
}

/* Where an adapter can pin the pages of a GPU address. NULL for any other. */
char *fake_pages_of(address at) {
    allocation *a = find(at);
    return a && !a->is_pinned ? a->shadow + (at - a->base) : NULL;
}

/* An address in a call that takes both kinds. Such a call also finds its way to another GPU's context. */
static char *reach_any(address at, size_t len) {
    allocation *a = find(at);
    if (a && a->owner && is_remote(at)) return a->shadow + (at - a->base);
    return a && !a->alias ? reach(at, len) : (char *)at;
}

static int new_file(size_t len, int device) {
    int fd = is_device(device) ? memfd_create("fake-gpu", MFD_CLOEXEC) : -1;
    return fd >= 0 && !ftruncate(fd, len) && !fchmod(fd, 0600 | (visible()[device] - '0')) ? fd : -1;
}

static int add(allocation new) {
    allocation *a = malloc(sizeof *a);
    pthread_mutex_lock(&mutex);
    *a = new;
    a->next = allocations, a->id = next_id++;
    allocations = a;
    pthread_mutex_unlock(&mutex);
    return OK;
}

static int map(address base, size_t len, int fd, context *owner) {
    char *shadow = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shadow == MAP_FAILED) return OUT_OF_MEMORY;
    return add((allocation){.base = base, .shadow = shadow, .len = len, .fd = fd, .owner = owner, .device = device_of(fd)});
}

/* The watched word, if a write to these bytes of a shadow touches it. */
static uint64_t *watched_in(const char *to, size_t len) {
    const char *offset = getenv("FAKE_CUDA_WATCH");
    if (!offset) return NULL;
    char *found = NULL;
    pthread_mutex_lock(&mutex);
    for (allocation *a = allocations; a && !found; a = a->next) {
        char *word = a->shadow + atol(offset);
        if (!a->is_pinned && word + 8 <= a->shadow + a->len && word < to + len && to < word + 8) found = word;
    }
    pthread_mutex_unlock(&mutex);
    return (uint64_t *)found;
}

void land(char *to, const char *from, size_t len, size_t unit) {
    uint64_t *word = watched_in(to, len);
    if (!word) unit = len;
    for (size_t at = 0; at < len; at += unit) {
        uint64_t before = word ? *word : 0;
        memcpy(to + at, from + at, unit < len - at ? unit : len - at);
        if (word && *word != before) fprintf(stderr, "the watched word holds %llu\n", (unsigned long long)*word);
    }
}

void add_to(char *word, uint64_t value) {
    if (watched_in(word, 8)) land(word, (char *)&(uint64_t){*(uint64_t *)word + value}, 8, 8);
    else atomic_fetch_add((_Atomic uint64_t *)word, value);
}

static _Atomic size_t streamed_copies;
size_t fake_streamed_copies(void) { return streamed_copies; }
int enqueue(stream *s, copy work) {
    if (!current() || (s && s->owner && s->owner->id != s->owner_id)) return INVALID_CONTEXT;
    if (!work.len) return OK;
    if (!work.to || (!work.from && !work.stores)) return INVALID_VALUE;
    if (!s) return land(work.to, work.from, work.len, 4), OK;
    streamed_copies++;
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
    pthread_mutex_lock(&s->mutex);
    for (; s->done < until; s->done++) {
        copy *c = s->first;
        if (c->word && *c->word < c->value) {
            if (!*c->has_ended) break;
            is_spoiled = 1;
        }
        if (c->is_slow) usleep(2400);
        if (c->adds && !is_spoiled) add_to(c->to, c->value);
        else if (c->stores && (c->is_by_driver || !is_spoiled)) land(c->to, (char *)&c->value, 8, 8);
        else if (!c->word && !c->stores) land(c->to, c->from, c->len, 4);
        s->first = c->next;
        free(c);
    }
    int is_done = s->done >= until;
    pthread_mutex_unlock(&s->mutex);
    return is_done;
}

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : (is_initialised = 1, OK); }
int cuGetErrorName(int code, const char **name) { return *name = code == FAULT ? "FAKE_FAULT" : "FAKE_ERROR", OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, is_device(ordinal) ? OK : INVALID_DEVICE; }
int cuDriverGetVersion(int *version) { return *version = 12000, 0; }
int cuDeviceGetCount(int *count) {
    return refuses(__func__) ? NO_DEVICE : is_initialised ? (*count = strlen(visible()), OK) : NOT_INITIALIZED;
}
int cuDeviceGetName(char *name, int len) { return snprintf(name, len, "fake GPU"), OK; }
int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, visible()[device], 16), OK; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return cuDeviceGetUuid(uuid, device); }
int cuDeviceGetAttribute(int *value, int which) {
    if (which == 124) return *value = !!getenv("FAKE_CUDA_DMA_BUF"), OK;
    if (which == 20) return *value = getenv("FAKE_CUDA_EXCLUSIVE") ? 3 : 0, OK;
    return *value = which == 133 ? !!getenv("FAKE_CUDA_MPS") : which == 116 && !getenv("FAKE_CUDA_GEFORCE"), OK;
}
int cuDeviceGetP2PAttribute(int *value, int which) { return *value = which == 3 && link_is("nvlink"), OK; }
int cuThreadExchangeStreamCaptureMode(void) { return OK; }

int cuDevicePrimaryCtxRetain(context **out, int device) {
    if (!is_device(device)) return INVALID_DEVICE;
    if (!primaries[device].id) primaries[device] = (context){next_id++, device};
    return *out = &primaries[device], is_primary_active = 1, OK;
}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return *flags = 0, *active = is_primary_active, device ? INVALID_DEVICE : OK;
}
int cuCtxGetCurrent(context **out) { return *out = current(), is_initialised ? OK : NOT_INITIALIZED; }
int cuCtxSetCurrent(context *c) { return depth += !depth, stack[depth - 1] = c, OK; }
int cuCtxGetDevice(int *device) { return current() ? (*device = current()->device, OK) : INVALID_CONTEXT; }
int cuCtxPushCurrent_v2(context *c) { return c && c->id ? (stack[depth++] = c, OK) : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(context **out) {
    if (out) *out = current();
    return depth ? (depth--, OK) : INVALID_CONTEXT;
}
static void free_all_of(const context *c);
int cuCtxDestroy_v2(context *c) { return free_all_of(c), c->id = 0, OK; }
int cuCtxGetId(context *c, uint64_t *id) { return (*id = c->id) ? OK : INVALID_CONTEXT; }
int cuCtxSetLimit(void) { return OK; }
static _Atomic int contexts_made;
int fake_contexts_made(void) { return contexts_made; }
int cuCtxCreate_v2(context **out, unsigned flags, int device) {
    if (flags || refuses(__func__)) return INVALID_DEVICE;
    contexts_made++;
    *(*out = malloc(sizeof **out)) = (context){next_id++, device};
    return cuCtxPushCurrent_v2(*out);
}

static stream *_Atomic live_streams[256];
static void note_stream(stream *old, stream *new) {
    for (int i = 0; i < 256; i++)
        if (atomic_compare_exchange_strong(&live_streams[i], &(stream *){old}, new)) return;
}
int cuStreamCreate(stream **out) {
    *(*out = malloc(sizeof **out)) = (stream){.owner = current(), .owner_id = current() ? current()->id : 0, .mutex = PTHREAD_MUTEX_INITIALIZER};
    return note_stream(NULL, *out), OK;
}
int cuStreamCreateWithPriority(stream **out) { return cuStreamCreate(out); }
static int is_stale(const stream *s) { return s->owner && s->owner->id != s->owner_id; }
/* The real driver may crash on a stream that has gone with its context. */
static int advance(stream *s) {
    if (s && is_stale(s)) abort();
    return s && !run(s, s->queued) ? NOT_READY : OK;
}
int cuStreamSynchronize(stream *s) {
    while (advance(s)) sched_yield();
    return OK;
}
int cuStreamQuery(stream *s) { return is_faulty() ? FAULT : advance(s); }
int cuStreamIsCapturing(stream *s, int *status) { return (void)s, *status = 0, OK; }
int cuCtxSynchronize(void) {
    for (int i = 0; i < 256; i++) {
        stream *s = live_streams[i];
        if (s && s->owner == current() && !is_stale(s)) cuStreamSynchronize(s);
    }
    return OK;
}
int cuStreamDestroy_v2(stream *s) {
    return is_faulty() ? OK : cuStreamSynchronize(s), note_stream(s, NULL), free(s), OK;
}
int cuEventCreate(event **out) { return *out = calloc(1, sizeof **out), OK; }
int cuEventDestroy_v2(event *e) { return free(e), OK; }
int cuEventRecord(event *e, stream *s) { return *e = (event){s, s->queued, 0}, OK; }
int cuEventQuery(event *e) { return is_faulty() ? FAULT : e->queries++ ? (run(e->on, e->after), OK) : NOT_READY; }

int cuMemAddressReserve(address *out, size_t len) {
    void *base = mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *out = (address)base, base == MAP_FAILED ? OUT_OF_MEMORY : OK;
}
int cuMemAddressFree(address base, size_t len) { return munmap((void *)base, len) ? INVALID_VALUE : OK; }
int cuMemMap(address base, size_t len, size_t offset, vmm_handle *h) {
    return offset ? INVALID_VALUE : map(base, len, fcntl(h->fd, F_DUPFD_CLOEXEC, 0), NULL);
}
/* A location is its type and then its GPU. */
int cuMemSetAccess(address base, size_t len, const int *location) {
    allocation *a = find(base);
    if (!a || len > a->len) return INVALID_VALUE;
    if (location[1] != a->device && link_is("refused")) return NO_PEER_ACCESS;
    return a->readers |= 1u << location[1], OK;
}
int cuMemGetAccess(uint64_t *flags, const int *location, address at) {
    allocation *a = find(at);
    return a && a->readers ? (*flags = a->readers >> location[1] & 1 ? 3 : 0, OK) : INVALID_VALUE;
}

/* While unmaps are held, they behave as if they waited for a kernel of the application's. */
static _Atomic int are_unmaps_held, held_unmaps;
void fake_hold_unmaps(void) { are_unmaps_held = 1; }
void fake_release_unmaps(void) { are_unmaps_held = 0; }
int fake_held_unmaps(void) { return held_unmaps; }
int cuMemUnmap(address base) {
    if (are_unmaps_held) {
        for (held_unmaps++; are_unmaps_held;) usleep(1000);
        held_unmaps--;
    }
    pthread_mutex_lock(&mutex);
    allocation **link = &allocations;
    while (*link && (*link)->base != base) link = &(*link)->next;
    allocation *a = *link;
    if (a) *link = a->next;
    pthread_mutex_unlock(&mutex);
    if (a && a->fd >= 0) munmap(a->shadow, a->len), close(a->fd);
    return a ? (free(a), OK) : INVALID_VALUE;
}

static int new_handle(vmm_handle **out, int fd) {
    return fd < 0 ? INVALID_VALUE : (*(*out = malloc(sizeof **out)) = (vmm_handle){.fd = fd}, OK);
}
int cuMemCreate(vmm_handle **out, size_t len, const int *words) { return new_handle(out, new_file(len, words[3])); }
/* Makes an allocation one that was created with no handle type, as NCCL's signals are. */
void fake_forbid_export(address at) { find(at)->is_private = 1; }
int cuMemGetAllocationPropertiesFromHandle(int *words, vmm_handle *h) {
    return memcpy(words, (int[]){1, !h->is_private, 1, 0}, 16), OK;
}
int cuMemRelease(vmm_handle *h) { return close(h->fd), free(h), OK; }
int cuMemExportToShareableHandle(int *fd, vmm_handle *h) {
    return h->is_private ? INVALID_VALUE : (*fd = dup(h->fd)) < 0 ? OUT_OF_MEMORY : OK;
}
int cuMemRetainAllocationHandle(vmm_handle **out, address at) {
    allocation *a = find(at);
    int status = a && !a->owner ? new_handle(out, dup(a->fd)) : INVALID_VALUE;
    return status ? status : ((*out)->is_private = a->is_private, OK);
}
int cuMemImportFromShareableHandle(vmm_handle **out, intptr_t fd) {
    return getenv("FAKE_CUDA_NO_IMPORT") || device_of(fd) < 0 ? INVALID_DEVICE : new_handle(out, dup(fd));
}

static int map_legacy(address *out, size_t len, int fd) {
    if (!current()) return INVALID_CONTEXT;
    return fd < 0 || cuMemAddressReserve(out, len) ? OUT_OF_MEMORY : map(*out, len, fd, current());
}
int cuMemAlloc_v2(address *out, size_t len) {
    return current() ? map_legacy(out, len, new_file(len, current()->device)) : INVALID_CONTEXT;
}
int cuMemFree_v2(address base) {
    allocation *a = find(base);
    size_t len = a ? a->len : 0;
    return cuMemUnmap(base) ? INVALID_VALUE : cuMemAddressFree(base, len);
}
static int open_to_cpu(address base) {
    allocation *a = find(base);
    return mmap((void *)base, a->len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, a->fd, 0) == MAP_FAILED ? OUT_OF_MEMORY : OK;
}
int cuMemAllocManaged(address *out, size_t len) {
    int status = cuMemAlloc_v2(out, len);
    return status ? status : (find(*out)->is_managed = 1, open_to_cpu(*out));
}
int cuMemAllocAsync(address *out, size_t len) {
    int status = cuMemAlloc_v2(out, len);
    return status ? status : (find(*out)->owner = NULL, OK);
}
static void free_all_of(const context *c) {
    for (;;) {
        pthread_mutex_lock(&mutex);
        allocation *a = allocations;
        while (a && a->owner != c) a = a->next;
        pthread_mutex_unlock(&mutex);
        if (!a) return;
        a->fd < 0 ? cuMemUnmap(a->base) : cuMemFree_v2(a->base);
    }
}
int cuDevicePrimaryCtxReset_v2(void) { return free_all_of(primaries), primaries->id = next_id++, OK; }
/* A process id and a descriptor are used again after a free, and mean another file in another PID namespace. */
static uint64_t inode_of(int fd) {
    struct stat status;
    return fstat(fd, &status) ? 0 : status.st_ino;
}
int cuIpcGetMemHandle(ipc_handle *out, address base) {
    allocation *a = find(base);
    return a && a->owner ? (*out = (ipc_handle){getpid(), a->fd, a->len, inode_of(a->fd), {0}}, OK) : INVALID_VALUE;
}
int cuIpcOpenMemHandle_v2(address *out, ipc_handle h) {
    if (h.pid == getpid()) return INVALID_CONTEXT;
    if (getenv("FAKE_CUDA_NO_IMPORT") && h.pid != getppid()) return INVALID_DEVICE;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", h.pid, h.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC), device = device_of(fd);
    if (fd >= 0 && inode_of(fd) != h.inode) return close(fd), INVALID_VALUE;
    if (device < 0 || (link_is("refused") && current() && device != current()->device)) return close(fd), NO_PEER_ACCESS;
    return map_legacy(out, h.len, fd);
}
int cuIpcCloseMemHandle(address base) { return cuMemFree_v2(base); }

int cuMemHostAlloc(void **out, size_t len) {
    address base = 0;
    int status = refuses(__func__) ? OUT_OF_MEMORY : cuMemAlloc_v2(&base, len);
    return status ? status : (find(base)->is_pinned = 1, *out = (void *)base, open_to_cpu(base));
}
int cuMemFreeHost(address base) { return cuMemFree_v2(base); }
size_t fake_registered_bytes(void) {
    size_t bytes = 0;
    for (allocation *a = allocations; a; a = a->next) bytes += a->fd < 0 ? a->len : 0;
    return bytes;
}
/* Registered memory stays the caller's, so it has no file and no second mapping. */
int cuMemHostRegister_v2(char *base, size_t len) {
    if (!current()) return INVALID_CONTEXT;
    if (refuses(__func__)) return OUT_OF_MEMORY;
    allocation new = {.base = (address)base, .shadow = base, .len = len, .fd = -1, .owner = current(), .is_pinned = 1};
    if (getenv("FAKE_CUDA_HOST_ALIAS")) {
        allocation on_gpu = new;
        if (cuMemAddressReserve(&on_gpu.base, len) || add(on_gpu)) return OUT_OF_MEMORY;
        new.alias = on_gpu.base;
    }
    return add(new);
}
int cuMemHostUnregister(address base) {
    allocation *a = find(base);
    if (a && a->alias) cuMemFree_v2(a->alias);
    return cuMemUnmap(base);
}
int cuMemHostGetDevicePointer_v2(address *out, address at, unsigned flags) {
    allocation *a = find(at);
    if (!current()) return INVALID_CONTEXT;
    return a && a->is_pinned && !flags ? (*out = a->alias ? a->alias + (at - a->base) : at, OK) : INVALID_VALUE;
}

int cuMemGetAddressRange_v2(address *base, size_t *len, address at) {
    allocation *a = find(at);
    return a ? (*base = a->base, *len = a->len, OK) : INVALID_VALUE;
}
static _Atomic int pointer_queries;
int fake_pointer_queries(void) { return pointer_queries; }
int cuPointerGetAttributes(unsigned count, const int *which, void **values, address at) {
    pointer_queries++;
    if (!is_initialised) return NOT_INITIALIZED;
    allocation *a = find(at);
    for (unsigned i = 0; a && i < count; i++) switch (which[i]) {
        case 1: *(context **)values[i] = a->owner; break;
        case 2: *(unsigned *)values[i] = a->is_pinned ? HOST : DEVICE; break;
        case 7: *(uint64_t *)values[i] = a->id; break;
        case 8: *(unsigned *)values[i] = a->is_managed; break;
        case 9: *(int *)values[i] = a->device; break;
        case 10: *(int *)values[i] = a->owner != NULL; break;
        case 11: *(address *)values[i] = a->base; break;
        case 12: *(size_t *)values[i] = a->len; break;
        default: return INVALID_VALUE;
    }
    return OK;
}
int cuPointerGetAttribute(void *value, int which, address at) {
    return find(at) ? cuPointerGetAttributes(1, &which, &value, at) : INVALID_VALUE;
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
    return enqueue(s, (copy){.to = reach(to, 8), .len = 8, .stores = 1, .is_by_driver = 1, .value = value});
}

int cuMemsetD8Async(address to, unsigned char value, size_t len) {
    if (to == (address)&is_spoiled) return memset(&is_spoiled, value, len), OK;
    return reach(to, len) ? (memset(reach(to, len), value, len), OK) : INVALID_VALUE;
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

/* Open MPI's components load only if these exist. */
#define UNSUPPORTED(name) int name(void) { return NOT_SUPPORTED; }
UNSUPPORTED(cuDeviceCanAccessPeer)
UNSUPPORTED(cuDeviceGetPCIBusId)
UNSUPPORTED(cuEventSynchronize)
UNSUPPORTED(cuIpcGetEventHandle)
UNSUPPORTED(cuIpcOpenEventHandle)
UNSUPPORTED(cuIpcOpenMemHandle)
UNSUPPORTED(cuMemPoolGetAccess)
UNSUPPORTED(cuPointerSetAttribute)
UNSUPPORTED(cuStreamWaitEvent)
