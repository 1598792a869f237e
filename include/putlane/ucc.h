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
 * Allocates `size` zeroed bytes of host memory on a page boundary, and returns a `ucc_status_t`.
 *
 * Once the memory is mapped with `ucc_mem_map`, ranks on this machine put into it with one plain copy. Each
 * allocation holds a file descriptor, and a forked child does not inherit it. Any thread may call this.
 *
 * # Safety
 * `memory` must be NULL or writable.
 */
int putlane_ucc_alloc(size_t size, void **memory);

/**
 * Frees what `putlane_ucc_alloc` gave, before or after `ucc_mem_unmap`, and returns a `ucc_status_t`.
 *
 * NULL is ignored, and any other address is an error. Any thread may call this.
 *
 * # Safety
 * No collective may use the memory any more.
 */
int putlane_ucc_free(void *memory);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus
