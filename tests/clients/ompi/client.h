/* An MPI program that knows nothing of putlane. main.c has its command line. */
#pragma once
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) ((condition) ? (void)0 : fail(#condition, __FILE__, __LINE__))
/* Calls the CUDA driver. There is no prototype, so each argument must have the width that the driver takes. */
#define CU(name, ...) CHECK(driver_function(#name)(__VA_ARGS__) == 0)

typedef enum { HOST, PLAIN, VMM, POOL, MANAGED, PINNED, MAPPED } memory_kind;
typedef struct { char *at; memory_kind kind; } buffer;
typedef int (*unprototyped)();

extern int rank, ranks;
/* What the command line last chose. */
extern memory_kind memory;

/* memory.c */
_Noreturn void fail(const char *condition, const char *file, int line);
unprototyped driver_function(const char *name);
void start_gpu(void);
/* Buffers live as long as the process. */
buffer new_buffer(memory_kind kind, size_t len);
void store(buffer to, const void *from, size_t len);
void load(void *to, buffer from, size_t len);
buffer filled(memory_kind kind, const void *bytes, size_t len);
int holds(buffer actual, const void *expected, size_t len);
uint64_t next_random(uint64_t *state);
/* Bytes that differ with the seed, to be freed. */
char *pattern(uint64_t seed, size_t len);

/* random_types.c */
void seed_types(uint64_t seed, int has_complex);
int below(int limit);
MPI_Datatype random_type(int depth), spaced(MPI_Datatype type, int gap);

/* cases.c */
void vector(void), allreduce(void), alltoall(void), self_alltoall(void), shift(void), scattered(void);
void threads(void), reset(void), idle(void), few_queries(void), async_copy(void), extra_users(void);
/* datatypes.c */
void datatypes(void);
/* reductions.c */
void in_place_reduce_scatter(void), padded_reduce_scatter(void), displaced_reductions(void);
/* shapes.c */
void subarray(void), indexed(void), structs(void);
/* timing.c */
void timing(void);
/* windows.c */
void empty_windows(void), empty_messages(void);
