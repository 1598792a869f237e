/* What stands for a CUDA stream while fake_stream.c is preloaded. It counts the waits that were queued in it. */
#pragma once

typedef struct {
    unsigned queued;
    /* The program raises this to say that the work ahead of so many waits is done. */
    unsigned reachable;
    unsigned passed;
} fake_stream;
