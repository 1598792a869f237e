#pragma once

/* Generated from putlane's source by `make generated`. For the host's own types, its header is the authority. */

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

/**
 * `opal_convertor_t`: a buffer, its datatype and a position in it.
 */
typedef struct putlane_Convertor {
  size_t object[2];
  uint32_t remote_architecture;
  uint32_t flags;
  size_t packed_size;
  size_t description[4];
  uint32_t frame_count;
  void *base;
  void *frames;
  const void *advance;
  const void *master;
  size_t progress[5];
  size_t built_in_frames[15];
  /**
   * Called for each block, as `memcpy` is.
   */
  void *(*copy)(void*, const void*, size_t, struct putlane_Convertor*);
  void *stream;
} putlane_Convertor;

/**
 * `struct iovec`.
 */
typedef struct putlane_Fragment {
  void *base;
  size_t len;
} putlane_Fragment;

/**
 * The start of `opal_datatype_t`.
 */
typedef struct putlane_Datatype {
  size_t object[2];
  uint16_t flags;
  uint16_t id;
  uint32_t basic_types;
  size_t size;
  ptrdiff_t true_lower_bound;
  ptrdiff_t true_upper_bound;
  ptrdiff_t lower_bound;
  ptrdiff_t upper_bound;
} putlane_Datatype;

/**
 * `opal_common_cuda_function_table_t`, which is the same in every 4.x.
 */
typedef struct putlane_Table {
  int (*is_gpu_buffer)(const void*, struct putlane_Convertor*);
  int (*start_copy)(void*, const void*, size_t, struct putlane_Convertor*);
  int (*copy)(void*, const void*, size_t);
  int (*copy_overlapping)(void*, const void*, size_t);
} putlane_Table;

/**
 * Fills a table, and returns 0 if it did.
 */
typedef int (*putlane_FillTable)(struct putlane_Table *table);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Selects the accelerator of 5.x, with CUDA support turned on.
 *
 * # Safety
 * Only Open MPI may call it, as it starts.
 */
int opal_accelerator_base_select(void);

/**
 * Answers a sender's offer.
 *
 * # Safety
 * Only Open MPI may call it.
 */
void mca_pml_ob1_recv_request_progress_rget(void *request, void *btl, const void *segments, size_t count);

/**
 * Returns whether a message must come in fragments.
 *
 * # Safety
 * Only Open MPI may call it.
 */
int mca_pml_ob1_accelerator_need_buffers(void *request, void *btl);

/**
 * Returns 1 if MPI's calls take GPU buffers. Where the shim does not serve them, the answer is Open MPI's own.
 *
 * # Safety
 * It may be called at any time.
 */
int MPIX_Query_cuda_support(void);

/**
 * Starts Open MPI's lowest layer. This and the next are called from another library than their own, so they reach
 * us even from a libmpi that binds its calls to itself, as Ubuntu links it.
 *
 * # Safety
 * Only Open MPI may call it, as it starts.
 */
int opal_init_util(int *count,
                   char ***arguments);

/**
 * Prints the statistics, frees the host copies, and ends Open MPI's lowest layer.
 *
 * # Safety
 * Only Open MPI may call it, as it ends.
 */
int opal_finalize(void);

/**
 * Selects the PML, and then sets up CUDA support for it.
 *
 * # Safety
 * Only Open MPI may call it, as it starts.
 */
int mca_pml_base_select(bool progress_threads, bool mpi_threads);

/**
 * Finalizes the PML of 4.x, and ends its use of CUDA.
 *
 * # Safety
 * Only Open MPI may call it, as it ends.
 */
int mca_pml_base_finalize(void);

/**
 * Adds a user of CUDA. The first also runs Open MPI's own stage one, whose private state smcuda and openib use.
 * Returns 0, or 1 if the first call finds that GPU buffers will not work.
 *
 * # Safety
 * Open MPI, if it is in the process, must have read its parameters.
 */
int mca_common_cuda_stage_one_init(void);

/**
 * Removes a user of CUDA. The last also runs Open MPI's own teardown; a call too many does nothing.
 *
 * # Safety
 * The caller must be done with Open MPI's CUDA functions.
 */
void mca_common_cuda_fini(void);

/**
 * Packs the next part of a buffer.
 *
 * # Safety
 * The convertor must be prepared, and the rest valid for it.
 */
int opal_convertor_pack(struct putlane_Convertor *convertor,
                        struct putlane_Fragment *fragments,
                        uint32_t *count,
                        size_t *bytes);

/**
 * Unpacks the next part of a buffer.
 *
 * # Safety
 * The convertor must be prepared, and the rest valid for it.
 */
int opal_convertor_unpack(struct putlane_Convertor *convertor,
                          struct putlane_Fragment *fragments,
                          uint32_t *count,
                          size_t *bytes);

/**
 * Copies between two buffers of one datatype, as a collective does with a rank's own share.
 * The count is 32 bits wide in 4.1 and 5.0; a whole register is passed on in case a later release widens it.
 *
 * # Safety
 * The datatype must be committed, and both buffers must hold `count` of it.
 */
int opal_datatype_copy_content_same_ddt(const struct putlane_Datatype *datatype,
                                        size_t count,
                                        void *to,
                                        void *from);

/**
 * Takes note of the table that Open MPI's stage one offers, and keeps ours in its place.
 *
 * # Safety
 * `theirs` must be callable.
 */
void opal_cuda_add_initialization_function(putlane_FillTable theirs);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus
