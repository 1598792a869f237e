/* An MPI program that makes every call which takes a buffer, first on host memory and then with GPU memory. The two
 * runs must see the same bytes, in the gaps too, at every point where MPI lets a program look. main.c has its command
 * line. */
#pragma once
#include "../client.h"
/* This needs mpi.h first. */
#include <mpi-ext.h>

enum { MOST_RANKS = 32 };

/* What a case allows besides plain ints on MPI_COMM_WORLD. */
enum {
    ANY_TYPE = 1,   /* A seeded datatype. Without this it gets a vector of ints instead. */
    BOTTOM = 2,     /* MPI_BOTTOM or another host address, with a datatype of its own for each buffer. */
    IN_PLACE = 4,
    INTER = 8,
    PLAIN_ONLY = 16,
    NO_LEAD = 32,   /* Its datatype must start at the buffer's address, or Open MPI overruns a buffer of its own. */
    MOVES = ANY_TYPE | BOTTOM,
};

typedef enum { BLOCKING, IMMEDIATE, PERSISTENT } call_form;

/* One run of a case. Each buffer has room for `count + 1` items for each rank, and for two more such shares. */
typedef struct {
    char *send, *recv;
    MPI_Datatype send_type, recv_type;
    int count, seed, is_in_place, is_inter;
    MPI_Op op;
    MPI_Comm comm;
    call_form form;
} scene;
extern scene now;

typedef struct {
    /* The calls that it proves, with spaces between them. */
    const char *names;
    void (*run)(void);
    int allows;
    call_form form;
} test_case;
/* Each list ends with an empty case. */
extern const test_case MESSAGES[], COLLECTIVES[], LOCAL_CALLS[], FILES[], ONE_SIDED[], REQUESTS[];

#define SENT now.send, now.count, now.send_type
#define RECEIVED now.recv, now.count, now.recv_type
#define NEXT ((rank + 1) % ranks)
#define PREVIOUS ((rank + ranks - 1) % ranks)
#define WORLD MPI_COMM_WORLD

/* main.c */
/* Both runs must see the same in the receive buffer now, and give the same numbers here. */
void observe(void), note(uint64_t number);
/* Gives the buffers new contents. */
void refill_send(void), refill_recv(void);
/* The address of an item. */
char *item(char *buffer, MPI_Datatype type, int index);

/* requests.c */
/* Completes a request by one of MPI's ways, which the seed picks. */
MPI_Status finish(MPI_Request *request);
/* Starts a persistent request twice, with new data each time, and frees it. */
void repeat(MPI_Request *request);

/* The cases below check their own results. */
/* special.c */
void threads(void), refusals(void), gpu_windows(void), huge(void), reset(void), failing_copies(void);
void allocations(void), query(void);
/* reach.c */
void scattered_records(void), displaced_shares(void), null_ranks(void), repeated_steps(void), spawned(void);
/* on_gpus.c */
void drawn_collectives(void), long_collectives(void), each_communicator(void), threads_on_gpus(void);
void late_ranks(void), finalize_at_exit(void), reset_after_collectives(void);
/* spinning.c */
void beside_a_kernel(void), beside_a_full_gpu(void), behind_the_default_stream(void), beside_a_capture(void);
/* predefined.c */
void predefined_types(void);
/* freed.c */
void freed_receives(void);
/* stalls.c */
void slow_freed_receive(void), slow_results(void);
/* throwing.c */
void throwing_handlers(void), throwing_operator(void);

/* exceptions.cc */
void throw_code(int code);
/* The code that a function throws, or 0. */
int thrown_by(void (*body)(void));
