/* Receives whose requests are freed. The data must be there once any later call shows that it has arrived. */
#include <unistd.h>

#include "calls.h"

enum { ROUNDS = 4, LEN = 64, DATA = 1, LATER };
typedef enum { RECV, SENDRECV, PROBE, IPROBE, MPROBE, IMPROBE, WAIT, GET_STATUS, BARRIER, BCAST, SPLIT, SIGNS } sign;

static void collective(sign how, int sender) {
    MPI_Comm part;
    if (how == BARRIER) MPI_Barrier(WORLD);
    if (how == BCAST) MPI_Bcast(&(int){0}, 1, MPI_INT, sender, WORLD);
    if (how == SPLIT) MPI_Comm_split(WORLD, 0, 0, &part), MPI_Comm_free(&part);
}

/* Returns as soon as one call has shown the later message, and leaves the rest of its receipt to the caller. */
static void await(sign how, int sender, MPI_Message *message, MPI_Request *request) {
    static int word;
    int is_there = 0;
    if (how == RECV) MPI_Recv(&word, 1, MPI_INT, sender, LATER, WORLD, MPI_STATUS_IGNORE);
    if (how == SENDRECV)
        MPI_Sendrecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, &word, 1, MPI_INT, sender, LATER, WORLD, MPI_STATUS_IGNORE);
    if (how == PROBE) MPI_Probe(sender, LATER, WORLD, MPI_STATUS_IGNORE);
    while (how == IPROBE && !is_there) MPI_Iprobe(sender, LATER, WORLD, &is_there, MPI_STATUS_IGNORE);
    if (how == MPROBE) MPI_Mprobe(sender, LATER, WORLD, message, MPI_STATUS_IGNORE);
    while (how == IMPROBE && !is_there) MPI_Improbe(sender, LATER, WORLD, &is_there, message, MPI_STATUS_IGNORE);
    if (how == WAIT || how == GET_STATUS) MPI_Irecv(&word, 1, MPI_INT, sender, LATER, WORLD, request);
    if (how == WAIT) MPI_Wait(request, MPI_STATUS_IGNORE);
    while (how == GET_STATUS && !is_there) MPI_Request_get_status(*request, &is_there, MPI_STATUS_IGNORE);
    collective(how, sender);
}

/* Rank 0 receives half of what it has room for. Returns whether it then saw the right bytes. */
static int is_fresh(sign how, int sender, int round) {
    char *sent = pattern(how * ROUNDS + round, LEN), *expected = pattern(0, LEN);
    buffer data = filled(memory, expected, LEN);
    MPI_Request request = MPI_REQUEST_NULL, later = MPI_REQUEST_NULL;
    MPI_Message message = MPI_MESSAGE_NULL;
    int word = 0, is_right = 1;
    memcpy(expected, sent, LEN / 2);
    if (rank == 0) {
        if (round % 2) MPI_Recv_init(data.at, LEN, MPI_BYTE, sender, DATA, WORLD, &request), MPI_Start(&request);
        else MPI_Irecv(data.at, LEN, MPI_BYTE, sender, DATA, WORLD, &request);
        MPI_Request_free(&request);
        if (sender != 0) MPI_Send(NULL, 0, MPI_INT, sender, 0, WORLD);
    }
    if (rank == sender) {
        if (sender != 0) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Send(sent, LEN / 2, MPI_BYTE, 0, DATA, WORLD);
        if (how < BARRIER) MPI_Isend(&word, 1, MPI_INT, 0, LATER, WORLD, &later);
    }
    if (rank == 0) {
        /* Both messages are to be found in one look at the transport. */
        usleep(5000);
        await(how, sender, &message, &request);
        is_right = holds(data, expected, LEN);
        if (how == PROBE || how == IPROBE) MPI_Recv(&word, 1, MPI_INT, sender, LATER, WORLD, MPI_STATUS_IGNORE);
        if (message != MPI_MESSAGE_NULL) MPI_Mrecv(&word, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        collective(how, sender);
    }
    MPI_Wait(&later, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    free(sent), free(expected);
    return is_right;
}

void freed_receives(void) {
    int stale = 0;
    for (int sender = 0; sender < 2; sender++)
        for (sign how = RECV; how < SIGNS; how++)
            for (int round = 0; round < ROUNDS; round++)
                if (!is_fresh(how, sender, round)) stale++, printf("old data: sender %d, sign %d\n", sender, how);
    CHECK(stale == 0);
}
