/* Calls that must end while a kernel of the program's own waits for them, as one of NCCL's may. */
#include "calls.h"

enum { SHARE = 1 << 20, BLOCKS = 512, NON_BLOCKING = 1 };

/* It ends once its word is set, or after ten seconds. */
static const char SPINNER[] = ".version 7.0\n.target sm_52\n.address_size 64\n"
                              ".visible .entry spin_until_set(.param .u64 address) {\n"
                              "  .reg .pred %waits; .reg .u32 %word; .reg .u64 %at, %now, %end;\n"
                              "  ld.param.u64 %at, [address];\n"
                              "  mov.u64 %end, %globaltimer; add.u64 %end, %end, 10000000000;\n"
                              "again:\n"
                              "  ld.volatile.u32 %word, [%at]; mov.u64 %now, %globaltimer;\n"
                              "  setp.eq.u32 %waits, %word, 0; setp.lt.and.u64 %waits, %now, %end, %waits;\n"
                              "  @%waits bra again;\n"
                              "  ret;\n"
                              "}\n";

static void sum(buffer data) { MPI_Allreduce(MPI_IN_PLACE, data.at, 1, MPI_INT, MPI_SUM, WORLD); }
static void exchange(buffer data) { MPI_Alltoall(MPI_IN_PLACE, 0, MPI_BYTE, data.at, SHARE, MPI_BYTE, WORLD); }

static void receive_irregular_data(buffer data) {
    int lengths[BLOCKS], offsets[BLOCKS], len = 0;
    for (int block = 0; block < BLOCKS; block++) len += lengths[block] = 1 + block % 7, offsets[block] = 16 * block + block % 5;
    MPI_Datatype type;
    MPI_Type_indexed(BLOCKS, lengths, offsets, MPI_BYTE, &type), MPI_Type_commit(&type);
    char *sent = pattern(rank, len);
    MPI_Sendrecv(sent, len, MPI_BYTE, rank, 0, data.at, 1, type, rank, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Type_free(&type), free(sent);
}

/* Each of these needs a kernel of the shim's to be loaded. It is made on host memory, on the GPU beside rank 0's kernel, and
 * once more after that has ended. */
void beside_a_kernel(void) {
    void (*const calls[])(buffer) = {sum, exchange, receive_irregular_data};
    size_t len = (size_t)ranks * SHARE;
    buffer on_gpu = new_buffer(PLAIN, len), on_host = new_buffer(HOST, len);
    _Atomic int *word = (_Atomic int *)new_buffer(PINNED, sizeof *word).at;
    void *module, *spinner, *stream;
    CU(cuModuleLoadData, &module, SPINNER);
    CU(cuModuleGetFunction, &spinner, module, "spin_until_set");
    CU(cuStreamCreate, &stream, NON_BLOCKING);
    for (size_t index = 0; index < COUNT(calls); index++)
        for (int is_beside = 1; is_beside >= 0; is_beside--) {
            char *bytes = pattern(index * MOST_RANKS + rank, len);
            store(on_gpu, bytes, len), store(on_host, bytes, len), free(bytes);
            calls[index](on_host);
            *word = !is_beside;
            if (is_beside && rank == 0) CU(cuLaunchKernel, spinner, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&word}, NULL);
            double began = MPI_Wtime();
            calls[index](on_gpu);
            CHECK(!is_beside || MPI_Wtime() - began < 9);
            *word = 1;
            CU(cuStreamSynchronize, stream);
            CHECK(holds(on_gpu, on_host.at, len));
        }
}
