/* putlane: one-sided puts into the host and GPU memory of other processes. docs/c-api.md is the manual.
 *
 * Errors     A call returns a status. On an error it logs one line, which putlane_last_error() repeats, and its
 *            outputs mean nothing. The first failure of a peer, a link or the GPU ends the group on every rank.
 * Handles    Groups, windows, maps and collectives are handles, not addresses. One that is stale, of another type or
 *            from before a fork is refused with PUTLANE_ERROR_ARGUMENT.
 * Threads    Any thread may make any call, side by side with others, except where a call says otherwise.
 *            Collective calls on one group must come one at a time, and in the same order on every rank.
 * Ownership  putlane keeps no pointer that it is given, except where a call says so.
 * Time       No call waits for a peer beyond its own timeout_ms, or else its group's. 0 means "look once".
 */

#ifndef PUTLANE_H
#define PUTLANE_H

/* Generated from putlane's source by `make generated`. */

#include <stddef.h>
#include <stdint.h>

/**
 * The version of this header's interface. It grows when calls are added; none is ever changed or removed.
 */
#define PUTLANE_API_VERSION 4

/**
 * Asks for a window in the GPUs' own memory. It is used if every rank asks, and can map the others'.
 */
#define PUTLANE_COLLECTIVES_ON_GPU 1

/**
 * What a call returns. Later versions may add errors.
 */
typedef enum putlane_status_t {
  /**
   * The call did what it says.
   */
  PUTLANE_OK = 0,
  /**
   * The time ran out. Nothing has failed and nothing is logged; the call may be repeated.
   */
  PUTLANE_TIMEOUT = 1,
  /**
   * An argument is impossible or stale.
   */
  PUTLANE_ERROR_ARGUMENT = 2,
  /**
   * A setting is wrong, the ranks disagree, or this rank has aborted the group.
   */
  PUTLANE_ERROR_USAGE = 3,
  /**
   * A peer is dead, has failed, has left, or did not come to a collective call in time.
   */
  PUTLANE_ERROR_REMOTE = 4,
  /**
   * The operating system or UCX refused.
   */
  PUTLANE_ERROR_SYSTEM = 5,
  /**
   * The CUDA driver refused, or there is none.
   */
  PUTLANE_ERROR_CUDA = 6,
  /**
   * putlane itself is at fault.
   */
  PUTLANE_ERROR_INTERNAL = 7,
} putlane_status_t;

/**
 * One rank's part in the collectives of a group.
 */
typedef struct putlane_collectives_t putlane_collectives_t;

/**
 * One rank's membership of a group of processes.
 */
typedef struct putlane_group_t putlane_group_t;

/**
 * Memory that this rank has mapped, or has imported from a handle.
 */
typedef struct putlane_map_t putlane_map_t;

/**
 * Memory of the same size on every rank of a group, addressed by rank and offset.
 */
typedef struct putlane_window_t putlane_window_t;

/**
 * The type of a buffer's elements. Each has the number of its `ncclDataType_t`.
 */
typedef int putlane_type_t;

/**
 * What is made of the ranks' elements, in the order of the ranks. Each has the number of its `ncclRedOp_t`.
 */
typedef int putlane_operation_t;

/**
 * Names one put or get within its group. It needs no freeing, and may be tested any number of times.
 */
typedef uint64_t putlane_ticket_t;

/**
 * The caller's allgather. It copies the `size` bytes at `mine` on each rank r to `all + r * size` on every rank, and
 * returns 0 if it has. It must not throw or jump out.
 */
typedef int (*putlane_allgather_t)(const void *mine, void *all, size_t size, void *user);

/**
 * An exported map. It is plain bytes with a version and a checksum, to be copied to other ranks by any means.
 */
typedef struct putlane_handle_t {
  /**
   * Opaque.
   */
  uint8_t bytes[256];
} putlane_handle_t;

/**
 * `int8_t`.
 */
#define PUTLANE_INT8 0

/**
 * `uint8_t`.
 */
#define PUTLANE_UINT8 1

/**
 * `int32_t`.
 */
#define PUTLANE_INT32 2

/**
 * `uint32_t`.
 */
#define PUTLANE_UINT32 3

/**
 * `int64_t`.
 */
#define PUTLANE_INT64 4

/**
 * `uint64_t`.
 */
#define PUTLANE_UINT64 5

/**
 * `__half`. It is added as a `float`, and rounded once.
 */
