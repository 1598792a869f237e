/* For LD_AUDIT. It follows the UCP calls that are looked up by name, which are putlane's and not libucc's, and says how
 * many keys each endpoint has had, and still has, when it is closed. */
#define _GNU_SOURCE
#include <assert.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#define MOST_KEYS 1024

/* An entry loses its key when that is destroyed, and its endpoint when that is closed. */
static struct {
    void *_Atomic endpoint, *_Atomic key;
} entries[MOST_KEYS];
static atomic_int used;

static int (*real_unpack)(void *, const void *, void **);
static void (*real_destroy)(void *);
static void *(*real_close)(void *, const void *);

static int unpack(void *endpoint, const void *packed, void **key) {
    int status = real_unpack(endpoint, packed, key), index = used++;
    assert(status == 0 && index < MOST_KEYS);
    entries[index].endpoint = endpoint;
    entries[index].key = *key;
    return status;
}

static void destroy(void *key) {
    for (int index = 0; index < used; index++)
        if (entries[index].key == key) entries[index].key = NULL;
    real_destroy(key);
}

static void *close_endpoint(void *endpoint, const void *params) {
    int unpacked = 0, left = 0;
    for (int index = 0; index < used; index++) {
        if (entries[index].endpoint != endpoint) continue;
        entries[index].endpoint = NULL;
        unpacked++;
        left += entries[index].key != NULL;
    }
    if (unpacked) dprintf(2, "an endpoint that had keys is closed with %d left\n", left);
    return real_close(endpoint, params);
}

unsigned la_version(unsigned version) { return version; }

unsigned la_objopen(struct link_map *map, Lmid_t space, uintptr_t *cookie) {
    (void)space, (void)cookie;
    return strstr(map->l_name, "libucp.so") ? LA_FLG_BINDTO : strstr(map->l_name, "putlane") ? LA_FLG_BINDFROM : 0;
}

uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *to, unsigned *flags, const char *name) {
    (void)index, (void)from, (void)to;
    void *real = (void *)symbol->st_value;
    if (!(*flags & LA_SYMB_DLSYM)) return symbol->st_value;
    if (!strcmp(name, "ucp_ep_rkey_unpack")) return real_unpack = real, (uintptr_t)unpack;
    if (!strcmp(name, "ucp_rkey_destroy")) return real_destroy = real, (uintptr_t)destroy;
    if (!strcmp(name, "ucp_ep_close_nbx")) return real_close = real, (uintptr_t)close_endpoint;
    return symbol->st_value;
}
