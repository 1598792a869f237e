/* Callers without the secret, at the listeners that this rank's own putlane opens. */
#include "scenarios.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_FILE 256
/* At each listener: more than it keeps waiting and its kernel queue holds. */
#define CROWD 200

static bool listens(int file) {
    int answer = 0;
    return getsockopt(file, SOL_SOCKET, SO_ACCEPTCONN, &answer, &(socklen_t){sizeof answer}) == 0 && answer;
}

/* It says nothing, junk, or the start of a greeting. Returns -1 if the listener's queue is full. */
static int call(int listener, int kind) {
    struct sockaddr_storage address = {0};
    socklen_t len = sizeof address;
    CHECK(getsockname(listener, (struct sockaddr *)&address, &len) == 0);
    /* A socket file is renamed once it listens. */
    if (address.ss_family == AF_UNIX) memset((char *)&address + (len -= 4) - 1, 0, 4);
    int stranger = socket(address.ss_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    CHECK(stranger >= 0);
    if (connect(stranger, (struct sockaddr *)&address, len) != 0 && errno != EINPROGRESS) {
        CHECK(errno == EAGAIN);
        return close(stranger), -1;
    }
    const char *openings[] = {"", "these bytes are not a greeting of any version of putlane", "PL"};
    send(stranger, openings[kind], strlen(openings[kind]), MSG_NOSIGNAL);
    return stranger;
}

/* Rank 0 has its crowd before the others come to the team's first collective. */
void strangers(void) {
    bool was_listening[MAX_FILE];
    int crowd[2 * CROWD], count = 0;
    exchange e = plan(ALLTOALL, source, target, 50000);
    for (int file = 0; file < MAX_FILE; file++) was_listening[file] = listens(file);
    ucc_coll_req_h request = rank == 0 ? post(&e) : NULL;
    int open = entries_in("/proc/self/fd");
    for (int file = 0; file < MAX_FILE; file++) {
        if (was_listening[file] || !listens(file)) continue;
        CHECK(count + CROWD <= (int)COUNT(crowd));
        for (int index = 0; index < CROWD; index++) {
            CHECK((crowd[count++] = call(file, index % 3)) >= 0);
            ucc_context_progress(context);
        }
    }
    /* 64 may wait at each listener, and libucc may have connected meanwhile. */
    CHECK(rank != 0 || (count > 0 && entries_in("/proc/self/fd") <= open + count + 64 * (count / CROWD) + 8));
    barrier();
    OK(finish(request ? request : post(&e)));
    verify(&e);
    for (int index = 0; index < count; index++) {
        CHECK(recv(crowd[index], &(char){0}, 1, 0) <= 0);
        close(crowd[index]);
    }
    if (rank == 0) printf("%d strangers got nothing\n", count);
}
