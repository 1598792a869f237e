/* Correct programs, which must get the same data with and without putlane. */
#include "scenarios.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

void sizes(void) {
    size_t blocks[] = {1, 8, 2048, 2049, 4096, 65537, LARGEST};
    for (size_t index = 0; index < COUNT(blocks); index++) {
        exchange all[] = {
            plan(ALLTOALL, source, target, blocks[index]),  plan(ALLGATHER, source, target, blocks[index]),
            plan(ALLGATHER, NULL, target, blocks[index]),   plan(ALLTOALL, source, target, blocks[index]),
            plan(ALLTOALL, source, target, blocks[index]),
        };
        /* The source may have no handle, or a local one. The export may stand in the array's own slot. */
        all[3].args.mask &= ~UCC_COLL_ARGS_FIELD_MEM_MAP_SRC_MEMH;
        ucc_mem_map_mem_h with_export[MAX_RANKS];
        memcpy(with_export, target->global, sizeof with_export);
        with_export[rank] = target->local;
        all[4].args.dst_memh.global_memh = with_export;
        all[4].args.flags &= ~UCC_COLL_ARGS_FLAG_SRC_MEMH_GLOBAL;
        all[4].args.src_memh.local_memh = source->local;
        all[4].args.src.info.mem_type = all[4].args.dst.info.mem_type = UCC_MEMORY_TYPE_UNKNOWN;
        for (size_t which = 0; which < COUNT(all); which++) run_verified(&all[which]);
    }
}

/* Every other rank has called rank 0 before it first looks. */
void large_team(void) {
    exchange e = plan(ALLTOALL, source, target, 1000);
    ucc_coll_req_h request = post(&e);
    if (rank == 0) nanosleep(&(struct timespec){.tv_sec = 1}, NULL);
    OK(finish(request));
    verify(&e);
}

/* What would show that putlane is at work: a longer handle, its threads, its sockets and its segments. */
void footprint(void) {
    warmed_up(target, 70000);
    int files = access(getenv("PUTLANE_DIR"), F_OK) ? 0 : entries_in(getenv("PUTLANE_DIR"));
    printf("rank %d has a footprint of %zu bytes a handle, %d threads, %d files in PUTLANE_DIR and %d segments\n", rank,
           target->handle_len, entries_in("/proc/self/task"), files, mappings_named("memfd:putlane"));
    barrier();
}

void datatypes(void) {
    struct { ucc_datatype_t type; size_t size; } all[] = {
        {UCC_DT_INT8, 1},     {UCC_DT_INT16, 2},           {UCC_DT_INT32, 4},            {UCC_DT_INT64, 8},
        {UCC_DT_INT128, 16},  {UCC_DT_UINT16, 2},          {UCC_DT_UINT32, 4},           {UCC_DT_UINT64, 8},
        {UCC_DT_UINT128, 16}, {UCC_DT_FLOAT16, 2},         {UCC_DT_FLOAT32, 4},          {UCC_DT_FLOAT64, 8},
        {UCC_DT_BFLOAT16, 2}, {UCC_DT_FLOAT32_COMPLEX, 8}, {UCC_DT_FLOAT64_COMPLEX, 16}, {UCC_DT_FLOAT128, 16},
        {UCC_DT_FLOAT128_COMPLEX, 32},
    };
    for (size_t index = 0; index < COUNT(all); index++) {
        exchange e = plan(ALLTOALL, source, target, 96);
        e.args.src.info.datatype = e.args.dst.info.datatype = all[index].type;
        e.args.src.info.count = e.args.dst.info.count /= all[index].size;
        run_verified(&e);
    }
}

void persistent(void) {
    exchange all[] = {plan(ALLTOALL, source, target, 8), plan(ALLTOALL, source, target, 70000),
                      plan(ALLGATHER, source, target, 70000)};
    for (size_t which = 0; which < COUNT(all); which++) {
        all[which].args.flags |= UCC_COLL_ARGS_FLAG_PERSISTENT;
        ucc_coll_req_h request = init(&all[which]);
        for (int round = 0; round < 4; round++) {
            prepare(&all[which]);
            OK(ucc_collective_post(request));
            OK(wait_for(request));
            verify(&all[which]);
        }
        OK(ucc_collective_finalize(request));
    }
}

