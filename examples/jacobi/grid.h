/* The problem, its split among the ranks, and the check of a result.
 *
 * The grid has ny rows of nx floats. A step replaces each point with the mean of its four neighbours. The first and
 * last columns stay fixed, and the last row lies above the first. A rank holds its rows between two halo rows. */
#ifndef GRID_H
#define GRID_H

#include "../common/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    int np, nx, ny, niter, csv, overlap;
    /* Only on the GPU. */
    int nccl, user_buffer_reg, symmetric_memory_reg, put_signal, gin;
} options;

/* One rank's share. Its memory holds two signals and then two grids, and has the same size on every rank. */
typedef struct {
    int nx, first_row, rows;
    int above, below, rows_above;
    size_t bytes, grid_bytes;
} share;

/* The offsets of the signals: each counts the rows that have come from that side. */
enum { FROM_ABOVE = 0, FROM_BELOW = 128, SIGNALS_BYTES = 256 };
enum { TIMEOUT_MS = 60000 };

/* Parses the options, and starts the ranks. */
options start(int argc, char **argv, int has_gpu);
share share_of(const options *o);
/* The offset of a row of grid 0 or 1. Row 0 and row `rows + 1` are the halos. */
size_t row_at(const share *s, int grid, int row);
/* The first values of `count` rows of the whole grid. */
void fill_rows(const options *o, float *rows, int first, int count);
float *allocate_rows(const options *o, int count);
/* How many points of a share, halos included, differ in any bit from those of the whole grid. */
size_t count_wrong(const options *o, const share *s, const float *rows, const float *whole);
/* Prints the slowest rank's times, and returns the job's exit status. Collective. */
int report(const options *o, const char *exchange, double solving, double exchanging, size_t wrong);

#ifdef __cplusplus
}
#endif
#endif
