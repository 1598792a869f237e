/* usage: calls [host|managed|pool] plain|mixed|SPECIAL... [+PART...] [-PART...]
 *
 * `plain` runs each case with ints, all in GPU memory. `mixed` runs it in each way that it allows, and draws lots for
 * the memory of each buffer on each rank. Parts keep or drop the cases whose names have one of them. Each case
 * prints "NAME passed". With `host`, both runs use host memory, which shows whether a failure is Open MPI's own.
 * The other two words choose another kind of GPU memory. The rank in RANK_WITHOUT_SHIM drops LD_PRELOAD, and uses host
 * memory. */
#include <unistd.h>

#include "calls.h"

enum { SHORT = 3, LONG = 20000, MARGIN = 256, ROOM = 8 << 20 };

typedef enum { INTS, MANY_INTS, SEEDED, OTHER_SEEDED, AT_BOTTOM, FROM_HOST, WIDE, PLACED, SEEDED_PLACED, BETWEEN_GROUPS, WAYS } way;

scene now;
memory_kind memory = PLAIN;

/* The buffers of this run, and the bytes of each that are in use. */
static buffer sending, receiving;
static size_t used;
static uint64_t digest, fills;

void note(uint64_t number) { digest = (digest ^ number) * 0x100000001b3u + (digest >> 40); }

static void note_bytes(buffer data) {
    static uint64_t words[ROOM / 8];
    load(words, data, used);
    for (size_t index = 0; index < used / 8; index++) note(words[index]);
}

void observe(void) { note_bytes(receiving); }

static void refill(buffer data) {
    char *bytes = pattern(++fills * MOST_RANKS + rank, used);
    store(data, bytes, used);
    free(bytes);
}

void refill_send(void) { refill(sending); }
void refill_recv(void) { refill(receiving); }

char *item(char *base, MPI_Datatype type, int index) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(type, &lower, &extent);
    return (char *)((MPI_Aint)base + index * extent);
}

/* Adds the bytes of the data, whatever their datatype. It reads both buffers with the CPU, as a user's operator does. */
static void add_bytes(void *from, void *to, int *count, MPI_Datatype *type) {
    int size;
    MPI_Pack_size(*count, *type, MPI_COMM_SELF, &size);
    unsigned char *left = malloc(size), *right = malloc(size);
    MPI_Aint lower, extent;
    MPI_Type_get_true_extent(*type, &lower, &extent);
    if (size) (void)((volatile char *)from)[lower], (void)((volatile char *)to)[lower];
    MPI_Pack(from, *count, *type, left, size, &(int){0}, MPI_COMM_SELF);
    MPI_Pack(to, *count, *type, right, size, &(int){0}, MPI_COMM_SELF);
    for (int at = 0; at < size; at++) right[at] += left[at];
    MPI_Unpack(right, size, &(int){0}, to, *count, *type, MPI_COMM_SELF);
    free(left), free(right);
}

/* The same datatype at an absolute address. */
static MPI_Datatype at_address(MPI_Datatype type, char *address) {
    MPI_Type_create_hindexed_block(1, 1, (MPI_Aint[]){(MPI_Aint)address}, type, &type);
    MPI_Type_commit(&type);
    return type;
}

