/* The fake driver's memory: its kinds, who can reach it, and how it is shared. */
#include "driver.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static allocation *allocations;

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

char *reach_from(const context *c, address at, size_t len) {
    allocation *a = find(at);
    if (!a || a->alias || len > a->len - (at - a->base) || (a->owner && a->owner != c)) return NULL;
    if (!a->owner && c && !a->is_pinned && a->device != c->device && !(a->readers >> c->device & 1)) return NULL;
    return a->shadow + (at - a->base);
}
char *reach(address at, size_t len) { return reach_from(current(), at, len); }

/* Where an adapter can pin the pages of a GPU address. NULL for any other. */
char *fake_pages_of(address at) {
    allocation *a = find(at);
    return a && !a->is_pinned ? a->shadow + (at - a->base) : NULL;
}

/* An address in a call that takes both kinds. Such a call also finds its way to another GPU's context. */
char *reach_any(address at, size_t len) {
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

/* As in the real driver, addresses are reserved in whole granules, which they share with no other mapping. */
enum { GRANULE = 2 << 20 };
static size_t whole_granules(size_t len) { return (len + GRANULE - 1) / GRANULE * GRANULE; }

int cuMemAddressReserve(address *out, size_t len) {
    len = whole_granules(len);
    char *room = len ? mmap(NULL, len + GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) : MAP_FAILED;
    if (room == MAP_FAILED) return OUT_OF_MEMORY;
    char *base = (char *)whole_granules((size_t)room);
    munmap(room, base - room), munmap(base + len, room + GRANULE - base);
    return *out = (address)base, OK;
}
int cuMemAddressFree(address base, size_t len) { return munmap((void *)base, whole_granules(len)) ? INVALID_VALUE : OK; }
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
void free_all_of(const context *c) {
    for (;;) {
        pthread_mutex_lock(&mutex);
        allocation *a = allocations;
        while (a && a->owner != c) a = a->next;
        pthread_mutex_unlock(&mutex);
        if (!a) return;
        a->fd < 0 ? cuMemUnmap(a->base) : cuMemFree_v2(a->base);
    }
}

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
    pthread_mutex_lock(&mutex);
    for (allocation *a = allocations; a; a = a->next) bytes += a->fd < 0 ? a->len : 0;
    pthread_mutex_unlock(&mutex);
    return bytes;
}
/* Registered memory stays the caller's, so it has no file and no second mapping. */
static _Atomic size_t bytes_pinned;
size_t fake_bytes_pinned(void) { return bytes_pinned; }
int cuMemHostRegister_v2(char *base, size_t len) {
    if (!current()) return INVALID_CONTEXT;
    if (refuses(__func__)) return OUT_OF_MEMORY;
    bytes_pinned += len;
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
