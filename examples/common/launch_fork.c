/* Forks the ranks, and gathers through memory that they share. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launch.h"

enum { SLOT_BYTES = 1024, GRACE_SECONDS = 10 };

/* A rank can be one gather ahead of another, so each has two places. */
static struct slot {
    unsigned gathers;
    char bytes[2][SLOT_BYTES];
} *slots;

void launch(int count) {
    slots = mmap(NULL, count * sizeof *slots, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (slots == MAP_FAILED) fail("no memory for %d ranks", count);
    fflush(stdout);
    pid_t parent = getpid();
    for (ranks = count, rank = 0; rank < ranks; rank++) {
        pid_t child = fork();
        if (child < 0) fail("fork failed");
        if (child > 0) continue;
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent) _exit(1);
        return;
    }
    /* After a failure the other ranks get some time to report it, and then die with us. */
    int status, has_failed = 0;
    while (wait(&status) > 0)
        if (status && !has_failed++) alarm(GRACE_SECONDS);
    exit(has_failed > 0);
}

int allgather(const void *mine, void *all, size_t size, void *user) {
    (void)user;
    if (size > SLOT_BYTES) return 1;
    unsigned gather = slots[rank].gathers + 1;
    memcpy(slots[rank].bytes[gather % 2], mine, size);
    __atomic_store_n(&slots[rank].gathers, gather, __ATOMIC_RELEASE);
    for (int other = 0; other < ranks; other++) {
        while (__atomic_load_n(&slots[other].gathers, __ATOMIC_ACQUIRE) < gather) usleep(10);
        memcpy((char *)all + other * size, slots[other].bytes[gather % 2], size);
    }
    return 0;
}

void finish(int status) { exit(status); }
