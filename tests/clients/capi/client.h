/* A C client of putlane.h: `client SCENARIO MEMORY RANKS`. Each rank that ends well prints "passed". */
#ifndef CLIENT_H
#define CLIENT_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../../examples/common/launch.h"

#define REQUIRE(condition) \
    ((condition) ? (void)0 : fail("%s:%d: not so: %s; %s", __FILE__, __LINE__, #condition, putlane_last_error()))
#define EXPECT(status, call) REQUIRE((call) == (status))
#define OK(call) EXPECT(PUTLANE_OK, call)
#define REFUSED(call) EXPECT(PUTLANE_ERROR_ARGUMENT, call)
#define SAYS(words) REQUIRE(strstr(putlane_last_error(), words))
/* The promise for a dead peer, and for calls that need none. */
#define SOON(statement)                     \
    do {                                    \
        double soon_ = seconds() + 5;       \
        statement;                          \
        REQUIRE(seconds() < soon_);         \
    } while (0)

enum { PATIENCE_MS = 60000, MIB = 1 << 20 };
/* Signals lie in the first bytes of each window. */
enum { DATA = 256 };

/* memory.c: the kind of memory that the job is about, reached only by copies. */
extern int is_gpu, is_fake_gpu, is_private;
void choose_memory(const char *kind);
char *allocate(size_t size);
void release(char *memory);
void write_to(char *memory, const void *bytes, size_t size);
void read_from(const char *memory, void *bytes, size_t size);
uint64_t word_at(const char *memory);
/* Bytes that differ with the seed; seed 0 gives zeros. */
void *pattern(unsigned seed, size_t size);
void fill(char *memory, unsigned seed, size_t size);
int holds(const char *memory, unsigned seed, size_t size);
/* The application's stream, and the GPU memory in use. */
extern void *stream;
void copy_on_stream(char *to, const char *from, size_t size);
int is_stream_idle(void);
void await_stream(void);
void begin_capture(void);
void end_capture_and_launch(void);
void wait_for_the_context(void);
/* As cudaDeviceReset, and the next call of the CUDA runtime. */
void reset_context(void);
int is_known_to_the_driver(const char *memory);

/* main.c */
typedef struct {
    putlane_group_t *group;
    putlane_window_t *window;
    char *memory;
} job;
putlane_group_t *join(void);
job open_job(size_t size);
void close_job(job j);
int is_mapped(job j, int peer);
/* A barrier that makes no call of putlane's. */
void meet(void);
extern int next, previous;

#define SCENARIOS(X)                                                                                            \
    X(puts_land) X(a_signal_follows_its_data) X(the_target_need_not_call) X(maps) X(threads) X(streams)         \
    X(bad_input) X(unequal_windows) X(different_calls) X(one_rank_cannot_start) X(a_rank_leaves)                \
    X(death_while_joining) X(death_while_registering) X(death_while_idle) X(death_of_the_origin)                \
    X(death_of_the_target) X(death_under_a_stream) X(cut_link) X(stopped_peer) X(no_late_write)                 \
    X(no_late_write_after_unmap) X(abort_from_a_thread) X(gpu_failure) X(cycles) X(fork_and_exit)               \
    X(few_descriptors) X(no_allocation) X(large_group) X(exit_after_many_unmaps) X(destroy_after_many_unmaps)  \
    X(closed_streams) X(small_file_limit) X(context_reset) X(new_group_after_a_cut_wait) X(tickets)           \
    X(a_full_queue_holds_up_nobody) X(idle_group) X(windows_share_their_allocation) X(only_importers_hear)    \
    X(gets_land) X(additions_follow_their_data) X(small_job) X(lost_farewell) X(windows_until_memory_runs_out) \
    X(collectives_are_exact) X(collectives_cannot_start) X(death_in_a_collective)                             \
    X(collectives_outlive_their_context)
#define DECLARE(name) void name(void);
SCENARIOS(DECLARE)

#endif
