/* File I/O. Each rank writes its share of a file, and reads another's. */
#include "calls.h"

#define STATUS MPI_STATUS_IGNORE
#define AWAITED(call, ...) (call(__VA_ARGS__, &request), finish(&request))

static MPI_File file;
static MPI_Request request;
/* Where this rank writes, and where it reads. */
static MPI_Offset own, other;

/* The file is opened once, since that takes far longer than the calls. */
static void begin(void) {
    int size;
    char path[4096];
    snprintf(path, sizeof path, "%s/calls.data", getenv("TMPDIR") ? getenv("TMPDIR") : ".");
    int mode = MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE;
    if (!file) CHECK(MPI_File_open(WORLD, path, mode, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    MPI_File_set_errhandler(file, MPI_ERRORS_ARE_FATAL);
    MPI_Barrier(WORLD);
    MPI_File_set_size(file, 0);
    MPI_Type_size(now.send_type, &size);
    own = (MPI_Offset)rank * now.count * size, other = (MPI_Offset)PREVIOUS * now.count * size;
    MPI_File_seek(file, own, MPI_SEEK_SET);
    MPI_File_seek_shared(file, 0, MPI_SEEK_SET);
    MPI_Barrier(WORLD);
}

static void turn(void) {
    MPI_Barrier(WORLD);
    MPI_File_seek(file, other, MPI_SEEK_SET);
    MPI_File_seek_shared(file, 0, MPI_SEEK_SET);
    MPI_Barrier(WORLD);
}

#define PAIR(name, write, read) static void name(void) { begin(), write, turn(), read; }

PAIR(in_turn, MPI_File_write(file, SENT, STATUS), MPI_File_read(file, RECEIVED, STATUS))
PAIR(all, MPI_File_write_all(file, SENT, STATUS), MPI_File_read_all(file, RECEIVED, STATUS))
PAIR(at, MPI_File_write_at(file, own, SENT, STATUS), MPI_File_read_at(file, other, RECEIVED, STATUS))
PAIR(at_all, MPI_File_write_at_all(file, own, SENT, STATUS), MPI_File_read_at_all(file, other, RECEIVED, STATUS))
PAIR(ordered, MPI_File_write_ordered(file, SENT, STATUS), MPI_File_read_ordered(file, RECEIVED, STATUS))
PAIR(immediate, AWAITED(MPI_File_iwrite, file, SENT), AWAITED(MPI_File_iread, file, RECEIVED))
PAIR(immediate_all, AWAITED(MPI_File_iwrite_all, file, SENT), AWAITED(MPI_File_iread_all, file, RECEIVED))
PAIR(immediate_at, AWAITED(MPI_File_iwrite_at, file, own, SENT), AWAITED(MPI_File_iread_at, file, other, RECEIVED))
PAIR(immediate_at_all, AWAITED(MPI_File_iwrite_at_all, file, own, SENT),
     AWAITED(MPI_File_iread_at_all, file, other, RECEIVED))
PAIR(split_all, (MPI_File_write_all_begin(file, SENT), MPI_File_write_all_end(file, now.send, STATUS)),
     (MPI_File_read_all_begin(file, RECEIVED), MPI_File_read_all_end(file, now.recv, STATUS)))
PAIR(split_at_all, (MPI_File_write_at_all_begin(file, own, SENT), MPI_File_write_at_all_end(file, now.send, STATUS)),
     (MPI_File_read_at_all_begin(file, other, RECEIVED), MPI_File_read_at_all_end(file, now.recv, STATUS)))
PAIR(split_ordered, (MPI_File_write_ordered_begin(file, SENT), MPI_File_write_ordered_end(file, now.send, STATUS)),
     (MPI_File_read_ordered_begin(file, RECEIVED), MPI_File_read_ordered_end(file, now.recv, STATUS)))

/* The ranks take turns at the shared pointer, so that the file is the same in both runs. */
static void shared(void) {
    begin();
    for (int step = 0; step < 2 * ranks; step++) {
        if (step == ranks) turn();
        if (step == rank && now.form == BLOCKING) MPI_File_write_shared(file, SENT, STATUS);
        if (step == rank && now.form == IMMEDIATE) AWAITED(MPI_File_iwrite_shared, file, SENT);
        if (step == ranks + PREVIOUS && now.form == BLOCKING) MPI_File_read_shared(file, RECEIVED, STATUS);
        if (step == ranks + PREVIOUS && now.form == IMMEDIATE) AWAITED(MPI_File_iread_shared, file, RECEIVED);
        MPI_Barrier(WORLD);
    }
}

/* The last rank's read stops at the end of the file, and must leave the rest of its buffer alone. */
PAIR(past_the_end, MPI_File_write_at(file, own, SENT, STATUS), MPI_File_read_at(file, own + 5, RECEIVED, STATUS))

const test_case FILES[] = {
    {"MPI_File_write MPI_File_read", in_turn, MOVES, BLOCKING},
    {"MPI_File_write_all MPI_File_read_all", all, MOVES, BLOCKING},
    {"MPI_File_write_at MPI_File_read_at", at, MOVES, BLOCKING},
    {"MPI_File_write_at_all MPI_File_read_at_all", at_all, MOVES, BLOCKING},
    {"MPI_File_write_ordered MPI_File_read_ordered", ordered, MOVES, BLOCKING},
    {"MPI_File_write_shared MPI_File_read_shared", shared, MOVES, BLOCKING},
    {"MPI_File_iwrite MPI_File_iread", immediate, MOVES, IMMEDIATE},
    {"MPI_File_iwrite_all MPI_File_iread_all", immediate_all, MOVES, IMMEDIATE},
    {"MPI_File_iwrite_at MPI_File_iread_at", immediate_at, MOVES, IMMEDIATE},
    {"MPI_File_iwrite_at_all MPI_File_iread_at_all", immediate_at_all, MOVES, IMMEDIATE},
    {"MPI_File_iwrite_shared MPI_File_iread_shared", shared, MOVES, IMMEDIATE},
    {"MPI_File_write_all_begin MPI_File_read_all_begin", split_all, MOVES, BLOCKING},
    {"MPI_File_write_at_all_begin MPI_File_read_at_all_begin", split_at_all, MOVES, BLOCKING},
    {"MPI_File_write_ordered_begin MPI_File_read_ordered_begin", split_ordered, MOVES, BLOCKING},
    {"past_the_end", past_the_end, MOVES, BLOCKING},
    {0},
};
