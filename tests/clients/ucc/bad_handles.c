/* Mistakes that every rank makes alike, and that one rank can see alone. None may harm the team. */
#include "scenarios.h"

#include <dlfcn.h>
#include <limits.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#define REFUSED(call) EXPECT(UCC_ERR_INVALID_PARAM, call)

static void still_works(void) {
    exchange e = plan(ALLTOALL, source, target, 1000);
    run_verified(&e);
}

void damaged_handles(void) {
    size_t page = sysconf(_SC_PAGESIZE), len = target->handle_len;
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    for (size_t at = 0; at < len; at++) {
        ucc_mem_map_mem_h cut_at_a_page_end = memcpy(pages + page - at, target->local, at);
        REFUSED(import(&cut_at_a_page_end));
        ucc_mem_map_mem_h block = copy_of(target->local, len);
        ((char *)block)[at] ^= 0x10;
        REFUSED(import(&block));
        /* All from here on is overwritten, first with zeros and then with junk. */
        memset((char *)block + at, 0, len - at);
        if (memcmp(block, target->local, len)) REFUSED(import(&block));
        for (size_t junk = at; junk < len; junk++) ((char *)block)[junk] = ~((char *)target->local)[junk];
        REFUSED(import(&block));
        free(block);
    }
    /* Once a handle has been imported, its bytes no longer matter. */
    memset(target->global[ranks - 1], 0x41, len);
    still_works();
    munmap(pages, 2 * page);
}

void null_arguments(void) {
    ucc_mem_map_t segments[2] = {{target->base, 64}, {source->base, 64}};
    ucc_mem_map_params_t one = {segments, 1}, two = {segments, 2}, none = {NULL, 1};
    ucc_mem_map_mem_h handle = NULL;
    size_t len = 77;
    for (ucc_mem_map_mode_t mode = 0; mode <= UCC_MEM_MAP_MODE_LAST; mode++) {
        REFUSED(ucc_mem_map(NULL, mode, &one, &len, &handle));
        REFUSED(ucc_mem_map(context, mode, NULL, &len, &handle));
        REFUSED(ucc_mem_map(context, mode, &one, NULL, &handle));
        REFUSED(ucc_mem_map(context, mode, &one, &len, NULL));
        if (mode != UCC_MEM_MAP_MODE_EXPORT) REFUSED(ucc_mem_map(context, mode, &one, &len, &handle));
    }
    REFUSED(ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT, &two, &len, &handle));
    REFUSED(ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT, &none, &len, &handle));
    REFUSED(export_range(NULL, 4096, &len, &handle));
    REFUSED(export_range(target->base, SIZE_MAX, &len, &handle));
    CHECK(handle == NULL && len == 77);
    REFUSED(ucc_mem_unmap(NULL));
    REFUSED(ucc_mem_unmap(&handle));
    OK(export_range(target->base, 0, &len, &handle));
    unmap(&handle);

    exchange e = plan(ALLTOALL, source, target, 8);
    ucc_coll_req_h request;
    REFUSED(ucc_collective_init(NULL, &request, team));
    REFUSED(ucc_collective_init(&e.args, NULL, team));
    REFUSED(ucc_collective_init(&e.args, &request, NULL));
    REFUSED(ucc_collective_post(NULL));
    REFUSED(ucc_collective_triggered_post(NULL, NULL));
    REFUSED(ucc_collective_finalize(NULL));
    REFUSED(ucc_context_progress(NULL));
    still_works();
}

void second_unmap(void) {
    ucc_mem_map_mem_h handles[2];
    size_t len;
    OK(export_range(target->base, 64, &len, &handles[0]));
    handles[1] = copy_of(handles[0], len);
    for (int which = 0; which < 2; which++) OK(import(&handles[which]));
    for (int which = 0; which < 2; which++) {
        ucc_mem_map_mem_h copied = handles[which];
        unmap(&handles[which]);
        REFUSED(ucc_mem_unmap(&handles[which]));
        REFUSED(ucc_mem_unmap(&copied));
    }
}

void destroyed_context(void) {
    ucc_context_h lasting = context;
    context = new_context();
    buffer *orphan = new_buffer(MALLOC, ROOM(8));
    OK(ucc_context_destroy(context));
    context = lasting;
    exchange e = plan(ALLTOALL, source, orphan, 8);
    REFUSED(run(&e.args));
    for (int peer = -1; peer < ranks; peer++) {
        ucc_mem_map_mem_h *handle = peer < 0 ? &orphan->local : &orphan->global[peer];
        REFUSED(ucc_mem_unmap(handle));
        free(*handle);
        *handle = NULL;
    }
    drop_buffer(orphan);
    still_works();
}

