/* Seeded random datatypes through every route that packs, unpacks or copies them. It prints a digest of each
 * receive buffer, gaps included, for comparing one run with another. */
#include "client.h"

enum { SEEDS = 150, LARGE_SHAPES = 4, MARGIN = 64, ROOM = 12 << 20 };

/* More bytes than one batch holds, blocks too long for one, more runs than it holds, and a deep nest. */
static MPI_Datatype large_type(int shape) {
    enum { MANY = 20000 };
    static int lengths[MANY], offsets[MANY];
    MPI_Datatype made = MPI_INT;
    for (int index = 0; index < MANY; index++) lengths[index] = 1 + index % 3, offsets[index] = 8 * index + below(4);
    if (shape == 0) MPI_Type_vector(300, 5001, 6000, MPI_BYTE, &made);
    if (shape == 1) MPI_Type_vector(2, 600000, 600001, MPI_BYTE, &made);
    if (shape == 2) MPI_Type_indexed(MANY, lengths, offsets, MPI_INT, &made);
    for (int level = 0; shape == 3 && level < 9; level++) MPI_Type_vector(2, 1, 2, spaced(made, 4), &made);
    return made;
}

static void print_digest(int seed, const char *route, buffer data, size_t len) {
    unsigned char *bytes = malloc(len);
    uint64_t digest = 0;
    load(bytes, data, len);
    for (size_t at = 0; at < len; at++) digest = (digest ^ bytes[at]) * 0x100000001b3u + (digest >> 40);
    if (rank == 1) printf("digest %d %s %zu %016llx\n", seed, route, len, (unsigned long long)digest);
    free(bytes);
}

/* One end of a transfer: items that start `offset` into `len` bytes of a buffer. */
typedef struct { buffer data; size_t offset, len; int count; MPI_Datatype type; } side;
typedef enum { SEND, COPY, PACK, UNPACK } method;

static void transfer(int seed, const char *route, method how, side from, side to) {
    char *source = pattern(2 * seed, from.len), *background = pattern(2 * seed + 1, to.len);
    char *out = from.data.at + from.offset, *in = to.data.at + to.offset;
    if (rank == (how != SEND)) store(from.data, source, from.len);
    if (rank == 1) store(to.data, background, to.len);
    free(source), free(background);
    if (rank == 0 && how == SEND) MPI_Send(out, from.count, from.type, 1, 0, MPI_COMM_WORLD);
    if (rank == 0) return;
    switch (how) {
        case SEND: MPI_Recv(in, to.count, to.type, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); break;
        case COPY: MPI_Alltoall(out, from.count, from.type, in, to.count, to.type, MPI_COMM_SELF); break;
        case PACK: MPI_Pack(out, from.count, from.type, in, to.count, &(int){0}, MPI_COMM_SELF); break;
        case UNPACK: MPI_Unpack(out, from.count, &(int){0}, in, to.count, to.type, MPI_COMM_SELF); break;
    }
    print_digest(seed, route, to.data, to.len);
}

static side in(buffer data, side layout) { return layout.data = data, layout; }

void datatypes(void) {
    buffer first = new_buffer(memory, ROOM), second = new_buffer(memory, ROOM), host = new_buffer(HOST, ROOM);
    for (int seed = 0; seed < SEEDS; seed++) {
        seed_types(seed, 1);
        MPI_Datatype type = seed < LARGE_SHAPES ? large_type(seed) : random_type(1 + below(3));
        /* With a gap it is never contiguous, which UCX would carry without Open MPI's help. */
        type = spaced(type, below(2) ? 16 : 1 + below(16));
        MPI_Type_commit(&type);
        MPI_Aint lower, extent;
        int size;
        MPI_Type_size(type, &size);
        MPI_Type_get_extent(type, &lower, &extent);
        int count = 2 + below(1 + 30000 / extent);
        /* The buffer's own address must lie in the allocation too: it is all that Open MPI looks at. */
        size_t offset = MARGIN + (lower < 0 ? -lower + count * extent : 0);
        side typed = {first, offset, offset + (lower > 0 ? lower : 0) + count * extent + MARGIN, count, type};
        side packed = {host, MARGIN, (size_t)count * size + 2 * MARGIN, count * size, MPI_PACKED};
        CHECK(typed.len <= ROOM);

        transfer(seed, "send", SEND, typed, typed);
        /* Packed bytes are cut anywhere, also inside a number. */
        transfer(seed, "send-from-packed", SEND, packed, typed);
        transfer(seed, "send-to-packed", SEND, typed, packed);
        transfer(seed, "copy", COPY, typed, in(second, typed));
        transfer(seed, "copy-from-host", COPY, in(host, typed), typed);
        transfer(seed, "copy-to-host", COPY, typed, in(host, typed));
        transfer(seed, "pack", PACK, typed, in(second, packed));
        transfer(seed, "unpack", UNPACK, in(second, packed), typed);
    }
}
