/* One rank of a UCC job, written against UCC's own header. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucc/api/ucc.h>

#define MAX_RANKS 96
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, 0))
#define EXPECT(expected, call) expect(__FILE__, __LINE__, #call, expected, call)
#define OK(call) EXPECT(UCC_OK, call)

extern int rank, ranks;
extern ucc_context_h context;
extern ucc_team_h team;

_Noreturn void fail(const char *file, int line, const char *what, int status);
void expect(const char *file, int line, const char *call, ucc_status_t expected, ucc_status_t actual);

/* How ranks find each other: meet_in_file.c or meet_in_mpi.c. The middle three are UCC's out-of-band allgather. */
void meet(void);
ucc_status_t gather_start(void *from, void *to, size_t len, void *unused, void **request);
ucc_status_t gather_test(void *request);
ucc_status_t gather_free(void *request);
void part(void);

void start_job(ucc_thread_mode_t threads);
void end_job(void);
ucc_context_h new_context(void);
ucc_team_h new_team(ucc_post_ordering_t ordering);
void destroy_team(ucc_team_h doomed);
/* Replaces the team, whose puts end with their first failure. */
void renew_team(void);

/* There may be more ranks than cores. */
void give_way(void);

/* These two make no UCC progress. */
void gather(void *from, void *to, size_t len);
void barrier(void);

double now(void);
void progress_for(double seconds);
ucc_status_t wait_for(ucc_coll_req_h request);
/* Init, post, wait and finalize. Returns the first status that is not UCC_OK. */
ucc_status_t run(ucc_coll_args_t *args);
