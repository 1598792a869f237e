/* A site's own net plugin, as on EFA. FAKE_SITE_DEVICES gives its number of devices, and "crash" ends its process. */
#include "../../include/putlane/nccl_net.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int init(putlane_Logger logger) {
    logger(3, 1, __FILE__, __LINE__, "%s has started", "the site's plugin");
    return puts("noise of the site's plugin"), fflush(stdout);
}

static int devices(int *count) {
    const char *text = getenv("FAKE_SITE_DEVICES");
    if (!strcmp(text, "crash")) _exit(1);
    return *count = atoi(text), 0;
}

const putlane_NetV8 ncclNetPlugin_v8 = {.name = "Libfabric", .init = init, .devices = devices};
