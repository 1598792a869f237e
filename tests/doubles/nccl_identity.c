/* The two things by which the plugin knows an NCCL: its logger, and ncclGetVersion in the same file.
 * FAKE_NCCL_VERSION gives the release. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { WARN = 2, TUNING = 0x40 };

int ncclGetVersion(int *version) {
    const char *text = getenv("FAKE_NCCL_VERSION");
    return text ? (*version = atoi(text), 0) : 1;
}

void fake_nccl_logger(int level, unsigned long subsystems, const char *file, int line, const char *format, ...) {
    (void)file, (void)line;
    /* As under NCCL_DEBUG_SUBSYS=TUNING, which must not hide a warning. */
    if (level != WARN || !(subsystems & TUNING)) return;
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s\n", text);
}
