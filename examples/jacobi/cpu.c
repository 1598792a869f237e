/* Jacobi on the CPU, with halos exchanged through a putlane window. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "grid.h"

static share s;
static char *memory;
static putlane_window_t *window;
static uint64_t exchanges;

static float *row(int grid, int index) { return (float *)(memory + row_at(&s, grid, index)); }

static void relax(float *out, const float *above, const float *middle, const float *below) {
    for (int x = 1; x < s.nx - 1; x++) out[x] = 0.25f * ((middle[x - 1] + middle[x + 1]) + (above[x] + below[x]));
}

static void relax_rows(int to, int first, int last) {
    for (int y = first; y <= last; y++) relax(row(to, y), row(!to, y - 1), row(!to, y), row(!to, y + 1));
}

/* No step needs a flush or a barrier. A neighbour sends a row only after it has had our row of the step before and
 * has computed from it. That frees both the row that we sent and the halo that we write next. */
static void send_edges(int grid) {
    size_t bytes = s.nx * sizeof(float), into_above = row_at(&s, grid, s.rows_above + 1);
    exchanges++;
    must(putlane_put_signal(window, s.above, into_above, row(grid, 1), bytes, FROM_BELOW, exchanges));
    must(putlane_put_signal(window, s.below, row_at(&s, grid, 0), row(grid, s.rows), bytes, FROM_ABOVE, exchanges));
}

static void await_halos(void) {
    must(putlane_wait_signal(window, FROM_ABOVE, exchanges, TIMEOUT_MS));
    must(putlane_wait_signal(window, FROM_BELOW, exchanges, TIMEOUT_MS));
}

static void step(int to, int overlaps) {
    if (overlaps) {
        relax_rows(to, 1, 1);
        relax_rows(to, s.rows, s.rows);
        send_edges(to);
        relax_rows(to, 2, s.rows - 1);
    } else {
        relax_rows(to, 1, s.rows);
        send_edges(to);
    }
    await_halos();
}

static float *solve_alone(const options *o) {
    float *grids[2] = {allocate_rows(o, o->ny), allocate_rows(o, o->ny)};
    size_t nx = o->nx, ny = o->ny;
    for (int grid = 0; grid < 2; grid++) fill_rows(o, grids[grid], 0, ny);
    for (int done = 0; done < o->niter; done++) {
        float *from = grids[done % 2], *to = grids[!(done % 2)];
        for (size_t y = 0; y < ny; y++)
            relax(to + y * nx, from + (y + ny - 1) % ny * nx, from + y * nx, from + (y + 1) % ny * nx);
    }
    free(grids[!(o->niter % 2)]);
    return grids[o->niter % 2];
}

int main(int argc, char **argv) {
    options o = start(argc, argv, 0);
    s = share_of(&o);
    float *whole = solve_alone(&o);
    int last = o.niter % 2;

    putlane_group_t *group;
    must(putlane_alloc_host(s.bytes, (void **)&memory));
    for (int grid = 0; grid < 2; grid++) fill_rows(&o, row(grid, 0), s.first_row - 1, s.rows + 2);
    must(putlane_group_create(rank, ranks, allgather, NULL, TIMEOUT_MS, &group));
    must(putlane_window_register(group, memory, s.bytes, &window));

    double began = seconds();
    for (int done = 0; done < o.niter; done++) step(!(done % 2), o.overlap);
    double solving = seconds() - began;
    size_t wrong = count_wrong(&o, &s, row(last, 0), whole);

    /* The exchange alone, into halos that have been wiped. */
    memset(row(last, 0), 0, o.nx * sizeof(float));
    memset(row(last, s.rows + 1), 0, o.nx * sizeof(float));
    must(putlane_barrier(group));
    began = seconds();
    for (int done = 0; done < o.niter; done++) send_edges(last), await_halos();
    double exchanging = seconds() - began;
    wrong += count_wrong(&o, &s, row(last, 0), whole);

    const char *lane;
    char exchange[32];
    must(putlane_window_lane(window, s.below, &lane));
    snprintf(exchange, sizeof exchange, "window-%s", lane);
    must(putlane_window_deregister(window, TIMEOUT_MS));
    must(putlane_group_destroy(group));
    must(putlane_free(memory));
    free(whole);
    finish(report(&o, exchange, solving, exchanging, wrong));
}
