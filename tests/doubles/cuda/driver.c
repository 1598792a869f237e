/* A CUDA driver for machines without a GPU, and for injecting faults. This file has its devices and contexts.
 *
 * Device memory is a memfd mapped twice: without access at its device address, so that the CPU faults on it,
 * and writable for the copies here. Copies run late, only once their event has been queried twice or their
 * stream is waited for. So do kernels, which are putlane's own source compiled for the CPU (src/).
 * Where the real driver would take the lock of another context, and could deadlock, this one
 * fails. Pool memory differs only in its attributes, and the CPU can reach managed memory.
 *
 *   FAKE_CUDA_MPS          reports MPS, so that putlane starts its copy kernel
 *   FAKE_CUDA_DEVICES      the GPUs that this process sees, as the digits of their numbers on the machine; "0" if unset
 *   FAKE_CUDA_LINK         joins them by `nvlink`, or by one that is `refused`, `lossy` (writes vanish) or `slow` (a copy
 *                          waits for a time slice); by PCI if unset
 *   FAKE_CUDA_GEFORCE      reports no GPUDirect RDMA
 *   FAKE_CUDA_DMA_BUF      reports DMA-BUF, for which peer_memory.c has the calls
 *   FAKE_CUDA_EXCLUSIVE    reports the exclusive compute mode
 *   FAKE_CUDA_NO_IMPORT    refuses the memory of any process but the parent
 *   FAKE_CUDA_FAULT        fails all work outside the primary context
 *   FAKE_CUDA_HOST_ALIAS   gives registered host memory another address on the GPU, and kernels fault on the CPU's
 *   FAKE_CUDA_WATCH        prints each value that the word at this offset of any GPU allocation takes. A copy lands four
 *                          bytes at a time, and only a store or an addition lands whole.
 *   FAKE_CUDA_REFUSE       names one function that fails, of those that ask `refuses`
 */
#include "driver.h"

_Atomic uint64_t next_id = 2;
static context primaries[10] = {{1, 0}};
int is_initialised;
static int is_primary_active;
static __thread context *stack[16];
static __thread int depth;

context *current(void) { return depth ? stack[depth - 1] : NULL; }
int is_faulty(void) { return getenv("FAKE_CUDA_FAULT") && current() != &primaries[current() ? current()->device : 0]; }
int refuses(const char *function) {
    const char *name = getenv("FAKE_CUDA_REFUSE");
    return name && !strcmp(name, function);
}

const char *visible(void) { return getenv("FAKE_CUDA_DEVICES") ? getenv("FAKE_CUDA_DEVICES") : "0"; }
int is_device(int ordinal) { return ordinal >= 0 && ordinal < (int)strlen(visible()); }
int link_is(const char *kind) { return getenv("FAKE_CUDA_LINK") && !strcmp(getenv("FAKE_CUDA_LINK"), kind); }

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : (is_initialised = 1, OK); }
int cuGetErrorName(int code, const char **name) { return *name = code == FAULT ? "FAKE_FAULT" : "FAKE_ERROR", OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, is_device(ordinal) ? OK : INVALID_DEVICE; }
int cuDriverGetVersion(int *version) { return *version = 12000, 0; }
int cuDeviceGetCount(int *count) {
    return refuses(__func__) ? NO_DEVICE : is_initialised ? (*count = strlen(visible()), OK) : NOT_INITIALIZED;
}
int cuDeviceGetName(char *name, int len) { return snprintf(name, len, "fake GPU"), OK; }
int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, visible()[device], 16), OK; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return cuDeviceGetUuid(uuid, device); }
int cuDeviceGetAttribute(int *value, int which) {
    if (which == 16) return *value = 32, OK;
    if (which == 124) return *value = !!getenv("FAKE_CUDA_DMA_BUF"), OK;
    if (which == 20) return *value = getenv("FAKE_CUDA_EXCLUSIVE") ? 3 : 0, OK;
    return *value = which == 133 ? !!getenv("FAKE_CUDA_MPS") : which == 116 && !getenv("FAKE_CUDA_GEFORCE"), OK;
}
int cuDeviceGetP2PAttribute(int *value, int which) { return *value = which == 3 && link_is("nvlink"), OK; }
int cuDeviceCanAccessPeer(int *can) { return *can = !link_is("refused"), OK; }
int cuThreadExchangeStreamCaptureMode(void) { return OK; }

int cuDevicePrimaryCtxRetain(context **out, int device) {
    if (!is_device(device)) return INVALID_DEVICE;
    if (!primaries[device].id) primaries[device] = (context){next_id++, device};
    return *out = &primaries[device], is_primary_active = 1, OK;
}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    return *flags = 0, *active = is_primary_active, device ? INVALID_DEVICE : OK;
}
int cuCtxGetCurrent(context **out) { return *out = current(), is_initialised ? OK : NOT_INITIALIZED; }
int cuCtxSetCurrent(context *c) { return depth += !depth, stack[depth - 1] = c, OK; }
int cuCtxGetDevice(int *device) { return current() ? (*device = current()->device, OK) : INVALID_CONTEXT; }
int cuCtxPushCurrent_v2(context *c) { return c && c->id ? (stack[depth++] = c, OK) : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(context **out) {
    if (out) *out = current();
    return depth ? (depth--, OK) : INVALID_CONTEXT;
}
int cuDevicePrimaryCtxReset_v2(void) { return free_all_of(primaries), primaries->id = next_id++, OK; }
int cuCtxDestroy_v2(context *c) { return free_all_of(c), c->id = 0, OK; }
int cuCtxGetId(context *c, uint64_t *id) { return (*id = c->id) ? OK : INVALID_CONTEXT; }
int cuCtxSetLimit(void) { return OK; }
static _Atomic int contexts_made;
int fake_contexts_made(void) { return contexts_made; }
int cuCtxCreate_v2(context **out, unsigned flags, int device) {
    if (flags || refuses(__func__)) return INVALID_DEVICE;
    contexts_made++;
    *(*out = malloc(sizeof **out)) = (context){next_id++, device};
    return cuCtxPushCurrent_v2(*out);
}

/* Open MPI's components load only if these exist. */
#define UNSUPPORTED(name) int name(void) { return NOT_SUPPORTED; }
UNSUPPORTED(cuDeviceGetPCIBusId)
UNSUPPORTED(cuEventSynchronize)
UNSUPPORTED(cuIpcGetEventHandle)
UNSUPPORTED(cuIpcOpenEventHandle)
UNSUPPORTED(cuIpcOpenMemHandle)
UNSUPPORTED(cuMemPoolGetAccess)
UNSUPPORTED(cuPointerSetAttribute)

/* No graph of this driver has nodes. */
UNSUPPORTED(cuGraphAddDependencies)
UNSUPPORTED(cuGraphAddEventRecordNode)
UNSUPPORTED(cuGraphExecDestroy)
UNSUPPORTED(cuGraphInstantiateWithFlags)
UNSUPPORTED(cuGraphLaunch)
UNSUPPORTED(cuGraphNodeGetDependencies)
UNSUPPORTED(cuGraphRemoveDependencies)
