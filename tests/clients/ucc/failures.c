/* Trouble on one rank, of which every rank must learn. Rank 0 is the cause. */
#include "scenarios.h"

#include <unistd.h>

/* The first time the team has no connections yet. Rank 0 makes no progress after its error. */
void one_rank_refuses(void) {
    renew_team();
    for (int time = 0; time < 2; time++) {
        exchange e = plan(ALLTOALL, source, target, 1000);
        if (rank == 0) move_by(&e, target->len);
        FAILS(run(&e.args));
        recover();
    }
}

void unequal_sizes(void) {
    size_t blocks[] = {8, 5000};
    for (size_t index = 0; index < COUNT(blocks); index++) {
        exchange e = plan(ALLTOALL, source, target, blocks[index] * (rank == 0 ? 2 : 1));
        FAILS(run(&e.args));
        recover();
    }
}

void different_orders(void) {
    exchange all[] = {warmed_up(target, 5000), plan(ALLTOALL, source, target, 5000)};
    move_by(&all[1], ROOM(5000));
    ucc_coll_req_h requests[] = {init(&all[0]), init(&all[1])};
    int first = rank == 0;
    OK(ucc_collective_post(requests[first]));
    FAILS(finish(requests[first]));
    FAILS(ucc_collective_post(requests[!first]));
    OK(ucc_collective_finalize(requests[!first]));
    recover();
}

/* Rank 0 maps the same memory anew, and the others keep its old handle. */
void stale_import(void) {
    buffer *b = new_buffer(target->kind, ROOM(5000));
    if (rank == 0) {
        unmap(&b->local);
        unmap(&b->global[0]);
        OK(export_range(b->base, b->len, &b->handle_len, &b->global[0]));
    }
    exchange e = plan(ALLTOALL, source, b, 5000);
    FAILS(run(&e.args));
    /* A rank that has yet to fail would find freed GPU memory, and stage its block. */
    barrier();
    drop_buffer(b);
    recover();
}

/* Rank 0 unmaps and does nothing more. The others learn of it before they post, or while they wait. */
void unmapped_by_owner(void) {
    for (int posts_first = 0; posts_first < 2; posts_first++) {
        buffer *b = new_buffer(target->kind, ROOM(5000));
        exchange e = warmed_up(b, 5000);
        e.args.flags |= UCC_COLL_ARGS_FLAG_PERSISTENT;
        ucc_coll_req_h request = init(&e);
        if (rank != 0 && posts_first) OK(ucc_collective_post(request));
        barrier();
        if (rank == 0) unmap(&b->local);
        barrier();
        if (rank != 0 && posts_first) {
            FAILS(wait_for(request));
        } else {
            progress_for(0.05);
            FAILS(ucc_collective_post(request));
        }
        OK(ucc_collective_finalize(request));
        FAILS(run(&e.args));
        barrier();
        if (rank == 0) verify_untouched(&e);
        drop_buffer(b);
        if (posts_first) recover();
    }
}

/* Rank 0 has posted when it unmaps. The others post later, and must not write what it has taken back. */
void unmapped_in_flight(void) {
    buffer *b = new_buffer(target->kind, ROOM(50000));
    exchange e = warmed_up(b, 50000);
    ucc_coll_req_h request = init(&e);
    if (rank == 0) {
        OK(ucc_collective_post(request));
        unmap(&b->local);
        FAILS(finish(request));
    }
    prepare(&e);
    barrier();
    usleep(5000);
    if (rank != 0) {
        OK(ucc_collective_post(request));
        FAILS(finish(request));
    }
    barrier();
    if (rank == 0) verify_untouched(&e);
    drop_buffer(b);
    recover();
}

/* Takes shareable memory, or that of the fake CUDA driver. */
void imports_close(void) {
    const char *name = target->kind == SHAREABLE ? "putlane-shareable" : "fake-gpu";
    warmed_up(target, 5000);
    buffer *b = new_buffer(target->kind, ROOM(5000));
    int before = mappings_named(name);
    warmed_up(b, 5000);
    CHECK(mappings_named(name) == before + ranks - 1);
    barrier();
    unmap(&b->local);
    barrier();
    progress_for(0.05);
    CHECK(mappings_named(name) == before);
    /* A rank that went on to unmap `target` would lower the count. */
    barrier();
    drop_buffer(b);
}

/* On a real GPU, memory comes back only once its importers have closed it. */
void gpu_memory_returns(void) {
    const size_t LARGE = (size_t)8 << 30;
    buffer *b = new_buffer(target->kind, rank == 0 ? LARGE : ROOM(5000));
    warmed_up(b, 5000);
    size_t before = free_gpu_bytes();
    barrier();
    drop_buffer(b);
    barrier();
    progress_for(0.2);
    barrier();
    CHECK(free_gpu_bytes() > before + LARGE / 2);
}

static void note_status(void *noted, ucc_status_t status) { *(ucc_status_t *)noted = status; }

/* Rank 0 gives up before the others post, and they must not write what it has taken back. */
void timeout(void) {
    exchange e = warmed_up(target, 50000);
    ucc_status_t noted = UCC_INPROGRESS, reported;
    e.args.mask |= UCC_COLL_ARGS_FIELD_CB;
    e.args.cb = (ucc_coll_callback_t){note_status, &noted};
    e.args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT;
    e.args.timeout = rank == 0 ? 0.1 : 50;
    ucc_coll_req_h request = init(&e);
    if (rank == 0) {
        double start = now();
        OK(ucc_collective_post(request));
        while ((reported = ucc_context_progress(context)) == UCC_OK) CHECK(now() < start + 30);
        CHECK(now() >= start + 0.1 && reported == UCC_ERR_TIMED_OUT && noted == reported);
        EXPECT(UCC_ERR_TIMED_OUT, finish(request));
    }
    prepare(&e);
    barrier();
    if (rank != 0) {
        OK(ucc_collective_post(request));
        EXPECT(UCC_ERR_NO_MESSAGE, finish(request));
        EXPECT(UCC_ERR_NO_MESSAGE, noted);
    }
    barrier();
    if (rank == 0) verify_untouched(&e);
    recover();
}

/* Teams are destroyed with a request that was never posted, and with one in flight. */
void abandoned(void) {
    renew_team();
    exchange e = plan(ALLTOALL, source, target, 5000);
    ucc_coll_req_h request = init(&e);
    recover();
    FAILS(ucc_collective_post(request));
    OK(ucc_collective_finalize(request));
    request = init(&e);
    if (rank == 0) OK(ucc_collective_post(request));
    recover();
    CHECK(rank != 0 || ucc_collective_test(request) < UCC_OK);
    OK(ucc_collective_finalize(request));
}

/* For ranks whose settings keep them apart. libucc's own collectives go on. */
void cannot_connect(void) {
    exchange e = plan(ALLTOALL, source, target, 1000);
    for (int time = 0; time < 2; time++) FAILS(run(&e.args));
    drop_handles(&e.args);
    run_verified(&e);
}