typedef struct {
    exchange e;
    ucc_coll_req_h request;
    int calls;
} watched;

static void on_done(void *data, ucc_status_t status) {
    watched *w = data;
    OK(status);
    OK(ucc_collective_test(w->request));
    verify(&w->e);
    OK(ucc_collective_finalize(w->request));
    w->calls++;
}

void callbacks(void) {
    watched w = {.e = plan(ALLTOALL, source, target, 5000)};
    w.e.args.mask |= UCC_COLL_ARGS_FIELD_CB;
    w.e.args.cb = (ucc_coll_callback_t){on_done, &w};
    w.e.args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT;
    w.e.args.timeout = 50;
    w.request = init(&w.e);
    OK(ucc_collective_post(w.request));
    while (!w.calls) progress_for(0);
    progress_for(0.002);
    CHECK(w.calls == 1);
}

/* Two teams share the mappings, with more collectives in flight than a connection's window, and libucc's between. */
void in_flight(void) {
    enum { MANY = 150 };
    ucc_team_h first = team, second = new_team(UCC_COLLECTIVE_POST_ORDERED);
    exchange all[MANY];
    ucc_coll_req_h requests[MANY];
    size_t used = 0;
    for (int index = 0; index < MANY; index++) {
        size_t block = index % 50 == 49 ? 100000 : index % 7 ? 40 : 3000;
        all[index] = plan(index % 3 ? ALLTOALL : ALLGATHER, source, target, block);
        move_by(&all[index], used);
        used += ROOM(block);
        if (index % 10 == 5) drop_handles(&all[index].args);
        team = index % 4 ? first : second;
        requests[index] = post(&all[index]);
    }
    for (int index = MANY - 1; index >= 0; index--) OK(finish(requests[index]));
    for (int index = 0; index < MANY; index++) verify(&all[index]);
    team = first;
    destroy_team(second);
}

/* The others post long before rank 0 does, whose buffer must stay its own until then. */
void late_poster(void) {
    size_t blocks[] = {8, 100000};
    for (size_t index = 0; index < COUNT(blocks); index++) {
        exchange e = plan(ALLTOALL, source, target, blocks[index]);
        run_verified(&e);
        ucc_coll_req_h request = init(&e);
        barrier();
        if (rank == 0) {
            progress_for(0.05);
            verify_untouched(&e);
        }
        OK(ucc_collective_post(request));
        OK(finish(request));
        verify(&e);
    }
}

static void use_local_handles(ucc_coll_args_t *args) {
    drop_handles(args);
    args->mask |= UCC_COLL_ARGS_FIELD_MEM_MAP_SRC_MEMH | UCC_COLL_ARGS_FIELD_MEM_MAP_DST_MEMH;
    args->src_memh.local_memh = source->local;
    args->dst_memh.local_memh = target->local;
}