void bad_collectives(void) {
    /* 6000 bytes from each rank, for a mapping of 4096 bytes at the start of a longer buffer. */
    buffer short_one = *target, *small = new_buffer(target->kind, 4096);
    size_t len;
    OK(export_range(target->base, 4096, &len, &short_one.global[rank]));
    buffer junk = *target, rotated = *target;
    junk.global[ranks - 1] = copy_of(target->local, target->handle_len);
    rotated.global[rank] = target->global[(rank + 1) % ranks];
    exchange bad[] = {
        plan(ALLTOALL, source, &short_one, 6000), plan(ALLGATHER, source, &short_one, 6000),
        plan(ALLTOALL, source, &junk, 8),         plan(ALLTOALL, source, &rotated, 8),
        plan(ALLTOALL, source, target, 8),        plan(ALLTOALL, source, target, 8),
        plan(ALLTOALL, source, target, 8),        plan(ALLTOALL, source, target, 8),
        plan(ALLTOALL, source, target, 8),        plan(ALLTOALL, source, target, 8),
        plan(ALLGATHER, source, target, 8),
    };
    bad[4].args.src_memh.global_memh = small->global;
    bad[5].args.dst_memh.global_memh = NULL;
    bad[6].args.dst_memh.local_memh = target->local;
    bad[7].args.src.info.buffer = NULL;
    bad[8].args.src.info.count *= 2;
    bad[9].args.src.info = bad[9].args.dst.info;
    /* This one would go to libucc, which would follow the pointer. */
    bad[10].args.flags &= ~UCC_COLL_ARGS_FLAG_DST_MEMH_GLOBAL;
    for (size_t which = 0; which < COUNT(bad); which++) {
        prepare(&bad[which]);
        REFUSED(run(&bad[which].args));
        verify_untouched(&bad[which]);
    }
    free(junk.global[ranks - 1]);
    unmap(&short_one.global[rank]);
    drop_buffer(small);
    still_works();
}

void misused_requests(void) {
    exchange e = plan(ALLTOALL, source, target, 8);
    ucc_coll_req_h request = init(&e);
    ucc_ev_t event = {.ev_type = UCC_EVENT_COMPUTE_COMPLETE, .req = request};
    ucc_ee_h engine;
    OK(ucc_ee_create(team, &(ucc_ee_params_t){.ee_type = UCC_EE_CPU_THREAD}, &engine));
    REFUSED(ucc_collective_triggered_post(NULL, &event));
    if (rank == 0) {
        OK(ucc_collective_post(request));
        EXPECT(UCC_INPROGRESS, ucc_collective_test(request));
        REFUSED(ucc_collective_post(request));
        REFUSED(ucc_collective_triggered_post(engine, &event));
        REFUSED(ucc_collective_finalize(request));
    }
    barrier();
    if (rank != 0) OK(ucc_collective_post(request));
    OK(wait_for(request));
    verify(&e);
    REFUSED(ucc_collective_post(request));
    OK(ucc_collective_finalize(request));
    REFUSED(ucc_collective_finalize(request));
    REFUSED(ucc_collective_post(request));
    REFUSED(ucc_collective_triggered_post(engine, &event));
    OK(ucc_ee_destroy(engine));

    /* A request of libucc's outlives its handle. */
    e = plan(ALLGATHER, NULL, target, 8);
    e.args.flags &= ~UCC_COLL_ARGS_FLAG_DST_MEMH_GLOBAL;
    size_t len;
    OK(export_range(target->base, target->len, &len, &e.args.dst_memh.local_memh));
    request = init(&e);
    unmap(&e.args.dst_memh.local_memh);
    REFUSED(ucc_collective_post(request));
    OK(ucc_collective_finalize(request));
    still_works();
}

static void map_and_unmap(int times) {
    for (int time = 0; time < times; time++) {
        ucc_mem_map_mem_h exported, imported;
        size_t len;
        OK(export_range(target->base, 4096, &len, &exported));
        imported = copy_of(exported, len);
        OK(import(&imported));
        unmap(&exported);
        unmap(&imported);
    }
}

static void map_use_and_unmap(int times) {
    for (int time = 0; time < times && is_shimmed(); time++) {
        buffer *fresh = new_buffer(target->kind, ROOM(1000));
        exchange e = plan(ALLTOALL, source, fresh, 1000);
        run_verified(&e);
        drop_buffer(fresh);
    }
    barrier();
    progress_for(0.05);
}

/* Prints the least that the heap grows in a round of cycles. Queues reach their size once; a leak grows in each. */
void cycles(void) {
    void (*kinds[])(int) = {map_and_unmap, map_use_and_unmap};
    int times[] = {100000, 300};
    still_works();
    for (int kind = 0; kind < 2; kind++) {
        kinds[kind](50);
        long long least = LLONG_MAX;
        int files = entries_in("/proc/self/fd"), shared = mappings_named("memfd:");
        for (int round = 0; round < (kind ? 6 : 2); round++) {
            size_t heap = mallinfo2().uordblks;
            kinds[kind](times[kind]);
            long long growth = mallinfo2().uordblks - heap;
            least = growth < least ? growth : least;
        }
        /* The peer's last buffers are let go a little after it has revoked them, so either count may still include some. */
        double end = now() + 5;
        while (entries_in("/proc/self/fd") > files || mappings_named("memfd:") > shared) {
            CHECK(now() < end);
            progress_for(0.05);
        }
        barrier();
        printf("%d cycles grew the heap by %lld\n", times[kind], least);
    }
}

/* Needs count_allocations.so. */
void steady(void) {
    unsigned long (*allocations)(void) = dlsym(RTLD_DEFAULT, "putlane_allocations");
    CHECK(allocations);
    exchange all[] = {plan(ALLTOALL, source, target, 8), plan(ALLGATHER, source, target, 100000),
                      plan(ALLTOALL, source, target, LARGEST)};
    all[1].args.mask &= ~UCC_COLL_ARGS_FIELD_MEM_MAP_SRC_MEMH;
    for (size_t which = 0; which < COUNT(all); which++) {
        /* The last notices of the set-up are read by a later collective. */
        for (int round = 0; round < 3; round++) run_verified(&all[which]), progress_for(0.02);
        prepare(&all[which]);
        unsigned long before = allocations();
        for (int round = 0; round < 200; round++) OK(run(&all[which].args));
        CHECK(allocations() == before && before > 0);
        /* A peer that left now would cost a rank that is still counting the text of that news. */
        barrier();
        verify(&all[which]);
    }
}
