/* An NCCL that moves no data, for machines without a GPU. It prints each call that reaches it, under the NAME that it was
 * built with. All ranks of a job make the same communicators, and meet in PUTLANE_DIR to do so.
 *
 *   FAKE_NCCL_RELEASE  what ncclGetVersion says
 */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS, INVALID_ARGUMENT = 4, IN_PROGRESS = 7 };
typedef struct { char bytes[128]; } unique_id;
typedef struct { size_t size; unsigned magic, version; int blocking; } config;
/* While it `is_busy`, it answers that it is in progress. */
typedef struct communicator {
    int rank, ranks, is_blocking;
    _Atomic int is_busy, askers;
    struct communicator *child, **childs_handle;
} communicator;

static __thread int depth;
static __thread communicator *grouped;

int ncclGetVersion(int *release) { return *release = getenv("FAKE_NCCL_RELEASE") ? atoi(getenv("FAKE_NCCL_RELEASE")) : 22809, SUCCESS; }
int ncclCommCount(communicator *c, int *ranks) { return *ranks = c->ranks, SUCCESS; }
int ncclCommUserRank(communicator *c, int *rank) { return *rank = c->rank, SUCCESS; }
int ncclCommCuDevice(communicator *c, int *device) { return (void)c, *device = 0, SUCCESS; }
/* NCCL frees a finished job here, and so two threads must not ask at once. */
int ncclCommGetAsyncError(communicator *c, int *state) {
    if (atomic_fetch_add(&c->askers, 1)) abort();
    if (!c->is_blocking) usleep(500);
    atomic_fetch_sub(&c->askers, 1);
    return *state = c->is_busy ? IN_PROGRESS : SUCCESS, SUCCESS;
}
int ncclCommDestroy(communicator *c) { return free(c), SUCCESS; }
int ncclCommAbort(communicator *c) { return free(c), SUCCESS; }
/* The test ends what a non-blocking communicator has begun. */
void fake_finish(communicator *c) {
    if (c->child) *c->childs_handle = c->child;
    c->child = NULL, c->is_busy = 0;
}

static int make(communicator **out, int rank, int ranks, int is_blocking) {
    static int made;
    char path[4096];
    made++;
    for (int step = 0; step <= ranks; step++) {
        snprintf(path, sizeof path, "%s/made-%d-%d", getenv("PUTLANE_DIR"), made, step ? step - 1 : rank);
        if (!step) close(creat(path, 0600));
        while (access(path, F_OK)) usleep(1000);
    }
    *(*out = malloc(sizeof **out)) = (communicator){rank, ranks, is_blocking, !is_blocking, 0, NULL, NULL};
    return is_blocking ? SUCCESS : IN_PROGRESS;
}
int ncclCommInitRankConfig(communicator **out, int ranks, unique_id id, int rank, config *c) {
    return (void)id, rank < ranks ? make(out, rank, ranks, !c || c->blocking) : INVALID_ARGUMENT;
}
/* The child has the ranks in reverse. As in NCCL, a non-blocking parent gives its handle later, and yet returns success. */
int ncclCommSplit(communicator *c, int color, int key, communicator **out) {
    if (!c->is_blocking) c->childs_handle = out, *out = NULL, c->is_busy = 1;
    return (void)color, (void)key, make(c->is_blocking ? out : &c->child, c->ranks - 1 - c->rank, c->ranks, 1);
}

static int launch(communicator *c) {
    int state = SUCCESS;
    if (c && !c->is_blocking) c->is_busy = 1;
    /* As in NCCL, this goes through the loader, and so to any library in front. */
    if (c) ncclCommGetAsyncError(c, &state);
    return state;
}
static int run(const char *call, size_t count, communicator *c) {
    fprintf(stderr, "%s ran %s of %zu\n", NAME, call, count);
    return depth ? (grouped = c, SUCCESS) : launch(c);
}
int ncclGroupStart(void) { return depth++, SUCCESS; }
int ncclGroupEnd(void) {
    communicator *c = --depth ? NULL : grouped;
    return grouped = depth ? grouped : NULL, launch(c);
}
int ncclGroupSimulateEnd(void) { return depth--, grouped = NULL, SUCCESS; }
int ncclAllReduce(void *from, void *to, size_t count, int type, int operation, communicator *c) {
    return (void)from, (void)to, (void)type, (void)operation, run("all-reduce", count, c);
}
int ncclSend(void *from, size_t count, int type, int peer, communicator *c) {
    return (void)from, (void)type, (void)peer, run("send", count, c);
}