#define PUTLANE_FLOAT16 6

/**
 * `float`.
 */
#define PUTLANE_FLOAT32 7

/**
 * `double`.
 */
#define PUTLANE_FLOAT64 8

/**
 * `__nv_bfloat16`. It is added as a `float`, and rounded once.
 */
#define PUTLANE_BFLOAT16 9

/**
 * Integers wrap round.
 */
#define PUTLANE_SUM 0

/**
 * A NaN counts only if all are NaNs.
 */
#define PUTLANE_MAX 2

/**
 * A NaN counts only if all are NaNs.
 */
#define PUTLANE_MIN 3

/**
 * Of integers, it is their wrapped sum, divided and rounded toward zero.
 */
#define PUTLANE_AVERAGE 4

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The `PUTLANE_API_VERSION` of the library that is running.
 */
uint32_t putlane_api_version(void);

/**
 * Readies collectives among the 1 to 8 ranks of a group on one machine, and proves them with known data. Collective.
 * Since version 4.
 *
 * They run in the primary context of the GPU with the ordinal `device`, which the CUDA runtime uses. Their window lies
 * in pinned host memory, unless `flags` is `PUTLANE_COLLECTIVES_ON_GPU`. If a rank cannot start, all fail, and the group
 * goes on.
 */
enum putlane_status_t putlane_collectives_create(struct putlane_group_t *group,
                                                 int device,
                                                 uint32_t flags,
                                                 struct putlane_collectives_t **collectives);

/**
 * Waits for the calls that are queued, and until every rank has called this. Collective. Since version 4.
 *
 * If either takes more than `timeout_ms`, the group ends. Whatever the status, the handle is gone, and a graph that
 * holds one of their calls must not be launched again.
 */
enum putlane_status_t putlane_collectives_destroy(struct putlane_collectives_t *collectives,
                                                  uint32_t timeout_ms);

/**
 * Queues a call that gives every rank's `output` the reduction of all their `input`s of `count` elements. Since version 4.
 *
 * Every rank must make the same calls in the same order, and they run one at a time in that order. `stream` is a
 * `cudaStream_t` of their GPU, and may be capturing. The buffers are any memory that its kernels reach, at any address,
 * and may be the same. All ranks get the same bits, and so does a second run. The end of the group releases the kernel,
 * so ask `putlane_group_status` before trusting the output.
 */
enum putlane_status_t putlane_all_reduce(struct putlane_collectives_t *collectives,
                                         const void *input,
                                         void *output,
                                         size_t count,
                                         putlane_type_t element,
                                         putlane_operation_t operation,
                                         void *stream);

/**
 * As `putlane_all_reduce`, but each `input` has `count` elements for every rank, whose `output` gets the reduction of its
 * own. In place, `output` is this rank's part of `input`. Since version 4.
 */
enum putlane_status_t putlane_reduce_scatter(struct putlane_collectives_t *collectives,
                                             const void *input,
                                             void *output,
                                             size_t count,
                                             putlane_type_t element,
                                             putlane_operation_t operation,
                                             void *stream);

/**
 * As `putlane_all_reduce`, but every `output` gets the `size` bytes of each rank's `input`, in the order of the ranks. In
 * place, `input` is this rank's part of `output`. Since version 4.
 */
enum putlane_status_t putlane_all_gather(struct putlane_collectives_t *collectives,
                                         const void *input,
                                         void *output,
                                         size_t size,
                                         void *stream);

/**
 * As `putlane_all_reduce`, but every `output` gets the `size` bytes of the `input` of `root`. The other ranks' `input` may
 * be NULL. Since version 4.
 */
enum putlane_status_t putlane_broadcast(struct putlane_collectives_t *collectives,
                                        const void *input,
                                        void *output,
                                        size_t size,
                                        int root,
                                        void *stream);

/**
 * Copies `size` bytes from `offset` in `rank`'s part of the window to `destination`, and waits for them. Since version 3.
 *
 * For a host window the destination is any host memory. For a GPU window it is host or GPU memory, and the get is not
 * ordered with the caller's streams. It sees the puts that are known to have landed. If the data does not come in the
 * group's time, the group ends. Whatever the status, the destination is not written afterwards.
 */
enum putlane_status_t putlane_get(struct putlane_window_t *window,
                                  int rank,
                                  size_t offset,
                                  void *destination,
                                  size_t size);

