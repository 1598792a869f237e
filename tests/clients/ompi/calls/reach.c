/* Where a call's arguments lead, and where they do not. */
#include <unistd.h>

#include "calls.h"

enum { LEN = 1000, FAR = 1 << 28 };

/* A header on the heap, an array, and a trailer on the stack, as displacements from the header. */
typedef struct { int *header; buffer array; short *trailer; MPI_Datatype type; } record;

static record new_record(int *header, buffer array, short *trailer) {
    MPI_Aint places[] = {0, array.at - (char *)header, (char *)trailer - (char *)header};
    record made = {header, array, trailer, NULL};
    MPI_Type_create_struct(3, (int[]){1, LEN, 1}, places, (MPI_Datatype[]){MPI_INT, MPI_DOUBLE, MPI_SHORT}, &made.type);
    /* On one rank a constructor that only repeats hides the structure. */
    MPI_Datatype fields = made.type;
    if (rank) MPI_Type_contiguous(1, fields, &made.type), MPI_Type_free(&fields);
    MPI_Type_commit(&made.type);
    return made;
}

/* Gives a record the contents of this seed, or checks that it has them. */
static void contents(record data, int seed, int is_checked) {
    double numbers[LEN];
    for (int at = 0; at < LEN; at++) numbers[at] = seed + at;
    if (is_checked) CHECK(*data.header == seed && holds(data.array, numbers, sizeof numbers) && *data.trailer == -seed);
    else *data.header = seed, store(data.array, numbers, sizeof numbers), *data.trailer = -seed;
}

static long address_space(void) {
    long pages;
    FILE *status = fopen("/proc/self/statm", "r");
    CHECK(fscanf(status, "%ld", &pages) == 1 && !fclose(status));
    return pages * getpagesize();
}

static void through_a_file(record data) {
    char path[256];
    MPI_File file;
    snprintf(path, sizeof path, "%s/record%d", getenv("TMPDIR"), rank);
    CHECK(!MPI_File_open(MPI_COMM_SELF, path, MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file));
    contents(data, 5, 0);
    CHECK(!MPI_File_write_at(file, 0, data.header, 1, data.type, MPI_STATUS_IGNORE));
    contents(data, 6, 0);
    CHECK(!MPI_File_read_at(file, 0, data.header, 1, data.type, MPI_STATUS_IGNORE));
    contents(data, 5, 1);
    MPI_File_close(&file);
}

/* The portable form is big-endian, so it shows whether each element kept its type. */
static void through_the_portable_form(record data) {
    unsigned char packed[6 + 8 * LEN];
    contents(data, 1, 0);
    MPI_Pack_external("external32", data.header, 1, data.type, packed, sizeof packed, &(MPI_Aint){0});
    CHECK(packed[3] == 1 && packed[4] == 0x3f && packed[5] == 0xf0 && packed[sizeof packed - 1] == 0xff);
    contents(data, 2, 0);
    MPI_Unpack_external("external32", packed, sizeof packed, &(MPI_Aint){0}, data.header, 1, data.type);
    contents(data, 1, 1);
}

/* Terabytes lie between a record's parts. The second record is the first but for its array, and may get its handle. */
void scattered_records(void) {
    int *header = malloc(sizeof *header);
    short trailer;
    buffer arrays[] = {new_buffer(MAPPED, 8 * LEN), new_buffer(memory, 8 * LEN)};
    for (int round = 0; round < 2; round++) {
        record data = new_record(header, arrays[round], &trailer);
        MPI_Request request;
        for (int again = 0; again < 2; again++) {
            contents(data, rank, 0);
            if (rank == 0) MPI_Send(header, 1, data.type, 1, 0, WORLD);
            if (rank == 1) MPI_Recv(header, 1, data.type, 0, 0, WORLD, MPI_STATUS_IGNORE), contents(data, 0, 1);
        }
        contents(data, 3 + rank, 0);
        MPI_Ibcast(header, 1, data.type, 0, WORLD, &request);
        long in_flight = address_space();
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        contents(data, 3, 1);
        CHECK(in_flight < address_space() + (1l << 30));
        through_the_portable_form(data), through_a_file(data);
        MPI_Type_free(&data.type);
    }
}

