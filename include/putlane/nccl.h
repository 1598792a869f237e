#pragma once

/* Generated from putlane's source by `make generated`. For the host's own types, its header is the authority. */

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The size in bytes of the largest all-reduce that putlane runs for this `ncclComm_t`. It is 0 if NCCL runs all its
 * collectives, and `UINT64_MAX` if there is no limit.
 *
 * The library's other exports are calls of NCCL, which `nccl.h` declares.
 */
uint64_t putlane_nccl_largest_taken(void *comm);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus
