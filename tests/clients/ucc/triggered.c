/* Triggered posts. Only the even ranks have an execution engine; the others post in the plain way. */
#include "fake_stream.h"
#include "scenarios.h"

static bool has_engine(void) { return rank % 2 == 0; }

static ucc_ee_h new_engine(ucc_ee_type_t type, void *stream) {
    ucc_ee_h engine = NULL;
    if (has_engine()) OK(ucc_ee_create(team, &(ucc_ee_params_t){type, stream, sizeof stream}, &engine));
    return engine;
}

static void destroy_engine(ucc_ee_h engine) {
    ucc_ev_t *event;
    if (!engine) return;
    EXPECT(UCC_ERR_NOT_FOUND, ucc_ee_get_event(engine, &event));
    OK(ucc_ee_destroy(engine));
}

static ucc_ev_t computed(ucc_coll_req_h request) { return (ucc_ev_t){UCC_EVENT_COMPUTE_COMPLETE, NULL, 0, request}; }

static void trigger(ucc_ee_h engine, ucc_coll_req_h request) {
    ucc_ev_t event = computed(request);
    OK(engine ? ucc_collective_triggered_post(engine, &event) : ucc_collective_post(request));
}

/* UCC's own tools take this event at once, with no progress. */
static void take_posted_event(ucc_ee_h engine, ucc_coll_req_h request) {
    ucc_ev_t *event;
    if (!engine) return;
    OK(ucc_ee_get_event(engine, &event));
    CHECK(event->ev_type == UCC_EVENT_COLLECTIVE_POST && event->req == request);
    OK(ucc_ee_ack_event(engine, event));
}

static ucc_coll_req_h trigger_on_stream(ucc_ee_h engine, exchange *e) {
    ucc_coll_req_h request = init(e);
    trigger(engine, request);
    take_posted_event(engine, request);
    return request;
}

/* The engine is made after the team's first collective, and after the init of those that it triggers. */
void triggered_on_a_thread(void) {
    exchange all[] = {warmed_up(target, 8), plan(ALLGATHER, source, target, 70000)};
    for (size_t which = 0; which < COUNT(all); which++) {
        all[which].args.flags |= UCC_COLL_ARGS_FLAG_PERSISTENT;
        ucc_coll_req_h request = init(&all[which]);
        ucc_ee_h engine = new_engine(UCC_EE_CPU_THREAD, NULL);
        ucc_ev_t event = computed(request), other = {.ev_type = UCC_EVENT_OVERFLOW, .req = request};
        if (engine) EXPECT(UCC_ERR_NOT_IMPLEMENTED, ucc_collective_triggered_post(engine, &other));
        /* The engine answers only a post for which an event was waiting. */
        for (int round = 0; round < 3; round++) {
            prepare(&all[which]);
            if (engine && round == 1) OK(ucc_ee_set_event(engine, &event));
            trigger(engine, request);
            if (round == 1) take_posted_event(engine, request);
            OK(wait_for(request));
            verify(&all[which]);
        }
        OK(ucc_collective_finalize(request));
        destroy_engine(engine);
    }
}

/* A source is written only after its post, as by a kernel that is ahead in the stream. */
void triggered_on_a_stream(void) {
    size_t blocks[] = {8, 70000, 70000};
    for (size_t index = 0; index < COUNT(blocks); index++) {
        fake_stream stream = {0};
        exchange e = plan(ALLTOALL, source, target, blocks[index]);
        ucc_coll_req_h request = init(&e);
        ucc_ee_h engine = new_engine(UCC_EE_CUDA_STREAM, &stream);
        char *bytes = source->base + e.offset, *computed_later = copy_of(bytes, e.block * ranks);
        if (engine) memset(bytes, 0, e.block * ranks);
        /* Rank 1 is late too, so that the others' streams have to wait for it. */
        if (rank != 1) trigger(engine, request);
        take_posted_event(engine, request);
        progress_for(0.05);
        if (engine) verify_untouched(&e);
        memcpy(bytes, computed_later, e.block * ranks);
        stream.reachable = 1;
        progress_for(0.02);
        CHECK(stream.passed == 0 && ucc_collective_test(request) > UCC_OK);
        barrier();
        if (rank == 1) trigger(engine, request);
        OK(finish(request));
        CHECK(stream.passed == has_engine());
        verify(&e);
        free(computed_later);
        destroy_engine(engine);
    }
}