/* Two ranks' shares, one on the host and one on the GPU, by displacements from a host address. */
void displaced_shares(void) {
    buffer base = new_buffer(MAPPED, 8 * LEN), far = new_buffer(memory, 8 * LEN), shares[] = {base, far};
    char *sent = pattern(rank, 16 * LEN), *expected[] = {pattern(0, 16 * LEN), pattern(1, 16 * LEN)};
    MPI_Aint distance = far.at - base.at;
    int counts[] = {LEN, LEN};
    MPI_Comm ring;
    MPI_Dist_graph_create_adjacent(WORLD, 2, (int[]){0, 1}, counts, 2, (int[]){0, 1}, counts, MPI_INFO_NULL, 0, &ring);
    MPI_Datatype types[] = {MPI_LONG, MPI_LONG};
    MPI_Neighbor_alltoallw(sent, counts, (MPI_Aint[]){0, 8 * LEN}, types, base.at, counts, (MPI_Aint[]){0, distance}, types, ring);
    for (int from = 0; from < 2; from++) CHECK(holds(shares[from], expected[from] + rank * 8 * LEN, 8 * LEN));
    /* A rank's own share is empty by its datatype, and the other has wide gaps. */
    MPI_Type_contiguous(0, MPI_INT, &types[rank]), MPI_Type_vector(2, 1, LEN - 1, MPI_LONG, &types[!rank]);
    MPI_Type_commit(&types[0]), MPI_Type_commit(&types[1]);
    buffer swapped = new_buffer(memory, 8 * LEN);
    store(far, sent, 8 * LEN);
    MPI_Alltoallw(far.at, (int[]){1, 1}, (int[]){0, 0}, types, swapped.at, (int[]){1, 1}, (int[]){0, 0}, types, WORLD);
    CHECK(holds(swapped, expected[!rank], 8));
    /* Whether an int reaches that far is up to the driver. */
    int is_near = distance / 8 == (int)(distance / 8);
    char *all = is_near ? base.at : malloc(16 * LEN);
    MPI_Allgatherv(sent + 8, LEN, MPI_LONG, all, counts, (int[]){0, is_near ? distance / 8 : LEN}, MPI_LONG, WORLD);
    for (int from = 0; is_near && from < 2; from++) CHECK(holds(shares[from], expected[from] + 8, 8 * LEN));
    if (is_near) printf("rank %d: an int reached the GPU\n", rank);
}

/* Each buffer that MPI does not use is a placeholder, far shorter than its count. */
void null_ranks(void) {
    enum { NONE = MPI_PROC_NULL };
    buffer stub = filled(memory, "unused!", 8), real = new_buffer(memory, 16);
    MPI_Request requests[4];
    MPI_Message message;
    MPI_Comm lonely;
    MPI_Send(stub.at, FAR, MPI_INT, NONE, 0, WORLD), MPI_Bsend(stub.at, FAR, MPI_INT, NONE, 0, WORLD);
    MPI_Recv(stub.at, FAR, MPI_INT, NONE, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(stub.at, FAR, MPI_INT, NONE, 0, stub.at + 4, FAR, MPI_INT, NONE, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv_replace(stub.at, FAR, MPI_INT, NONE, 0, NONE, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Mprobe(NONE, 0, WORLD, &message, MPI_STATUS_IGNORE), MPI_Mrecv(stub.at, FAR, MPI_INT, &message, MPI_STATUS_IGNORE);
    MPI_Isend(stub.at, FAR, MPI_INT, NONE, 0, WORLD, &requests[0]);
    MPI_Irecv(stub.at, FAR, MPI_INT, NONE, 0, WORLD, &requests[1]);
    MPI_Send_init(stub.at, FAR, MPI_INT, NONE, 0, WORLD, &requests[2]);
    MPI_Recv_init(stub.at, FAR, MPI_INT, NONE, 0, WORLD, &requests[3]);
    MPI_Startall(2, requests + 2), MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
    MPI_Cart_create(MPI_COMM_SELF, 1, (int[]){1}, (int[]){0}, 0, &lonely);
    MPI_Neighbor_allgather(stub.at, FAR, MPI_INT, stub.at + 4, FAR, MPI_INT, lonely);
    /* Only the second neighbor is there, and the first one's block keeps what it held. Open MPI's blocking form crashes. */
    int from[] = {NONE, PREVIOUS}, to[] = {NONE, NEXT}, weights[] = {1, 1};
    MPI_Dist_graph_create_adjacent(WORLD, 2, from, weights, 2, to, weights, MPI_INFO_NULL, 0, &lonely);
    store(real, (int[]){-1, -1, -1, -1}, 16);
    MPI_Ineighbor_alltoall((int[]){7, 7, rank, rank}, 2, MPI_INT, real.at, 2, MPI_INT, lonely, &requests[0]);
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
    CHECK(holds(real, (int[]){-1, -1, PREVIOUS, PREVIOUS}, 16));
    int *ones = calloc(1 << 20, sizeof *ones), *sums = calloc(1 << 20, sizeof *sums);
    MPI_Reduce(ones, rank ? (int *)stub.at : sums, 1 << 20, MPI_INT, MPI_SUM, 0, WORLD);
    CHECK(holds(stub, "unused!", 8));
}

/* Needs the fake driver, which counts. The receives are long, and their messages short so that nothing is touched. */
void repeated_steps(void) {
    size_t (*pinned)(void) = (void *)driver_function("fake_bytes_pinned"), after_first = 0;
    static const int STEP[][2] = {{600, 600}, {220, 3}, {400, 0}, {700, 0}, {1300, 1300}, {2000, 0}};
    buffer data[] = {new_buffer(memory, 2000u << 20), new_buffer(memory, 2000u << 20)};
    for (int round = 0; round < 3; round++) {
        for (size_t phase = 0; phase < COUNT(STEP); phase++) {
            MPI_Request requests[2];
            for (int at = 0; at < 2; at++) MPI_Irecv(data[at].at, STEP[phase][at] << 20, MPI_BYTE, rank, at, WORLD, &requests[at]);
            for (int at = 0; at < 2; at++) MPI_Send(&round, !!STEP[phase][at], MPI_BYTE, rank, at, WORLD);
            MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        }
        if (round == 0) after_first = pinned();
    }
    CHECK(after_first > 2000u << 20 && pinned() == after_first);
    /* A buffer that grows leaves few blocks behind. */
    long before = address_space();
    for (int len = 2100; len <= 4000; len += 100) {
        MPI_Request request;
        MPI_Irecv(data[0].at, len << 18, MPI_INT, rank, 0, WORLD, &request);
        MPI_Send(&len, 1, MPI_INT, rank, 0, WORLD), MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    CHECK(address_space() - before < 4000l << 20);
}

/* A process that this one starts sums a GPU buffer with it. */
void spawned(void) {
    char path[256] = "", *words[] = {"spawned", NULL};
    buffer data = filled(memory, (int[]){7, 0}, 8);
    MPI_Comm other;
    MPI_Comm_get_parent(&other);
    int is_parent = other == MPI_COMM_NULL;
    CHECK(readlink("/proc/self/exe", path, sizeof path - 1) > 0);
    for (int way = 0; way <= is_parent; way++) {
        if (is_parent && way == 0) MPI_Comm_spawn(path, words, 1, MPI_INFO_NULL, 0, WORLD, &other, MPI_ERRCODES_IGNORE);
        if (is_parent && way == 1)
            MPI_Comm_spawn_multiple(1, (char *[]){path}, (char **[]){words}, (int[]){1}, (MPI_Info[]){MPI_INFO_NULL}, 0,
                                    WORLD, &other, MPI_ERRCODES_IGNORE);
        MPI_Allreduce(data.at, data.at + 4, 1, MPI_INT, MPI_SUM, other);
        CHECK(holds(data, (int[]){7, 7}, 8));
        MPI_Comm_disconnect(&other);
    }
}
