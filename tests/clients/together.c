/* Two ranks under mpirun, each with all four libraries live at once, and each library moving checked data. */
#include "ucc/buffers.h"

#include <mpi.h>
#include <putlane.h>
#include <putlane/nccl_net.h>

#define LEN 100000

static void open_mpi(void) {
    static char bytes[LEN], got[LEN];
    char *from = allocate(GPU, LEN), *to = allocate(GPU, LEN);
    MPI_Datatype odd;
    MPI_Type_vector(LEN / 16, 8, 16, MPI_BYTE, &odd);
    MPI_Type_commit(&odd);
    store(GPU, from, memset(bytes, 1 + rank, LEN), LEN);
    store(GPU, to, got, LEN);
    MPI_Sendrecv(from, 1, odd, !rank, 0, to, 1, odd, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    load(GPU, got, to, LEN);
    for (int at = 0; at < LEN; at++) CHECK(got[at] == (at % 16 < 8 ? 1 + !rank : 0));
}

static int allgather(const void *mine, void *all, size_t size, void *user) {
    (void)user;
    return MPI_Allgather(mine, size, MPI_BYTE, all, size, MPI_BYTE, MPI_COMM_WORLD);
}

int main(void) {
    start_job(UCC_THREAD_SINGLE);
    buffer *source = new_buffer(MALLOC, ROOM(LEN)), *target = new_buffer(MALLOC, ROOM(LEN));
    exchange e = plan(UCC_COLL_TYPE_ALLTOALL, source, target, LEN);
    run_verified(&e);

    putlane_group_t *group;
    putlane_window_t *window;
    void *memory;
    CHECK(!putlane_group_create(rank, ranks, allgather, NULL, 60000, &group) && !putlane_alloc_host(64, &memory));
    CHECK(!putlane_window_register(group, memory, 64, &window));

    const putlane_NetV12 *net = &ncclNetPlugin_v12;
    static char handle[128], message[LEN];
    void *plugin, *listener = NULL, *comm = NULL, *region, *request = NULL, *data = message;
    size_t len = LEN;
    int tag = 0, done = 0;
    CHECK(!net->init(&plugin, 0, NULL, NULL, NULL) && (rank || !net->listen(plugin, 0, handle, &listener)));
    MPI_Bcast(handle, sizeof handle, MPI_BYTE, 0, MPI_COMM_WORLD);
    while (!comm) CHECK(!(rank ? net->connect(plugin, 0, handle, &comm, NULL) : net->accept(listener, &comm, NULL)));
    CHECK(!net->reg_mr(comm, memset(message, 7 * rank, LEN), LEN, 1, &region));
    while (rank && !request) CHECK(!net->isend(comm, data, len, tag, region, NULL, &request));
    while (!request) CHECK(!net->irecv(comm, 1, &data, &len, &tag, &region, NULL, &request));
    while (!done) CHECK(!net->test(request, &done, NULL));
    for (int at = 0; at < LEN; at++) CHECK(message[at] == 7);

    CHECK(!putlane_put_signal(window, !rank, 0, &rank, sizeof rank, 56, 1) && !putlane_wait_signal(window, 56, 1, 60000));
    CHECK(*(int *)memory == !rank);
    open_mpi();
    run_verified(&e);

    CHECK(!net->dereg_mr(comm, region) && !net->close_send(comm) && !net->finalize(plugin));
    CHECK(!putlane_window_deregister(window, 60000) && !putlane_group_destroy(group));
    drop_buffer(source);
    drop_buffer(target);
    end_job();
}
