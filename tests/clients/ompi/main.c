/* usage: client [early] WORD...
 *
 * A word is a kind of memory, which holds for the cases behind it, or a case. Each case verifies its data and
 * prints "NAME passed". The CUDA context is made at its first use, or with `early` before MPI_Init. */
#include "client.h"

#define CASE(name) {#name, name}

memory_kind memory = PLAIN;

static const char *const KINDS[] = {"host", "plain", "vmm", "pool", "managed", "pinned"};
static const struct { const char *name; void (*run)(void); } CASES[] = {
    CASE(vector), CASE(allreduce), CASE(alltoall), CASE(self_alltoall), CASE(shift), CASE(scattered), CASE(threads),
    CASE(reset), CASE(idle), CASE(async_copy), CASE(extra_users), CASE(datatypes), CASE(few_queries),
    CASE(subarray), CASE(indexed), CASE(structs), CASE(timing),
    CASE(in_place_reduce_scatter), CASE(padded_reduce_scatter), CASE(displaced_reductions), CASE(empty_windows),
    CASE(empty_messages),
};

static void obey(const char *word) {
    for (size_t kind = 0; kind < COUNT(KINDS); kind++)
        if (!strcmp(word, KINDS[kind])) return (void)(memory = kind);
    size_t index = 0;
    while (strcmp(word, CASES[index].name)) CHECK(++index < COUNT(CASES));
    CASES[index].run();
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("%s passed\n", word);
    /* Else a rank that crashes in the next case can end the job before that line is out. */
    MPI_Barrier(MPI_COMM_WORLD);
}

int main(int count, char **words) {
    int is_early = count > 1 && !strcmp(words[1], "early"), wanted = MPI_THREAD_SINGLE, given;
    for (int index = 1; index < count; index++)
        if (!strcmp(words[index], "threads")) wanted = MPI_THREAD_MULTIPLE;
    setlinebuf(stdout);
    if (is_early) start_gpu();
    MPI_Init_thread(NULL, NULL, wanted, &given);
    CHECK(given >= wanted);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(ranks == 2 || !strcmp(words[count - 1], "timing"));
    for (int index = 1 + is_early; index < count; index++) obey(words[index]);
    return MPI_Finalize();
}