static uint64_t run_on(const test_case *test, scene plan, way how, buffer send, buffer recv) {
    int is_bottom = how == AT_BOTTOM || how == FROM_HOST;
    MPI_Aint lower, extent;
    MPI_Type_get_extent(plan.send_type, &lower, &extent);
    size_t offset = MARGIN + (lower < 0 ? -lower : 0) / 16 * 16 + 16;
    used = (offset + (lower > 0 ? lower : 0) + (size_t)(ranks + 2) * (plan.count + 1) * extent + MARGIN) / 8 * 8;
    CHECK(used <= ROOM);
    now = plan, sending = send, receiving = recv, digest = 0, fills = 1000 * plan.seed;
    now.send = send.at + offset, now.recv = recv.at + offset;
    if (is_bottom) {
        /* Some builds take two equal addresses for MPI_IN_PLACE, so the two lie a little apart. */
        MPI_Aint base = how == FROM_HOST ? (MPI_Aint)&digest : (MPI_Aint)MPI_BOTTOM;
        now.send_type = at_address(now.send_type, now.send - base - 64);
        now.recv_type = at_address(now.recv_type, now.recv - base);
        now.send = (char *)(base + 64), now.recv = (char *)base;
    }
    refill_send(), refill_recv();
    test->run();
    observe(), note_bytes(sending);
    if (is_bottom) MPI_Type_free(&now.send_type), MPI_Type_free(&now.recv_type);
    return digest;
}

static void compare(const test_case *test, way how, int is_mixed) {
    static const int NEEDS[WAYS] = {[AT_BOTTOM] = BOTTOM, [FROM_HOST] = BOTTOM, [PLACED] = IN_PLACE, [SEEDED_PLACED] = IN_PLACE, [BETWEEN_GROUPS] = INTER};
    static buffer host[2], gpu[2];
    static MPI_Comm halves;
    static MPI_Op user_op;
    static int seed;
    if (!seed++) {
        for (int side = 0; side < 2; side++) host[side] = new_buffer(HOST, ROOM), gpu[side] = new_buffer(memory, ROOM);
        MPI_Op_create(add_bytes, 1, &user_op);
        MPI_Comm_split(WORLD, rank % 2, rank, &halves);
        if (ranks > 1) MPI_Intercomm_create(halves, 0, WORLD, !(rank % 2), 0, &halves);
    }
    int is_seeded = (how >= SEEDED && how <= WIDE) || how == SEEDED_PLACED;
    if (NEEDS[how] & ~test->allows || (how == BETWEEN_GROUPS && ranks == 1)) return;
    if (is_seeded && test->allows & PLAIN_ONLY) return;

    scene plan = {.send_type = MPI_INT, .count = how == MANY_INTS ? LONG : SHORT, .seed = seed, .op = MPI_SUM};
    plan.is_in_place = NEEDS[how] == IN_PLACE, plan.is_inter = how == BETWEEN_GROUPS;
    plan.comm = plan.is_inter ? halves : WORLD, plan.form = test->form;
    seed_types(seed, 0);
    if (is_seeded) {
        if (test->allows & ANY_TYPE) plan.send_type = random_type(1 + below(2)), plan.op = user_op;
        else MPI_Type_vector(2 + below(50), 1 + below(3), 4, MPI_INT, &plan.send_type);
        if (test->allows & NO_LEAD && test->form != BLOCKING) {
            MPI_Aint lead, extent;
            MPI_Type_get_true_extent(plan.send_type, &lead, &extent);
            plan.send_type = at_address(plan.send_type, (char *)-lead);
        }
        plan.send_type = spaced(plan.send_type, 4 * below(3) + (how == WIDE ? 8192 : 0));
        MPI_Type_commit(&plan.send_type);
        plan.count = 2 + below(4);
    }
    plan.recv_type = plan.send_type;
    /* Each bit puts one buffer of one rank on the host. One rank keeps both of its own on the GPU. */
    int on_host = is_mixed && rank != below(ranks) ? next_random(&(uint64_t){seed * MOST_RANKS + rank}) % 4 : 0;
    if (is_mixed && how == OTHER_SEEDED) on_host = 1 + (seed + rank) % 2;
    uint64_t expected = run_on(test, plan, how, host[0], host[1]);
    if (expected != run_on(test, plan, how, (on_host & 1 ? host : gpu)[0], (on_host & 2 ? host : gpu)[1])) {
        fprintf(stderr, "rank %d: %s differs: way %d, seed %d, host buffers %d\n", rank, test->names, how, seed, on_host);
        exit(1);
    }
}

