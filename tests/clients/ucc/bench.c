/* bench KIND... times putlane beside libucc in the same processes, which must have putlane loaded. SIZES may
 * list four other lengths of a block, the longest last.
 *
 * libucc is called through its own entry points, with no handles, so it runs its default two-sided algorithms.
 * Batches of the two alternate. A figure is the median over batches of the slowest rank's time, from init to
 * finalize. Every batch has new data, which is verified.
 */
#include "buffers.h"

#include <dlfcn.h>

#define BATCHES 11
#define BATCH_SECONDS 0.01

#define CALLS(X) \
    X(ucc_collective_init) X(ucc_collective_post) X(ucc_collective_finalize) X(ucc_context_progress) X(ucc_mem_map) \
    X(ucc_mem_unmap)
#define FIELD(name) __typeof__(name) *name;
#define FIND(name) .name = dlsym(library, #name),

typedef struct { CALLS(FIELD) } calls;

static calls find(void *library) { return (calls){CALLS(FIND)}; }

static double slowest(double seconds) {
    double all[MAX_RANKS];
    gather(&seconds, all, sizeof seconds);
    for (int peer = 0; peer < ranks; peer++) seconds = all[peer] > seconds ? all[peer] : seconds;
    return seconds;
}

static void run_through(const calls *c, exchange *e) {
    ucc_coll_req_h request;
    OK(c->ucc_collective_init(&e->args, &request, team));
    OK(c->ucc_collective_post(request));
    while (ucc_collective_test(request) == UCC_INPROGRESS) c->ucc_context_progress(context);
    OK(ucc_collective_test(request));
    OK(c->ucc_collective_finalize(request));
}

static double time_collective(const calls *c, exchange *e, int times) {
    prepare(e);
    barrier();
    double start = now();
    for (int time = 0; time < times; time++) run_through(c, e);
    double seconds = (now() - start) / times;
    verify(e);
    return slowest(seconds);
}

/* Export, a copy of the handle, and import. The unmaps are not timed. */
static double time_mapping(const calls *c, exchange *e, int times) {
    enum { LIVE = 16 };
    ucc_mem_map_params_t params = {&(ucc_mem_map_t){e->to->base, e->block}, 1};
    ucc_mem_map_mem_h handles[LIVE][2];
    double seconds = 0;
    times = 1 + times / LIVE;
    for (int time = 0; time < times; time++) {
        double start = now();
        for (int index = 0; index < LIVE; index++) {
            size_t len;
            OK(c->ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT, &params, &len, &handles[index][0]));
            handles[index][1] = copy_of(handles[index][0], len);
            OK(c->ucc_mem_map(context, UCC_MEM_MAP_MODE_IMPORT, &params, &len, &handles[index][1]));
        }
        seconds += now() - start;
        for (int index = 0; index < 2 * LIVE; index++) OK(c->ucc_mem_unmap(&handles[index / 2][index % 2]));
    }
    return slowest(seconds / times / LIVE);
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static void compare(const char *kind, const char *name, double measure(const calls *, exchange *, int), exchange e) {
    calls both[] = {find(dlopen("libucc.so.1", RTLD_LAZY)), find(RTLD_DEFAULT)};
    exchange exchanges[] = {e, e};
    drop_handles(&exchanges[0].args);
    double seconds[2][BATCHES];
    int times[2];
    for (int side = 0; side < 2; side++) {
        measure(&both[side], &exchanges[side], 2);
        times[side] = 2 + BATCH_SECONDS / measure(&both[side], &exchanges[side], 4);
    }
    for (int batch = 0; batch < BATCHES; batch++)
        for (int side = 0; side < 2; side++) seconds[side][batch] = measure(&both[side], &exchanges[side], times[side]);
    for (int side = 0; side < 2; side++) qsort(seconds[side], BATCHES, sizeof(double), ascending);
    double stock = seconds[0][BATCHES / 2] * 1e6, ours = seconds[1][BATCHES / 2] * 1e6;
    if (rank == 0) printf("%-10s %-13s %9zu %10.2f %10.2f %7.2fx\n", kind, name, e.block, stock, ours, stock / ours);
}

int main(int count, char **kinds) {
    size_t blocks[] = {8, 64 << 10, 1 << 20, 16 << 20};
    if (getenv("SIZES")) CHECK(sscanf(getenv("SIZES"), "%zu %zu %zu %zu", blocks, blocks + 1, blocks + 2, blocks + 3) == 4);
    CHECK(is_shimmed());
    for (int word = 1; word < count; word++) kind_named(kinds[word]);
    start_job(UCC_THREAD_SINGLE);
    if (rank == 0) printf("%d ranks, UCC %s\n", ranks, ucc_get_version_string());
    if (rank == 0) printf("%-10s %-13s %9s %10s %10s %8s\n", "memory", "call", "B a peer", "stock us", "ours us", "speed");
    for (int word = 1; word < count; word++) {
        memory_kind kind = kind_named(kinds[word]);
        size_t len = ROOM(blocks[COUNT(blocks) - 1]);
        buffer *from = new_buffer(kind, len), *to = new_buffer(kind, len);
        for (int gathers = 0; gathers <= (kind >= GPU); gathers++)
            for (size_t index = 0; index < COUNT(blocks); index++) {
                exchange e = plan(gathers ? UCC_COLL_TYPE_ALLGATHER : UCC_COLL_TYPE_ALLTOALL, from, to, blocks[index]);
                /* Every rank's blocks start on a cache line. */
                move_by(&e, (e.offset + 63) / 64 * 64 - e.offset);
                compare(kinds[word], gathers ? "allgather" : "alltoall", time_collective, e);
            }
        compare(kinds[word], "export+import", time_mapping, plan(UCC_COLL_TYPE_ALLTOALL, from, to, 1 << 20));
        drop_buffer(from);
        drop_buffer(to);
    }
    end_job();
}
