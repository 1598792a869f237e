/* What both launchers have in common. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "launch.h"

int rank, ranks = 1;

void fail(const char *format, ...) {
    char line[1200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "rank %d: %s\n", rank, line);
    finish(1);
}

void must(putlane_status_t status) {
    if (status != PUTLANE_OK) fail("%s", putlane_last_error());
}

double largest(double value) {
    double all[ranks];
    if (allgather(&value, all, sizeof value, NULL)) fail("the allgather failed");
    for (int other = 0; other < ranks; other++) value = all[other] > value ? all[other] : value;
    return value;
}

double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

int number(const char *option, const char *text, int least, int most) {
    char *end = NULL;
    long value = text ? strtol(text, &end, 10) : 0;
    if (end == text || *end || value < least || value > most)
        fail("%s takes a number from %d to %d", option, least, most);
    return value;
}
