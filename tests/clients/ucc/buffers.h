/* Memory of every kind, its handles, and collectives whose every byte is checked. */
#pragma once
#include "job.h"

typedef enum { MALLOC, SHAREABLE, GPU, GPU_VMM, GPU_MANAGED } memory_kind;

memory_kind kind_named(const char *name);
/* Whether putlane is loaded, and not disabled. */
bool is_shimmed(void);
char *allocate(memory_kind kind, size_t len);
void release(memory_kind kind, char *memory, size_t len);
void store(memory_kind kind, char *to, const void *from, size_t len);
void load(memory_kind kind, void *to, const char *from, size_t len);
size_t free_gpu_bytes(void);
void *new_stream(void);
/* Queues a pause of 20 ms. */
void pause_stream(void *stream);
void copy_on(void *stream, char *to, const char *from, size_t len);
void wait_for_stream(void *stream);

typedef struct {
    memory_kind kind;
    char *base;
    size_t len, handle_len;
    ucc_mem_map_mem_h local, global[MAX_RANKS];
} buffer;

ucc_status_t export_range(void *address, size_t len, size_t *handle_len, ucc_mem_map_mem_h *handle);
ucc_status_t import(ucc_mem_map_mem_h *handle);
void *copy_of(const void *bytes, size_t len);
/* Unmaps, and frees the block where this UCC leaves that to the caller. */
void unmap(ucc_mem_map_mem_h *handle);

/* Allocates and exports, then imports every rank's handle. All ranks must call it. */
buffer *new_buffer(memory_kind kind, size_t len);
void drop_buffer(buffer *b);

/* An alltoall or an allgather of `block` bytes a rank, at `offset` in both buffers. */
typedef struct {
    ucc_coll_args_t args;
    buffer *from, *to;
    size_t offset, block;
    unsigned seed;
} exchange;

/* Bytes on each side of a destination that must stay as they were. */
#define GUARD 64
/* A buffer of this size holds an exchange that `plan` places. */
#define ROOM(block) ((size_t)(block) * ranks + 2 * GUARD + 24 * MAX_RANKS)

/* With global handles, and an offset that differs by rank. Without a source it is in place. */
exchange plan(ucc_coll_type_t type, buffer *from, buffer *to, size_t block);
void move_by(exchange *e, size_t bytes);
void drop_handles(ucc_coll_args_t *args);
/* Fills the source with new data, and blanks the destination. */
void prepare(exchange *e);
void verify(const exchange *e);
void verify_untouched(const exchange *e);
void run_verified(exchange *e);

/* Of all the data that has been verified. */
extern uint64_t digest;
