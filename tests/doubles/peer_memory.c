/* Lets a Soft-RoCE adapter reach the fake CUDA driver's memory, as nvidia_peermem and DMA-BUF let a real one reach a
 * GPU's. It is preloaded over libibverbs. The CPU still faults on a GPU address, so UCX cannot copy it unnoticed.
 *
 *   FAKE_CUDA_DMA_BUF       makes DMA-BUF the only way
 *   FAKE_PEER_MEMORY_FULL   refuses all GPU memory, as when the GPU's window on the bus is used up
 *   FAKE_PEER_MEMORY_QPS    prints the attributes that the kernel holds for each RC queue pair, once it can send
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void *symbol_of(const char *library, const char *name) {
    void *loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    return loaded ? dlsym(loaded, name) : NULL;
}
#define REAL(name) ((__typeof__(name) *)symbol_of("libibverbs.so.1", #name))

static void *pages_of(uint64_t address) {
    void *(*find)(uint64_t) = symbol_of("libcuda.so.1", "fake_pages_of");
    return find ? find(address) : NULL;
}

static struct ibv_mr *pin(struct ibv_pd *pd, void *pages, size_t len, uint64_t iova, unsigned access) {
    if (!pages || getenv("FAKE_PEER_MEMORY_FULL")) return errno = ENOMEM, NULL;
    return REAL(ibv_reg_mr_iova2)(pd, pages, len, iova, access);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t len, uint64_t iova, unsigned access) {
    void *pages = getenv("FAKE_CUDA_DMA_BUF") ? NULL : pages_of((uint64_t)address);
    return pages ? pin(pd, pages, len, iova, access) : REAL(ibv_reg_mr_iova2)(pd, address, len, iova, access);
}

/* A DMA-BUF is a file that holds its first GPU address. */
static int export_range(int *fd, uint64_t address) {
    if (!pages_of(address) || (*fd = memfd_create("fake-dma-buf", MFD_CLOEXEC)) < 0) return 1;
    return write(*fd, &address, sizeof address) != sizeof address;
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access) {
    uint64_t address;
    if (!getenv("FAKE_CUDA_DMA_BUF")) return errno = EOPNOTSUPP, NULL;
    if (pread(fd, &address, sizeof address, 0) != sizeof address) return errno = EBADF, NULL;
    return pin(pd, pages_of(address + offset), len, iova, access);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask) {
    struct ibv_qp_attr held;
    struct ibv_qp_init_attr made;
    int status = REAL(ibv_modify_qp)(qp, wanted, mask);
    int can_send = !status && qp->qp_type == IBV_QPT_RC && mask & IBV_QP_STATE && wanted->qp_state == IBV_QPS_RTS;
    if (can_send && getenv("FAKE_PEER_MEMORY_QPS") && !REAL(ibv_query_qp)(qp, &held, mask | IBV_QP_AV, &made))
        fprintf(stderr, "queue pair: gid=%d class=%d timeout=%d retries=%d\n", held.ah_attr.grh.sgid_index,
                held.ah_attr.grh.traffic_class, held.timeout, held.retry_cnt);
    return status;
}

/* The rest is what UCX's CUDA module needs beyond the fake driver. */
static int succeed(void) { return 0; }
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *lookup) {
    (void)version, (void)flags;
    *function = !strcmp(name, "cuMemGetHandleForAddressRange") ? (void *)export_range
                : !strcmp(name, "cuCtxSetFlags")               ? (void *)succeed
                                                               : NULL;
    return *lookup = !*function, 0;
}
int cuDevicePrimaryCtxRelease_v2(void) { return 0; }
int cuDeviceTotalMem_v2(size_t *bytes) { return *bytes = (size_t)1 << 36, 0; }
int cuGetErrorString(int code, const char **text) { return (void)code, *text = "fake error", 0; }
const char *nvmlErrorString(void) { return "fake error"; }

#define UNSUPPORTED(name) int name(void) { return 801; }
UNSUPPORTED(cuDeviceGetUuid_v2)
UNSUPPORTED(cuMemGetAllocationGranularity)
UNSUPPORTED(cuMemPoolDestroy)
UNSUPPORTED(cuMemPoolExportPointer)
UNSUPPORTED(cuMemPoolExportToShareableHandle)
UNSUPPORTED(cuMemPoolImportFromShareableHandle)
UNSUPPORTED(cuMemPoolImportPointer)
UNSUPPORTED(cuMemPoolSetAccess)
UNSUPPORTED(cuMemRangeGetAttribute)
UNSUPPORTED(cuMemcpyHtoD_v2)
UNSUPPORTED(cuStreamAddCallback)