/* Two streams come to their collectives in another order on each rank, and a plain post lies between. */
void triggered_on_two_streams(void) {
    fake_stream streams[2] = {0};
    ucc_ee_h engines[] = {new_engine(UCC_EE_CUDA_STREAM, &streams[0]), new_engine(UCC_EE_CUDA_STREAM, &streams[1]), NULL};
    exchange all[6];
    ucc_coll_req_h requests[COUNT(all)];
    for (size_t index = 0; index < COUNT(all); index++) {
        all[index] = plan(ALLTOALL, source, target, index % 2 ? 8 : 40000);
        move_by(&all[index], index * ROOM(40000));
        requests[index] = trigger_on_stream(engines[index % 3], &all[index]);
    }
    for (int turn = 0; turn < 2; turn++) streams[(rank / 2 + turn) % 2].reachable = 2, progress_for(0.02);
    for (size_t index = 0; index < COUNT(all); index++) OK(finish(requests[index])), verify(&all[index]);
    for (int which = 0; which < 2; which++) {
        CHECK(streams[which].passed == streams[which].queued);
        destroy_engine(engines[which]);
    }
}

/* However a request fails, its stream goes on. The last one outlives its team, and is left to the context's end. */
void triggered_and_failed(void) {
    static fake_stream stream;
    exchange e = warmed_up(target, 1000);
    ucc_ee_h engine = new_engine(UCC_EE_CUDA_STREAM, &stream);
    ucc_coll_req_h request = rank == 1 ? NULL : trigger_on_stream(engine, &e);
    barrier();
    exchange outside = e;
    move_by(&outside, target->len);
    if (rank == 1) prepare(&e), EXPECT(UCC_ERR_INVALID_PARAM, run(&outside.args));
    progress_for(0.1);
    if (engine) EXPECT(UCC_INPROGRESS, ucc_collective_test(request));
    stream.reachable = 1;
    if (request) EXPECT(UCC_ERR_NO_MESSAGE, finish(request));
    CHECK(stream.passed == has_engine());
    destroy_engine(engine);
    recover();

    ucc_context_h first_context = context;
    ucc_team_h first_team = team;
    context = new_context(), team = new_team(UCC_COLLECTIVE_POST_ORDERED);
    buffer *b = new_buffer(MALLOC, ROOM(8));
    e = plan(ALLGATHER, NULL, b, 8);
    run_verified(&e);
    barrier();
    engine = new_engine(UCC_EE_CUDA_STREAM, &stream);
    request = engine ? trigger_on_stream(engine, &e) : NULL;
    destroy_engine(engine);
    destroy_team(team);
    if (request) FAILS(finish(request));
    drop_buffer(b);
    stream.reachable = 2;
    OK(ucc_context_destroy(context));
    CHECK(stream.passed == 2 * has_engine());
    context = first_context, team = first_team;
}

/* On the fake driver. The real one may make an unmap wait for the stream, and keep out the copies that it waits for. */
void unmapped_behind_a_stream(void) {
    fake_stream stream = {0};
    exchange e = warmed_up(target, 5000);
    buffer *b = new_buffer(target->kind, ROOM(5000));
    int before = mappings_named("fake-gpu");
    warmed_up(b, 5000);
    ucc_ee_h engine = new_engine(UCC_EE_CUDA_STREAM, &stream);
    ucc_coll_req_h request = trigger_on_stream(engine, &e);
    barrier();
    unmap(&b->local);
    barrier();
    progress_for(0.1);
    if (engine) CHECK(mappings_named("fake-gpu") == before + ranks - 1);
    stream.reachable = 1;
    OK(finish(request));
    verify(&e);
    for (double start = now(); mappings_named("fake-gpu") != before; progress_for(0.001)) CHECK(now() < start + 10);
    destroy_engine(engine);
    /* A rank that went on to unmap `target` would lower the count. */
    barrier();
    drop_buffer(b);
}

/* The stream fills the source before the collective, and saves the target after it. Each target is unmapped just before
 * the next collective, so its imports end while a stream waits. */
void triggered_on_a_gpu(void) {
    void *stream = new_stream();
    size_t blocks[] = {8, 70000, LARGEST, 70000, LARGEST}, len = ROOM(LARGEST);
    char *saved = allocate(GPU, len), *blank = calloc(1, len);
    buffer *targets[COUNT(blocks)];
    for (size_t index = 0; index < COUNT(blocks); index++) targets[index] = new_buffer(target->kind, len);
    for (size_t index = 0; index < COUNT(blocks); index++) {
        exchange e = plan(ALLTOALL, source, targets[index], blocks[index]);
        ucc_coll_req_h request = init(&e);
        ucc_ee_h engine = new_engine(UCC_EE_CUDA_STREAM, stream);
        if (engine) {
            copy_on(stream, saved, source->base, len);
            wait_for_stream(stream);
            store(GPU, source->base, blank, len);
            pause_stream(stream);
            copy_on(stream, source->base, saved, len);
        }
        trigger(engine, request);
        take_posted_event(engine, request);
        if (engine) copy_on(stream, saved, e.to->base, len);
        OK(finish(request));
        if (engine) copy_on(stream, e.to->base, saved, len);
        wait_for_stream(stream);
        verify(&e);
        destroy_engine(engine);
        barrier();
        unmap(&e.to->local);
    }
    for (size_t index = 0; index < COUNT(blocks); index++) drop_buffer(targets[index]);
    release(GPU, saved, len);
    free(blank);
}
