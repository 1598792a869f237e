/* Ranks that share the file JOB_FILE, as rank JOB_RANK of JOB_RANKS. No launcher ends the job when one dies. */
#include "job.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#define DEPTH 8
#define MAX_BYTES 65536

static struct board {
    _Atomic uint64_t started;
    char slots[DEPTH][MAX_BYTES];
} *boards;

typedef struct {
    uint64_t number;
    char *to;
    size_t len;
} gathering;

static const char *variable(const char *name) {
    CHECK(getenv(name));
    return getenv(name);
}

void meet(void) {
    rank = atoi(variable("JOB_RANK"));
    ranks = atoi(variable("JOB_RANKS"));
    int file = open(variable("JOB_FILE"), O_RDWR | O_CREAT, 0600);
    CHECK(file >= 0 && ftruncate(file, ranks * sizeof *boards) == 0);
    boards = mmap(NULL, ranks * sizeof *boards, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(boards != MAP_FAILED && close(file) == 0);
}

ucc_status_t gather_start(void *from, void *to, size_t len, void *unused, void **request) {
    (void)unused;
    gathering *g = *request = malloc(sizeof *g);
    *g = (gathering){boards[rank].started, to, len};
    CHECK(len <= MAX_BYTES);
    memcpy(boards[rank].slots[g->number % DEPTH], from, len);
    boards[rank].started++;
    return UCC_OK;
}

ucc_status_t gather_test(void *request) {
    gathering *g = request;
    for (int peer = 0; peer < ranks; peer++)
        if (boards[peer].started <= g->number) return give_way(), UCC_INPROGRESS;
    for (int peer = 0; peer < ranks; peer++)
        memcpy(g->to + peer * g->len, boards[peer].slots[g->number % DEPTH], g->len);
    return UCC_OK;
}

ucc_status_t gather_free(void *request) { return free(request), UCC_OK; }

void part(void) { munmap(boards, ranks * sizeof *boards); }