/**
 * As `putlane_get`, but it never waits for a peer, and it sets `*ticket` for `putlane_test_put`. Since version 3.
 *
 * The destination must stay until that test or a flush has seen the get end, or the group has been destroyed. While the
 * queue to `rank` is full it returns `PUTLANE_TIMEOUT`, and nothing was started.
 */
enum putlane_status_t putlane_try_get(struct putlane_window_t *window,
                                      int rank,
                                      size_t offset,
                                      void *destination,
                                      size_t size,
                                      putlane_ticket_t *ticket);

/**
 * Makes a group of 1 to 1024 `ranks`, in which this is `rank`. Collective.
 *
 * `allgather` is called once, with `user`, on this thread and before this returns. What it carries admits its
 * holder to the group. `timeout_ms`, which may not be 0, limits every later wait that takes no limit of its own.
 * The caller owns the group until `putlane_group_destroy`. It has a thread that lands the puts of other ranks.
 */
enum putlane_status_t putlane_group_create(int rank,
                                           int ranks,
                                           putlane_allgather_t allgather,
                                           void *user,
                                           uint32_t timeout_ms,
                                           struct putlane_group_t **group);

/**
 * Returns the error that has ended the group, or `PUTLANE_OK`. It does not wait.
 *
 * The end of a group releases its waits on streams, so ask this before trusting what a stream has produced.
 */
enum putlane_status_t putlane_group_status(struct putlane_group_t *group);

/**
 * Ends the group on every rank, without any rank's help.
 *
 * Calls that are waiting on other threads return an error, and waits on streams are released. The handles stay,
 * to be deregistered, unmapped and destroyed, none of which then waits for a peer.
 */
enum putlane_status_t putlane_group_abort(struct putlane_group_t *group);

/**
 * Leaves the group, and ends its remaining windows, maps and collectives. It needs no other rank.
 *
 * The other ranks carry on, unless a window or collectives were left, or this rank's puts did not land within a second:
 * then it is an abort. While a network loses its packets it waits longer, up to a minute or the group's timeout.
 * With GPU memory it waits for the work in the CUDA context, as `cudaFree` does, unless that context has been reset or
 * destroyed.
 * No other thread may be in a call on the group, its windows or its maps.
 */
enum putlane_status_t putlane_group_destroy(struct putlane_group_t *group);

/**
 * Waits until every put and get that this rank has started in the group has landed. Their memory is then free.
 *
 * A put on a stream counts as started once the stream has passed it.
 */
enum putlane_status_t putlane_flush(struct putlane_group_t *group,
                                    uint32_t timeout_ms);

/**
 * Sets `*is_done` to 1 if `putlane_flush` would have nothing to wait for, and else to 0. It does not wait.
 */
enum putlane_status_t putlane_test(struct putlane_group_t *group, int *is_done);

/**
 * Flushes, and waits until every rank has. Collective. If a rank does not come in the group's time, the group ends.
 */
enum putlane_status_t putlane_barrier(struct putlane_group_t *group);

/**
 * Maps `size` bytes of host or GPU memory, so that the ranks which import it can put into it.
 *
 * The memory stays the caller's, and must stay allocated until `putlane_unmap`. The caller owns the map until then.
 */
enum putlane_status_t putlane_map(struct putlane_group_t *group,
                                  void *memory,
                                  size_t size,
                                  struct putlane_map_t **map);

/**
 * Writes the handle of a map that `putlane_map` made. The handle needs no freeing, and is stale once that is unmapped.
 */
enum putlane_status_t putlane_export(struct putlane_map_t *map,
                                     struct putlane_handle_t *handle);

/**
 * Imports a handle that a rank of this group has exported. That rank's thread answers, whatever the rank is doing.
 *
 * The caller owns the map until `putlane_unmap`. To map a peer's GPU memory, this thread needs a current CUDA
 * context or the group some GPU memory of this rank's; otherwise the puts are relayed.
 */
enum putlane_status_t putlane_import(struct putlane_group_t *group,
                                     const struct putlane_handle_t *handle,
                                     struct putlane_map_t **map);

/**
 * Starts to copy `size` bytes from `source` to `offset` in an imported map. `putlane_put` has the rules.
 */
enum putlane_status_t putlane_map_put(struct putlane_map_t *map,
                                      size_t offset,
                                      const void *source,
                                      size_t size);

