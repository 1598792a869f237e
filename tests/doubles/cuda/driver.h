/* What the parts of the fake CUDA driver share. */
#pragma once

#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 100, INVALID_DEVICE, INVALID_CONTEXT = 201 };
enum { NO_PEER_ACCESS = 217, NOT_READY = 600, FAULT = 700, NOT_SUPPORTED = 801 };
enum { HOST = 1, DEVICE, UNIFIED = 4 };
typedef uint64_t address;

typedef struct { uint64_t id; int device; } context;
typedef struct { int fd, is_private; } vmm_handle;
typedef struct { int pid, fd; size_t len; uint64_t inode; char padding[40]; } ipc_handle;
typedef struct allocation {
    struct allocation *next;
    address base;
    address alias; /* For registered memory that the GPU knows by another address. */
    char *shadow;
    size_t len;
    int fd;
    uint64_t id;
    context *owner; /* NULL for VMM and pools */
    int is_managed, is_pinned, is_private;
    int device;
    unsigned readers; /* For VMM, a bit for each GPU that has been granted access. */
} allocation;
typedef struct launch launch;
/* One piece of a stream's work: a copy, a store of `value`, a kernel, or a wait until `awaited` has done `value` pieces. */
typedef struct copy {
    struct copy *next;
    void *to;
    const void *from;
    size_t len;
    int is_slow, stores;
    uint64_t value;
    launch *kernel;
    struct stream *awaited;
} copy;
typedef struct stream {
    copy *first, *last;
    _Atomic uint64_t queued, done;
    uint64_t owner_id;
    context *owner;
    _Atomic int users; /* Itself until it is destroyed, and each event and wait that stands for its work. */
    _Atomic int fault; /* Of a kernel. It stays. */
    bool is_urgent;
    pthread_mutex_t mutex;
} stream;
/* `Area` in src/memory.rs has the same layout. */
typedef struct { address base; uint64_t len; char *bytes; bool leaves_gpu, has_atomics, loses_writes, is_watched; } area;
typedef struct { stream *on; uint64_t after; int queries; bool awaits_spinner; } event;

#pragma GCC visibility push(hidden)
extern _Atomic uint64_t next_id;
extern int is_initialised;
context *current(void);
const char *visible(void);
int is_device(int ordinal);
int is_faulty(void);
int refuses(const char *function);
int link_is(const char *kind);
allocation *find(address at);
int is_remote(address at);
char *reach_from(const context *c, address at, size_t len);
char *reach(address at, size_t len);
char *reach_any(address at, size_t len);
void free_all_of(const context *c);
char *state_of_module(address at, size_t len);
int advance(stream *s);
bool is_spinning(void), is_full(void);
int enqueue(stream *s, copy work);
/* Writes GPU memory at once, through its shadow, `unit` bytes at a time. */
void land(char *to, const char *from, size_t len, size_t unit);

/* src/entries.rs has these two, and calls `land` and `area_for_kernel`. The C files alone make a driver that refuses
 * every launch. */
__attribute__((weak)) launch *begin_launch(const void *function, const char *name, unsigned blocks, unsigned threads,
                                           const void *arguments);
__attribute__((weak)) int run_launch(launch *kernel);
#pragma GCC visibility pop
