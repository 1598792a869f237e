/* What the client can be asked to do. */
#pragma once
#include "buffers.h"

#define ALLTOALL UCC_COLL_TYPE_ALLTOALL
#define ALLGATHER UCC_COLL_TYPE_ALLGATHER
#define FAILS(call) CHECK((call) < UCC_OK)

/* Two mapped buffers of the kinds on the command line, each with room for blocks of LARGEST bytes. */
#define LARGEST ((1 << 20) + 3)
extern buffer *source, *target;

/* results.c: these hold on stock UCC too. */
#define RESULTS(X) \
    X(sizes) X(datatypes) X(persistent) X(callbacks) X(in_flight) X(late_poster) X(forwarded) X(onesided_alltoallv) \
    X(offload) X(threads) X(large_team) X(footprint)
/* bad_handles.c */
#define BAD_HANDLES(X) \
    X(damaged_handles) X(null_arguments) X(second_unmap) X(destroyed_context) X(bad_collectives) X(misused_requests) \
    X(cycles) X(steady)
/* failures.c */
#define FAILURES(X) \
    X(one_rank_refuses) X(unequal_sizes) X(different_orders) X(stale_import) X(unmapped_by_owner) \
    X(unmapped_in_flight) X(imports_close) X(gpu_memory_returns) X(timeout) X(abandoned) X(cannot_connect)
/* triggered.c: all but the failures and the unmap hold on stock UCC too. */
#define TRIGGERED(X) \
    X(triggered_on_a_thread) X(triggered_on_a_stream) X(triggered_on_two_streams) X(triggered_and_failed) \
    X(unmapped_behind_a_stream) X(triggered_on_a_gpu)
/* lost_rank.c */
#define LOST_RANK(X) \
    X(dies_before_connecting) X(dies_while_connecting) X(dies_idle) X(dies_in_a_block) X(dies_in_a_put) \
    X(stops) X(abort_while_stopped) X(cut_link)
/* resources.c */
#define RESOURCES(X) X(team_cycles) X(few_descriptors) X(long_blocks) X(blocks_in_flight) X(no_ptrace) X(fork_and_exit)

/* The fault client is built for one release of UCC only. */
#ifdef FAULT_CLIENT
#define SCENARIOS(X) LOST_RANK(X) RESOURCES(X) X(strangers)
#else
#define SCENARIOS(X) RESULTS(X) BAD_HANDLES(X) FAILURES(X) TRIGGERED(X)
#endif
#define DECLARE(name) void name(void);
SCENARIOS(DECLARE)

/* Prepares the data and makes the request. */
ucc_coll_req_h init(exchange *e);
ucc_coll_req_h post(exchange *e);
/* Waits and finalizes. */
ucc_status_t finish(ucc_coll_req_h request);
/* An alltoall from `source` that has run once on all ranks. */
exchange warmed_up(buffer *to, size_t block);
/* A new team works where the old one has failed. */
void recover(void);
int number_in(const char *variable);
int entries_in(const char *folder);
/* How many of this process's memory mappings have `word` in their name. */
int mappings_named(const char *word);