/**
 * Ends a map of either kind. It needs no other rank.
 *
 * A relayed put that is on its way into the memory or out of it, or arrives later, is dropped and ends the group.
 * A peer that has the memory itself mapped can write it until it hears of this, so order the two with
 * `putlane_barrier`. With GPU memory and a group that has ended, it waits for the work in the CUDA context, as
 * `cudaFree` does. No other thread may be in a call on the map.
 */
enum putlane_status_t putlane_unmap(struct putlane_map_t *map);

/**
 * Allocates `size` zeroed bytes of host memory on a page boundary, which peers on this machine can map.
 *
 * The caller owns it until `putlane_free`. It holds a file descriptor, and a forked child does not inherit it.
 */
enum putlane_status_t putlane_alloc_host(size_t size,
                                         void **memory);

/**
 * Allocates `size` zeroed bytes on the GPU with the ordinal `device`, which peers on this machine can map.
 *
 * The caller owns it until `putlane_free`. It takes a multiple of 2 MiB, and retains the GPU's primary context.
 */
enum putlane_status_t putlane_alloc_gpu(int device,
                                        size_t size,
                                        void **memory);

/**
 * Frees what `putlane_alloc_host` or `putlane_alloc_gpu` gave. NULL is ignored, and any other address is an error.
 *
 * No put and no work of the caller's on the GPU may still use it. A window or map in it keeps it until that ends.
 */
enum putlane_status_t putlane_free(void *memory);

/**
 * Why this thread's last unsuccessful call was so; empty if there has been none.
 *
 * The text belongs to putlane, and lasts until the thread's next call.
 */
const char *putlane_last_error(void);

/**
 * As `putlane_put`, but it never waits for a peer, and it sets `*ticket` for `putlane_test_put`. Since version 2.
 *
 * While the queue to `rank` is full it returns `PUTLANE_TIMEOUT`, and nothing was put. A put into host memory that
 * this process maps is copied before the call returns.
 */
enum putlane_status_t putlane_try_put(struct putlane_window_t *window,
                                      int rank,
                                      size_t offset,
                                      const void *source,
                                      size_t size,
                                      putlane_ticket_t *ticket);

/**
 * As `putlane_try_put`, with a signal as in `putlane_put_signal`. Since version 2.
 */
enum putlane_status_t putlane_try_put_signal(struct putlane_window_t *window,
                                             int rank,
                                             size_t offset,
                                             const void *source,
                                             size_t size,
                                             size_t signal_offset,
                                             uint64_t value,
                                             putlane_ticket_t *ticket);

/**
 * As `putlane_try_put`, into an imported map. Since version 2.
 */
enum putlane_status_t putlane_try_map_put(struct putlane_map_t *map,
                                          size_t offset,
                                          const void *source,
                                          size_t size,
                                          putlane_ticket_t *ticket);

/**
 * Sets `*is_done` to 1 if the put or get with this ticket has landed, so that its memory is free, and else to 0. It
 * does not wait, and puts to other ranks do not hold a relayed one up. Since version 2.
 */
enum putlane_status_t putlane_test_put(struct putlane_group_t *group,
                                       putlane_ticket_t ticket,
                                       int *is_done);

/**
 * Registers `size` bytes of host or GPU memory, at a multiple of 8, as this rank's part of a window. Collective.
 *
 * If the sizes or the kinds of memory differ, or one rank's memory is refused, it fails on every rank and the group
 * goes on. Peers may put as soon as every rank has entered the call, so give the signals their first values before.
 * The memory stays the caller's, and must stay allocated until the window ends. The caller owns the window.
 */
enum putlane_status_t putlane_window_register(struct putlane_group_t *group,
                                              void *memory,
                                              size_t size,
                                              struct putlane_window_t **window);

/**
 * Ends a window, once every rank has called this and all their puts have landed. Collective.
 *
 * If that takes more than `timeout_ms`, the group ends. Whatever the status, the handle is stale afterwards and no
 * relayed put lands in the memory. This rank's streams must have passed their puts and waits on the window, unless
 * the group has ended; it then waits for the work in the CUDA context, as `cudaFree` does.
 * No other thread may be in a call on the window.
 */
enum putlane_status_t putlane_window_deregister(struct putlane_window_t *window,
                                                uint32_t timeout_ms);

/**
 * Sets `*pointer` to the start of `rank`'s part as this process maps it, or to NULL where puts are relayed.
 *
 * For a GPU window it is a device pointer, which kernels may use. It lasts until this rank ends the window.
 */
enum putlane_status_t putlane_window_pointer(struct putlane_window_t *window, int rank, void **pointer);

