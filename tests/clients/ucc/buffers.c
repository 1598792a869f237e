#include "buffers.h"

#define BLANK 0xee
/* Handles are shipped padded to this, with junk. */
#define MAX_HANDLE 2048

uint64_t digest;

ucc_status_t export_range(void *address, size_t len, size_t *handle_len, ucc_mem_map_mem_h *handle) {
    ucc_mem_map_t segment = {address, len};
    return ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT, &(ucc_mem_map_params_t){&segment, 1}, handle_len, handle);
}

ucc_status_t import(ucc_mem_map_mem_h *handle) {
    ucc_mem_map_mem_h before = *handle;
    size_t len = 1;
    ucc_status_t status = ucc_mem_map(context, UCC_MEM_MAP_MODE_IMPORT, &(ucc_mem_map_params_t){0}, &len, handle);
    CHECK(*handle == before && (status != UCC_OK || len == 0));
    return status;
}

void *copy_of(const void *bytes, size_t len) { return memcpy(malloc(len), bytes, len); }

void unmap(ucc_mem_map_mem_h *handle) {
    ucc_mem_map_mem_h before = *handle;
    OK(ucc_mem_unmap(handle));
    CHECK(*handle == (UCC_API_MINOR == 5 ? before : NULL));
    free(*handle);
    *handle = NULL;
}

buffer *new_buffer(memory_kind kind, size_t len) {
    buffer *b = malloc(sizeof *b);
    *b = (buffer){.kind = kind, .base = allocate(kind, len), .len = len};
    OK(export_range(b->base, len, &b->handle_len, &b->local));
    char ours[MAX_HANDLE], all[MAX_RANKS][MAX_HANDLE];
    CHECK(b->handle_len <= MAX_HANDLE);
    memcpy(memset(ours, 0x5a, MAX_HANDLE), b->local, b->handle_len);
    gather(ours, all, MAX_HANDLE);
    for (int peer = 0; peer < ranks; peer++) {
        b->global[peer] = copy_of(all[peer], MAX_HANDLE);
        OK(import(&b->global[peer]));
    }
    return b;
}

void drop_buffer(buffer *b) {
    /* Callers free host memory first, and unmap exports before imports. */
    if (b->base && b->kind < GPU) release(b->kind, b->base, b->len);
    if (b->local) unmap(&b->local);
    for (int peer = 0; peer < ranks; peer++)
        if (b->global[peer]) unmap(&b->global[peer]);
    if (b->base && b->kind >= GPU) release(b->kind, b->base, b->len);
    free(b);
}

static ucc_coll_buffer_info_t info(const buffer *b, size_t len) {
    ucc_memory_type_t gpu = b->kind == GPU_MANAGED ? UCC_MEMORY_TYPE_CUDA_MANAGED : UCC_MEMORY_TYPE_CUDA;
    return (ucc_coll_buffer_info_t){b->base, len, UCC_DT_UINT8, b->kind < GPU ? UCC_MEMORY_TYPE_HOST : gpu};
}

exchange plan(ucc_coll_type_t type, buffer *from, buffer *to, size_t block) {
    exchange e = {.from = from, .to = to, .block = block};
    e.args = (ucc_coll_args_t){
        .mask = UCC_COLL_ARGS_FIELD_FLAGS | UCC_COLL_ARGS_FIELD_MEM_MAP_DST_MEMH,
        .flags = UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS | UCC_COLL_ARGS_FLAG_DST_MEMH_GLOBAL,
        .coll_type = type,
        .dst.info = info(to, block * ranks),
        .dst_memh.global_memh = to->global,
    };
    if (from) {
        e.args.mask |= UCC_COLL_ARGS_FIELD_MEM_MAP_SRC_MEMH;
        e.args.src.info = info(from, type == UCC_COLL_TYPE_ALLGATHER ? block : block * ranks);
        e.args.src_memh.global_memh = from->global;
    }
    e.args.flags |= from ? UCC_COLL_ARGS_FLAG_SRC_MEMH_GLOBAL : UCC_COLL_ARGS_FLAG_IN_PLACE;
    move_by(&e, GUARD + 16 * rank);
    /* Stock takes an allgather's array for one handle, and crashes. */
    if (type == UCC_COLL_TYPE_ALLGATHER && !is_shimmed()) drop_handles(&e.args);
    return e;
}

void move_by(exchange *e, size_t bytes) {
    e->offset += bytes;
    e->args.dst.info.buffer = e->to->base + e->offset;
    if (e->from) e->args.src.info.buffer = e->from->base + e->offset;
}

void drop_handles(ucc_coll_args_t *args) {
    args->mask &= ~(UCC_COLL_ARGS_FIELD_MEM_MAP_SRC_MEMH | UCC_COLL_ARGS_FIELD_MEM_MAP_DST_MEMH);
    args->flags &= ~(UCC_COLL_ARGS_FLAG_SRC_MEMH_GLOBAL | UCC_COLL_ARGS_FLAG_DST_MEMH_GLOBAL);
}

/* The block that one rank sends to another. */
static void fill(const exchange *e, char *block, int from, int to) {
    if (e->args.coll_type == UCC_COLL_TYPE_ALLGATHER) to = 0;
    uint64_t name = (((uint64_t)e->seed * MAX_RANKS + from) * MAX_RANKS + to) << 32;
    for (size_t at = 0; at < e->block; at += 8) {
        uint64_t word = (name + at + 1) * 0x9e3779b97f4a7c15;
        word ^= word >> 32;
        if (e->block - at >= 8) memcpy(block + at, &word, 8);
        else memcpy(block + at, &word, e->block - at);
    }
}

static size_t guarded_len(const exchange *e) { return e->block * ranks + 2 * GUARD; }

/* Room for two destinations, which is kept from call to call. The first is blank. */
static char *blank(const exchange *e) {
    static char *room;
    static size_t len;
    if (len < guarded_len(e)) room = realloc(room, 2 * (len = guarded_len(e)));
    return memset(room, BLANK, guarded_len(e));
}

void prepare(exchange *e) {
    static unsigned seeds;
    char *bytes = blank(e);
    e->seed = ++seeds;
    if (!e->from) fill(e, bytes + GUARD + rank * e->block, rank, 0);
    store(e->to->kind, e->to->base + e->offset - GUARD, bytes, guarded_len(e));
    if (e->from) {
        for (int peer = 0; peer < ranks; peer++) fill(e, bytes + peer * e->block, rank, peer);
        store(e->from->kind, e->from->base + e->offset, bytes, e->block * ranks);
    }
}

static void compare(const exchange *e, char *expected) {
    size_t len = guarded_len(e);
    char *actual = expected + len;
    load(e->to->kind, actual, e->to->base + e->offset - GUARD, len);
    CHECK(memcmp(actual, expected, len) == 0);
    for (size_t at = 0; at < len; at += 1 + at / 64) digest = digest * 1099511628211 + (unsigned char)actual[at];
}

void verify(const exchange *e) {
    char *expected = blank(e);
    for (int peer = 0; peer < ranks; peer++) fill(e, expected + GUARD + peer * e->block, peer, rank);
    compare(e, expected);
}

void verify_untouched(const exchange *e) { compare(e, blank(e)); }

void run_verified(exchange *e) {
    prepare(e);
    OK(run(&e->args));
    verify(e);
}
