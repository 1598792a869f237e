/* An NCCL with ncclSetEncryption, which keeps its mode where the real one does. WITHOUT_TLS makes it a build that
 * cannot encrypt. */
#include "nccl_identity.c"

static volatile int ncclCryptApiMode;

int ncclSetEncryption(int mode) {
#ifdef WITHOUT_TLS
    if (mode) fputs("NCCL was built without TLS support\n", stderr);
#endif
    if (mode < 0) return fputs("ncclSetEncryption: no such mode\n", stderr), 1;
    return ncclCryptApiMode = mode, 0;
}
