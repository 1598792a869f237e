/* What teams take is given back, and what the system denies has an error or another way. */
#include "scenarios.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <limits.h>
#include <malloc.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define BLOCK 40000

/* Every other team fails: it ends while it connects or with a request in flight, or loses that request's memory. */
static void team_cycle(int cycle) {
    int failure = cycle % 2 ? cycle / 2 % 3 : -1;
    team = new_team(UCC_COLLECTIVE_POST_ORDERED);
    /* Every other pair of teams has private memory in place of shareable. */
    buffer *b = new_buffer(target->kind == SHAREABLE && cycle % 4 > 1 ? MALLOC : target->kind, ROOM(BLOCK));
    exchange e = failure == 0 ? plan(ALLTOALL, source, b, BLOCK) : warmed_up(b, BLOCK);
    ucc_coll_req_h request = init(&e);
    bool fails = failure >= 0 && cycle / 6 % ranks == rank;
    if (fails) OK(ucc_collective_post(request));
    if (fails && failure == 2) unmap(&b->local);
    destroy_team(team);
    CHECK(fails == (ucc_collective_test(request) < UCC_OK));
    OK(ucc_collective_finalize(request));
    drop_buffer(b);
}

typedef struct {
    long files, threads, mappings, heap, resident;
} holdings;

/* The fake driver's GPU memory shows in the files and the mappings, as does all shared memory. */
static holdings after_cycles(int count, long usual_threads) {
    printf("%d cycles\n", count);
    for (int cycle = 0; cycle < count; cycle++) team_cycle(cycle);
    /* A thread is listed for a moment after it has been joined. */
    usleep(20000);
    for (int tries = 0; tries < 500 && entries_in("/proc/self/task") > usual_threads; tries++) usleep(10000);
    long pages, shared;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%*d %ld %ld", &pages, &shared) == 2 && fclose(file) == 0);
    struct mallinfo2 heap = mallinfo2();
    holdings held = {entries_in("/proc/self/fd"), entries_in("/proc/self/task"), mappings_named(""),
                     heap.uordblks + heap.hblkhd, (pages - shared) * sysconf(_SC_PAGESIZE)};
    printf("%ld files, %ld threads, %ld mappings, a heap of %ld, %ld resident\n", held.files, held.threads,
           held.mappings, held.heap, held.resident);
    return held;
}

void team_cycles(void) {
    ucc_team_h first = team;
    holdings before = after_cycles(12, INT_MAX), after = after_cycles(number_in("JOB_CYCLES"), before.threads);
    CHECK(after.files == before.files && after.threads <= before.threads && after.mappings <= before.mappings + 4);
    /* In 1000 cycles, one of malloc's smallest blocks for each failure of one kind would be more. */
    CHECK(after.heap < before.heap + 4096 && after.resident < before.resident + (1 << 20));
    team = first;
}

/* Each step of connecting gets its turn to fail: on rank 0 alone, and now and then on all. */
void few_descriptors(void) {
    struct rlimit usual, low;
    CHECK(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    exchange e = plan(ALLTOALL, source, target, BLOCK);
    for (int attempt = 0;; attempt++) {
        low = usual;
        low.rlim_cur = entries_in("/proc/self/fd") - 1 + attempt * number_in("JOB_STEP");
        prepare(&e);
        CHECK(attempt < 40 && setrlimit(RLIMIT_NOFILE, rank == 0 || attempt % 3 == 2 ? &low : &usual) == 0);
        double start = now();
        ucc_status_t status = run(&e.args), all[MAX_RANKS];
        CHECK(now() < start + 5 && setrlimit(RLIMIT_NOFILE, &usual) == 0);
        gather(&status, all, sizeof status);
        CHECK((status == UCC_OK) == (all[0] == UCC_OK));
        if (status == UCC_OK) return verify(&e);
        CHECK(status == UCC_ERR_NO_RESOURCE || status == UCC_ERR_NO_MESSAGE);
        puts("the attempt failed");
        renew_team();
    }
}

/* The first blocks may leave before the ranks have agreed on pulls. */
void long_blocks(void) {
    for (int round = 0; round < 3; round++) warmed_up(target, LARGEST), progress_for(0.002);
}

/* Blocks that are long enough to be pulled, with staged and inline ones between them. */
void blocks_in_flight(void) {
    size_t blocks[] = {200000, 3000, 200000, 8, 200000, 200000, 3000}, used = 0;
    exchange all[COUNT(blocks)];
    ucc_coll_req_h requests[COUNT(blocks)];
    for (size_t index = 0; index < COUNT(blocks); index++) {
        all[index] = plan(ALLTOALL, source, target, blocks[index]);
        move_by(&all[index], used);
        used += ROOM(blocks[index]);
        requests[index] = post(&all[index]);
    }
    for (size_t index = 0; index < COUNT(blocks); index++) {
        OK(finish(requests[index]));
        verify(&all[index]);
    }
}

/* From here on the system refuses cross-memory attach, as a container's seccomp profile may. */
void no_ptrace(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(steps), steps}) == 0);
}

/* Children run the exit handlers, as a data loader's workers do, first while the team connects. */
void fork_and_exit(void) {
    exchange e = plan(ALLTOALL, source, target, LARGEST);
    for (int round = 0; round < 3; round++) {
        ucc_coll_req_h request = post(&e);
        int status;
        pid_t child = fork();
        if (child == 0) exit(0);
        CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
        OK(finish(request));
        verify(&e);
    }
    /* The counters that show the lane are printed when the last team ends. */
    recover();
    if (rank == 0) post(&e);
    barrier();
    exit(0);
}