/* An alltoall's blocks, as an alltoallv. */
static ucc_coll_args_t as_alltoallv(const exchange *e, uint64_t *counts, uint64_t *from, uint64_t *to) {
    ucc_coll_args_t args = e->args;
    for (int peer = 0; peer < ranks; peer++) counts[peer] = e->block, from[peer] = to[peer] = peer * e->block;
    args.coll_type = UCC_COLL_TYPE_ALLTOALLV;
    args.flags |= UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT;
    args.src.info_v = (ucc_coll_buffer_info_v_t){args.src.info.buffer, counts, from, UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
    args.dst.info_v = (ucc_coll_buffer_info_v_t){args.dst.info.buffer, counts, to, UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
    return args;
}

/* None of these runs as puts. */
void forwarded(void) {
    exchange local = plan(ALLGATHER, source, target, 64), tagged = plan(ALLGATHER, source, target, 64);
    exchange flagged = plan(ALLTOALL, source, target, 64), empty = plan(ALLTOALL, source, target, 0);
    use_local_handles(&local.args);
    tagged.args.mask |= UCC_COLL_ARGS_FIELD_TAG;
    tagged.args.tag = 7;
    drop_handles(&flagged.args);
    ucc_coll_args_t before = local.args;
    exchange *all[] = {&local, &tagged, &flagged, &empty};
    for (size_t which = 0; which < COUNT(all); which++) run_verified(all[which]);
    CHECK(memcmp(&before, &local.args, sizeof before) == 0);

    exchange e = plan(ALLTOALL, source, target, 3000);
    uint64_t counts[MAX_RANKS], from[MAX_RANKS], to[MAX_RANKS];
    ucc_coll_args_t alltoallv = as_alltoallv(&e, counts, from, to);
    prepare(&e);
    OK(run(&alltoallv));
    verify(&e);

    exchange in_place = plan(ALLTOALL, NULL, target, 64);
    if (ranks > 1) EXPECT(UCC_ERR_NOT_SUPPORTED, run(&in_place.args));

    ucc_team_h ordered = team;
    team = new_team(UCC_COLLECTIVE_INIT_AND_POST_UNORDERED);
    run_verified(&e);
    destroy_team(team);
    team = ordered;
}

/* Needs UCC_TL_UCP_TUNE=alltoallv:0-inf:@onesided, with which libucc puts through its own handles. */
void onesided_alltoallv(void) {
    exchange e = plan(ALLTOALL, source, target, 3000);
    move_by(&e, 16 * (ranks - rank));
    uint64_t counts[MAX_RANKS], from[MAX_RANKS], to[MAX_RANKS];
    ucc_coll_args_t args = as_alltoallv(&e, counts, from, to);
    /* Here the displacements are those in each peer's buffer, and the array needs no flag. */
    for (int peer = 0; peer < ranks; peer++) to[peer] = rank * e.block;
    args.flags &= ~(UCC_COLL_ARGS_FLAG_SRC_MEMH_GLOBAL | UCC_COLL_ARGS_FLAG_DST_MEMH_GLOBAL);
    args.src_memh.local_memh = source->local;
    args.mask |= UCC_COLL_ARGS_FIELD_GLOBAL_WORK_BUFFER;
    args.global_work_buffer = memset(target->base, 0, 16);
    prepare(&e);
    barrier();
    OK(run(&args));
    /* libucc can report the end before a peer's block has landed. */
    OK(run(&(ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_BARRIER}));
    progress_for(0.05);
    verify(&e);
}

/* A handle that is exported again for offload replaces the first. Only libucc uses it. */
void offload(void) {
    buffer b = {.kind = MALLOC, .base = target->base};
    OK(export_range(b.base, target->len, &b.handle_len, &b.local));
    OK(ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT_OFFLOAD, &(ucc_mem_map_params_t){0}, &b.handle_len, &b.local));
    char *all = malloc(b.handle_len * ranks);
    gather(b.local, all, b.handle_len);
    for (int peer = 0; peer < ranks; peer++) {
        b.global[peer] = copy_of(all + peer * b.handle_len, b.handle_len);
        OK(import(&b.global[peer]));
    }
    exchange e = plan(ALLTOALL, source, &b, 3000);
    run_verified(&e);
    for (int peer = 0; peer < ranks; peer++) unmap(&b.global[peer]);
    unmap(&b.local);
    free(all);
}

static atomic_bool must_stop;

static void *make_progress(void *unused) {
    while (!must_stop) progress_for(0);
    return unused;
}

/* Another thread makes all the progress. */
void threads(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, make_progress, NULL) == 0);
    for (int round = 0; round < 100; round++) {
        exchange e = plan(ALLTOALL, source, target, round % 2 ? 8 : 20000);
        ucc_coll_req_h request = post(&e);
        while (*(_Atomic int *)&request->status == UCC_INPROGRESS) sched_yield();
        OK(finish(request));
        verify(&e);
    }
    must_stop = true;
    CHECK(pthread_join(thread, NULL) == 0);
}
