#include "grid.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

options start(int argc, char **argv, int has_gpu) {
    options o = {.np = 2, .nx = 1024, .ny = 1024, .niter = 100};
    for (int at = 1; at < argc; at++) {
        const char *name = argv[at];
        if (!strcmp(name, "-np")) o.np = number(name, argv[++at], 1, 1024);
        else if (!strcmp(name, "-nx")) o.nx = number(name, argv[++at], 3, 1 << 24);
        else if (!strcmp(name, "-ny")) o.ny = number(name, argv[++at], 1, 1 << 24);
        else if (!strcmp(name, "-niter")) o.niter = number(name, argv[++at], 1, 1 << 30);
        else if (!strcmp(name, "-csv")) o.csv = 1;
        else if (!strcmp(name, "-overlap")) o.overlap = 1;
        else if (has_gpu && !strcmp(name, "-nccl")) o.nccl = 1;
        else if (has_gpu && !strcmp(name, "-user_buffer_reg")) o.nccl = o.user_buffer_reg = 1;
        else if (has_gpu && !strcmp(name, "-symmetric_memory_reg")) o.nccl = o.symmetric_memory_reg = 1;
        else if (has_gpu && !strcmp(name, "-put_signal")) o.nccl = o.put_signal = 1;
        else if (has_gpu && !strcmp(name, "-gin")) o.nccl = o.gin = 1;
        else
            fail("usage: %s [-np RANKS] [-nx COLUMNS] [-ny ROWS] [-niter STEPS] [-overlap] [-csv]%s", argv[0],
                 has_gpu ? " [-nccl | -user_buffer_reg | -symmetric_memory_reg | -put_signal | -gin]" : "");
    }
    if (o.user_buffer_reg + o.symmetric_memory_reg + o.put_signal + o.gin > 1)
        fail("-user_buffer_reg, -symmetric_memory_reg, -put_signal and -gin exclude each other");
    launch(o.np);
    if (o.ny < ranks) fail("-ny must give each of the %d ranks a row", ranks);
    return o;
}

static int first_row_of(const options *o, int owner) { return (long long)o->ny * owner / ranks; }
static int rows_of(const options *o, int owner) { return first_row_of(o, owner + 1) - first_row_of(o, owner); }

share share_of(const options *o) {
    share s = {.nx = o->nx, .first_row = first_row_of(o, rank), .rows = rows_of(o, rank)};
    s.above = (rank + ranks - 1) % ranks;
    s.below = (rank + 1) % ranks;
    s.rows_above = rows_of(o, s.above);
    size_t most_rows = (o->ny + ranks - 1) / ranks + 2;
    s.grid_bytes = (most_rows * o->nx * sizeof(float) + 255) / 256 * 256;
    s.bytes = SIGNALS_BYTES + 2 * s.grid_bytes;
    return s;
}

size_t row_at(const share *s, int grid, int row) {
    return SIGNALS_BYTES + grid * s->grid_bytes + (size_t)row * s->nx * sizeof(float);
}

/* Noise, so that no wrong or late row can pass for the right one. */
void fill_rows(const options *o, float *rows, int first, int count) {
    for (int row = first; row < first + count; row++)
        for (int x = 0; x < o->nx; x++) {
            uint32_t hash = (uint32_t)((row + o->ny) % o->ny) * 0x9E3779B1u + (uint32_t)x * 0x85EBCA77u + 1;
            *rows++ = 1 + ((hash ^ hash >> 15) * 0xC2B2AE3Du >> 8) / 16777216.0f;
        }
}

float *allocate_rows(const options *o, int count) {
    float *rows = malloc((size_t)count * o->nx * sizeof *rows);
    if (!rows) fail("no memory for %d rows", count);
    return rows;
}

size_t count_wrong(const options *o, const share *s, const float *rows, const float *whole) {
    size_t wrong = 0;
    for (int row = s->first_row - 1; row <= s->first_row + s->rows; row++) {
        const float *expected = whole + (size_t)((row + o->ny) % o->ny) * o->nx;
        for (int x = 0; x < o->nx; x++) wrong += memcmp(rows++, expected + x, sizeof *rows) != 0;
    }
    return wrong;
}

int report(const options *o, const char *exchange, double solving, double exchanging, size_t wrong) {
    double solve_s = largest(solving), exchange_us = largest(exchanging) / o->niter * 1e6;
    int matches = largest(wrong) == 0;
    if (wrong) fprintf(stderr, "rank %d: %zu points differ from the single-rank run\n", rank, wrong);
    if (rank == 0 && o->csv)
        printf("%s,%d,%d,%d,%d,%d,%.6f,%.3f,%d\n", exchange, ranks, o->nx, o->ny, o->niter, o->overlap, solve_s,
               exchange_us, matches);
    else if (rank == 0)
        printf("%d x %d on %d ranks by %s%s: %d steps in %.4f s, %.2f us for an exchange alone; %s the "
               "single-rank run\n", o->nx, o->ny, ranks, exchange, o->overlap ? ", overlapped" : "", o->niter,
               solve_s, exchange_us, matches ? "matches" : "DIFFERS FROM");
    fflush(stdout);
    return !matches;
}