static int is_chosen(const char *names, int count, char **words) {
    int is_narrowed = 0, is_named = 0;
    for (int index = 1; index < count; index++) {
        int matches = strstr(names, words[index] + 1) != NULL;
        if (words[index][0] == '-' && matches) return 0;
        if (words[index][0] == '+') is_narrowed = 1, is_named |= matches;
    }
    return is_named || !is_narrowed;
}

static void say_passed(const char *names) {
    MPI_Barrier(WORLD);
    if (rank == 0) printf("%s passed\n", names);
}

int main(int count, char **words) {
    static const test_case *const LISTS[] = {MESSAGES, COLLECTIVES, LOCAL_CALLS, FILES, ONE_SIDED, REQUESTS};
    static const struct { const char *name; void (*run)(void); } SPECIALS[] = {
        {"threads", threads}, {"refusals", refusals}, {"gpu_windows", gpu_windows}, {"huge", huge},
        {"reset", reset}, {"failing_copies", failing_copies}, {"allocations", allocations}, {"query", query},
        {"predefined_types", predefined_types},
        {"freed_receives", freed_receives},
        {"threads_slow_freed_receive", slow_freed_receive}, {"threads_slow_results", slow_results},
        {"throwing_handlers", throwing_handlers}, {"throwing_operator", throwing_operator},
        {"scattered_records", scattered_records}, {"displaced_shares", displaced_shares}, {"null_ranks", null_ranks},
        {"repeated_steps", repeated_steps}, {"spawned", spawned}, {"drawn_collectives", drawn_collectives},
        {"finalize_at_exit", finalize_at_exit}, {"long_collectives", long_collectives}, {"each_communicator", each_communicator},
        {"threads_on_gpus", threads_on_gpus}, {"late_ranks", late_ranks}, {"reset_after_collectives", reset_after_collectives},
        {"beside_a_kernel", beside_a_kernel}, {"beside_a_full_gpu", beside_a_full_gpu}, {"beside_a_capture", beside_a_capture},
        {"behind_the_default_stream", behind_the_default_stream},
    };
    int given, wanted = count > 1 && strstr(words[1], "threads") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
    const char *bare = getenv("RANK_WITHOUT_SHIM"), *own = getenv("OMPI_COMM_WORLD_RANK");
    if (bare && own && !strcmp(bare, own)) {
        if (getenv("LD_PRELOAD")) CHECK(!unsetenv("LD_PRELOAD") && !execv(words[0], words));
        memory = HOST;
    }
    setlinebuf(stdout);
    start_gpu();
    MPI_Init_thread(NULL, NULL, wanted, &given);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(given >= wanted && ranks <= MOST_RANKS);
    for (int index = 1; index < count; index++) {
        int is_mixed = !strcmp(words[index], "mixed"), is_known = !!strchr("+-", words[index][0]);
        if (!strcmp(words[index], "host")) memory = HOST, is_known = 1;
        if (!strcmp(words[index], "managed")) memory = MANAGED, is_known = 1;
        if (!strcmp(words[index], "pool")) memory = POOL, is_known = 1;
        for (size_t list = 0; list < COUNT(LISTS) && (is_mixed || !strcmp(words[index], "plain")); list++)
            for (const test_case *test = LISTS[list]; test->run; test++) {
                if (!is_chosen(test->names, count, words) || (LISTS[list] == REQUESTS && !is_mixed)) continue;
                for (way how = INTS; how < (is_mixed ? WAYS : SEEDED); how++) compare(test, how, is_mixed);
                say_passed(test->names);
                is_known = 1;
            }
        for (size_t special = 0; special < COUNT(SPECIALS); special++)
            if (!strcmp(words[index], SPECIALS[special].name)) SPECIALS[special].run(), is_known = 1;
        CHECK(is_known);
        say_passed(words[index]);
    }
    return MPI_Finalize();
}
