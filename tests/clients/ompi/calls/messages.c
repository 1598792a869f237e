/* Point-to-point calls, around a ring. */
#include "calls.h"

#define TO_NEXT NEXT, 0, WORLD
#define FROM_PREVIOUS PREVIOUS, 0, WORLD

typedef int blocking_send(const void *, int, MPI_Datatype, int, int, MPI_Comm);
typedef int requested_send(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

/* The receive is posted first, as a ready send needs. */
static void ring(blocking_send *send, requested_send *immediate, requested_send *persistent) {
    MPI_Request requests[2];
    if (now.form == PERSISTENT) {
        MPI_Recv_init(RECEIVED, FROM_PREVIOUS, &requests[0]);
        persistent(SENT, TO_NEXT, &requests[1]);
    }
    for (int round = 0; round < 2; round++) {
        refill_send();
        if (now.form == PERSISTENT) MPI_Start(&requests[0]);
        else MPI_Irecv(RECEIVED, FROM_PREVIOUS, &requests[0]);
        MPI_Barrier(WORLD);
        if (now.form == BLOCKING) send(SENT, TO_NEXT);
        if (now.form == IMMEDIATE) immediate(SENT, TO_NEXT, &requests[1]);
        if (now.form == PERSISTENT) MPI_Startall(1, &requests[1]);
        MPI_Status status = finish(&requests[0]);
        int count;
        MPI_Get_count(&status, now.recv_type, &count);
        CHECK(count == now.count && status.MPI_SOURCE == PREVIOUS);
        if (now.form != BLOCKING) finish(&requests[1]);
    }
    if (now.form == PERSISTENT) MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
}

static void standard(void) { ring(MPI_Send, MPI_Isend, MPI_Send_init); }
static void synchronous(void) { ring(MPI_Ssend, MPI_Issend, MPI_Ssend_init); }
static void ready(void) { ring(MPI_Rsend, MPI_Irsend, MPI_Rsend_init); }

static void buffered(void) {
    static char room[4 << 20];
    MPI_Buffer_attach(room, sizeof room);
    ring(MPI_Bsend, MPI_Ibsend, MPI_Bsend_init);
    MPI_Buffer_detach(&(void *){0}, &(int){0});
}

static void receive(void) {
    MPI_Request sent;
    MPI_Isend(SENT, TO_NEXT, &sent);
    MPI_Recv(RECEIVED, FROM_PREVIOUS, MPI_STATUS_IGNORE);
    finish(&sent);
}

static void matched(void) {
    MPI_Request sent, received;
    MPI_Message message;
    MPI_Isend(SENT, TO_NEXT, &sent);
    MPI_Mprobe(FROM_PREVIOUS, &message, MPI_STATUS_IGNORE);
    if (now.form == BLOCKING) MPI_Mrecv(RECEIVED, &message, MPI_STATUS_IGNORE);
    else MPI_Imrecv(RECEIVED, &message, &received), finish(&received);
    finish(&sent);
}

static void both_ways(void) { MPI_Sendrecv(SENT, NEXT, 0, RECEIVED, FROM_PREVIOUS, MPI_STATUS_IGNORE); }
static void replace(void) { MPI_Sendrecv_replace(RECEIVED, NEXT, 0, FROM_PREVIOUS, MPI_STATUS_IGNORE); }

#if OMPI_MAJOR_VERSION >= 5
static void immediate_both_ways(void) {
    MPI_Request request;
    MPI_Isendrecv(SENT, NEXT, 0, RECEIVED, FROM_PREVIOUS, &request);
    finish(&request);
    MPI_Isendrecv_replace(RECEIVED, NEXT, 0, FROM_PREVIOUS, &request);
    finish(&request);
}

/* The data is made after the start, and must be seen to have arrived before the wait. */
static void partitioned(void) {
    enum { PARTS = 3 };
    MPI_Request sent, received;
    MPI_Psend_init(now.send, PARTS, now.count, now.send_type, TO_NEXT, MPI_INFO_NULL, &sent);
    MPI_Precv_init(now.recv, PARTS, now.count, now.recv_type, FROM_PREVIOUS, MPI_INFO_NULL, &received);
    for (int round = 0; round < 2; round++) {
        MPI_Start(&received), MPI_Start(&sent);
        refill_send();
        MPI_Pready(2, sent);
        if (round) MPI_Pready_range(0, 1, sent);
        else MPI_Pready_list(2, (int[]){1, 0}, sent);
        for (int part = 0, has_arrived; round && part < PARTS; part += has_arrived) MPI_Parrived(received, part, &has_arrived);
        if (round) observe();
        MPI_Wait(&sent, MPI_STATUS_IGNORE), MPI_Wait(&received, MPI_STATUS_IGNORE);
        observe();
    }
    MPI_Request_free(&sent), MPI_Request_free(&received);
}
#endif

const test_case MESSAGES[] = {
    {"MPI_Send", standard, MOVES, BLOCKING},
    {"MPI_Isend MPI_Irecv", standard, MOVES, IMMEDIATE},
    {"MPI_Send_init MPI_Recv_init", standard, MOVES, PERSISTENT},
    {"MPI_Ssend", synchronous, MOVES, BLOCKING},
    {"MPI_Issend", synchronous, MOVES, IMMEDIATE},
    {"MPI_Ssend_init", synchronous, MOVES, PERSISTENT},
    {"MPI_Rsend", ready, MOVES, BLOCKING},
    {"MPI_Irsend", ready, MOVES, IMMEDIATE},
    {"MPI_Rsend_init", ready, MOVES, PERSISTENT},
    {"MPI_Bsend", buffered, MOVES, BLOCKING},
    {"MPI_Ibsend", buffered, MOVES, IMMEDIATE},
    {"MPI_Bsend_init", buffered, MOVES, PERSISTENT},
    {"MPI_Recv", receive, MOVES, BLOCKING},
    {"MPI_Mrecv", matched, MOVES, BLOCKING},
    {"MPI_Imrecv", matched, MOVES, IMMEDIATE},
    {"MPI_Sendrecv", both_ways, MOVES, BLOCKING},
    {"MPI_Sendrecv_replace", replace, MOVES, BLOCKING},
#if OMPI_MAJOR_VERSION >= 5
    {"MPI_Isendrecv MPI_Isendrecv_replace", immediate_both_ways, MOVES, IMMEDIATE},
    {"MPI_Psend_init MPI_Precv_init", partitioned, PLAIN_ONLY, PERSISTENT},
#endif
    {0},
};
