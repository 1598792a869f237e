/* Starts the ranks of an example. launch_fork.c forks them on this machine, and launch_mpi.c leaves that to mpirun. */
#ifndef LAUNCH_H
#define LAUNCH_H

#include <putlane.h>

#ifdef __cplusplus
extern "C" {
#endif

extern int rank, ranks;

/* Returns once in each rank. Call it before CUDA. Under MPI, `count` is ignored. */
void launch(int count);
/* A putlane_allgather_t. */
int allgather(const void *mine, void *all, size_t size, void *user);
/* Ends this rank, and with a status other than 0 the job. */
__attribute__((noreturn)) void finish(int status);

__attribute__((noreturn, format(printf, 1, 2))) void fail(const char *format, ...);
/* Fails the job unless a call has succeeded. */
void must(putlane_status_t status);
/* The largest of all ranks' values. It is a barrier too. */
double largest(double value);
double seconds(void);
/* The value of an option, which must be a number from `least` to `most`. */
int number(const char *option, const char *text, int least, int most);

#ifdef __cplusplus
}
#endif
#endif
