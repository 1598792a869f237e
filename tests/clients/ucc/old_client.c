/* An alltoall on a UCC from before the memory map API, with arguments that end where their page does. */
#include "job.h"

#include <sys/mman.h>
#include <unistd.h>

int main(void) {
    start_job(UCC_THREAD_SINGLE);
    size_t page = sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    ucc_coll_args_t *args = (ucc_coll_args_t *)(pages + page) - 1;
    int32_t from[MAX_RANKS], to[MAX_RANKS];
    /* The bits that later releases use for handles mean nothing here. */
    for (uint64_t mask = 0; mask <= 3 << 5; mask += 3 << 5) {
        for (int peer = 0; peer < ranks; peer++) from[peer] = 100 * rank + peer, to[peer] = -1;
        *args = (ucc_coll_args_t){
            .mask = mask,
            .coll_type = UCC_COLL_TYPE_ALLTOALL,
            .src.info = {from, ranks, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST},
            .dst.info = {to, ranks, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST},
        };
        OK(run(args));
        for (int peer = 0; peer < ranks; peer++) CHECK(to[peer] == 100 * peer + rank);
    }
    end_job();
}