/**
 * Sets `*name` to the lane of puts to `rank`, such as "cuda", "cuda-staged", "shm" or "tcp". The text lasts for ever.
 */
enum putlane_status_t putlane_window_lane(struct putlane_window_t *window,
                                          int rank,
                                          const char **name);

/**
 * Starts to copy `size` bytes from `source` to `offset` in `rank`'s part of the window.
 *
 * For a host window the source is any host memory. For a GPU window it is host or GPU memory that is complete: the
 * put is not ordered with the caller's streams. The source must stay as it is until the put is known to have landed,
 * by a flush or by an answer from its target. Only a put of up to 4096 bytes into host memory has read it on return.
 * Puts land in any order. While the queue to `rank` is full, the call waits; on `PUTLANE_TIMEOUT` nothing was put.
 */
enum putlane_status_t putlane_put(struct putlane_window_t *window,
                                  int rank,
                                  size_t offset,
                                  const void *source,
                                  size_t size);

/**
 * As `putlane_put`, and then stores `value` in the `uint64_t` at `signal_offset` in the same part.
 *
 * The signal is never visible before this data, nor before that of earlier `putlane_put` and `putlane_put_signal`
 * calls to the same rank and window. `signal_offset` is a multiple of 8, outside the data. `size` may be 0.
 * The word changes whole. In a GPU window, nothing else may write it while a relayed signal is on its way.
 */
enum putlane_status_t putlane_put_signal(struct putlane_window_t *window,
                                         int rank,
                                         size_t offset,
                                         const void *source,
                                         size_t size,
                                         size_t signal_offset,
                                         uint64_t value);

/**
 * As `putlane_put_signal`, but `value` is added to the `uint64_t`. Since version 3.
 *
 * Any number of ranks may add to one word, and the sum wraps. In a GPU window, nothing else may write the word while an
 * addition is on its way.
 */
enum putlane_status_t putlane_put_add(struct putlane_window_t *window,
                                      int rank,
                                      size_t offset,
                                      const void *source,
                                      size_t size,
                                      size_t signal_offset,
                                      uint64_t value);

/**
 * Waits until the `uint64_t` at `signal_offset` in this rank's part is at least `value`.
 *
 * A signal that has come is reported even if the group has since ended.
 */
enum putlane_status_t putlane_wait_signal(struct putlane_window_t *window,
                                          size_t signal_offset,
                                          uint64_t value,
                                          uint32_t timeout_ms);

/**
 * As `putlane_put` for a GPU window and a source in GPU memory, in the order of a `cudaStream_t` or `CUstream`.
 *
 * The source is read after the stream's earlier work, and is free for its later work. The stream must be of the
 * context of the window's memory, and may be NULL. A graph can capture the call only on the `cuda` lane.
 */
enum putlane_status_t putlane_put_on_stream(struct putlane_window_t *window,
                                            int rank,
                                            size_t offset,
                                            const void *source,
                                            size_t size,
                                            void *stream);

/**
 * As `putlane_put_on_stream`, with a signal as in `putlane_put_signal`.
 *
 * The signal is never visible before this data, nor before the stream's earlier puts to the same rank and window.
 */
enum putlane_status_t putlane_put_signal_on_stream(struct putlane_window_t *window,
                                                   int rank,
                                                   size_t offset,
                                                   const void *source,
                                                   size_t size,
                                                   size_t signal_offset,
                                                   uint64_t value,
                                                   void *stream);

/**
 * As `putlane_put_signal_on_stream`, with a signal that adds as in `putlane_put_add`. Since version 3.
 *
 * A graph can capture the call only if all parts of the window lie on one GPU or are joined by NVLink.
 */
enum putlane_status_t putlane_put_add_on_stream(struct putlane_window_t *window,
                                                int rank,
                                                size_t offset,
                                                const void *source,
                                                size_t size,
                                                size_t signal_offset,
                                                uint64_t value,
                                                void *stream);

/**
 * Holds a stream's later work until a signal in this rank's part of a GPU window is at least `value`.
 *
 * The call does not wait. The end of the group releases the stream too, so see `putlane_group_status`. Queue the
 * puts that peers wait for first: until the signal comes, calls such as `cudaFree` block.
 */
enum putlane_status_t putlane_wait_signal_on_stream(struct putlane_window_t *window,
                                                    size_t signal_offset,
                                                    uint64_t value,
                                                    void *stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PUTLANE_H */
