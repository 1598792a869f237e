//! Collectives on GPU memory.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use putlane_api::{Call, Collective, Collectives, MemoryKind, Reduction, Result};
use putlane_core::collective::{element_numbered, operation_numbered};
use putlane_platform::Error;
use putlane_platform::boundary::required;

use crate::group::{self, putlane_group_t};
use crate::objects::{self, Object};
use crate::status::{entry, milliseconds, putlane_status_t};

/// One rank's part in the collectives of a group.
pub struct putlane_collectives_t;

/// The type of a buffer's elements. Each has the number of its `ncclDataType_t`.
pub type putlane_type_t = c_int;
/// `int8_t`.
pub const PUTLANE_INT8: putlane_type_t = 0;
/// `uint8_t`.
pub const PUTLANE_UINT8: putlane_type_t = 1;
/// `int32_t`.
pub const PUTLANE_INT32: putlane_type_t = 2;
/// `uint32_t`.
pub const PUTLANE_UINT32: putlane_type_t = 3;
/// `int64_t`.
pub const PUTLANE_INT64: putlane_type_t = 4;
/// `uint64_t`.
pub const PUTLANE_UINT64: putlane_type_t = 5;
/// `__half`. It is added as a `float`, and rounded once.
pub const PUTLANE_FLOAT16: putlane_type_t = 6;
/// `float`.
pub const PUTLANE_FLOAT32: putlane_type_t = 7;
/// `double`.
pub const PUTLANE_FLOAT64: putlane_type_t = 8;
/// `__nv_bfloat16`. It is added as a `float`, and rounded once.
pub const PUTLANE_BFLOAT16: putlane_type_t = 9;

/// What is made of the ranks' elements, in the order of the ranks. Each has the number of its `ncclRedOp_t`.
pub type putlane_operation_t = c_int;
/// Integers wrap round.
pub const PUTLANE_SUM: putlane_operation_t = 0;
/// A NaN counts only if all are NaNs.
pub const PUTLANE_MAX: putlane_operation_t = 2;
/// A NaN counts only if all are NaNs.
pub const PUTLANE_MIN: putlane_operation_t = 3;
/// Of integers, it is their wrapped sum, divided and rounded toward zero.
pub const PUTLANE_AVERAGE: putlane_operation_t = 4;

/// Asks for a window in the GPUs' own memory. It is used if every rank asks, and can map the others'.
pub const PUTLANE_COLLECTIVES_ON_GPU: u32 = 1;

fn find(collectives: *mut putlane_collectives_t) -> Result<Arc<Collectives>> {
    objects::find(collectives, "set of collectives", |object| {
        if let Object::Collectives(collectives) = object { Some(collectives.clone()) } else { None }
    })
}

/// Readies collectives among the 1 to 8 ranks of a group on one machine, and proves them with known data. Collective.
/// Since version 4.
///
/// They run in the primary context of the GPU with the ordinal `device`, which the CUDA runtime uses. Their window lies
/// in pinned host memory, unless `flags` is `PUTLANE_COLLECTIVES_ON_GPU`. If a rank cannot start, all fail, and the group
/// goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_collectives_create(
    group: *mut putlane_group_t,
    device: c_int,
    flags: u32,
    collectives: *mut *mut putlane_collectives_t,
) -> putlane_status_t {
    entry("putlane_collectives_create", || {
        // SAFETY: an output is NULL or writable.
        let output = unsafe { required(collectives, "collectives") }?;
        let medium = match flags {
            0 => MemoryKind::Host,
            PUTLANE_COLLECTIVES_ON_GPU => MemoryKind::Gpu,
            _ => return Err(Error::argument(format_args!("there are no flags {flags:#x}")).into()),
        };
        let made = Collectives::new(&group::find(group)?, device, medium)?;
        *output = objects::add(Object::Collectives(Arc::new(made)))?;
        Ok(())
    })
}

/// Waits for the calls that are queued, and until every rank has called this. Collective. Since version 4.
///
/// If either takes more than `timeout_ms`, the group ends. Whatever the status, the handle is gone, and a graph that
/// holds one of their calls must not be launched again.
#[unsafe(no_mangle)]
pub extern "C" fn putlane_collectives_destroy(
    collectives: *mut putlane_collectives_t,
    timeout_ms: u32,
) -> putlane_status_t {
    entry("putlane_collectives_destroy", || {
        let closing = find(collectives)?;
        objects::remove(collectives, "set of collectives")?;
        closing.close_shared(milliseconds(timeout_ms))
    })
}

/// Queues a call that gives every rank's `output` the reduction of all their `input`s of `count` elements. Since version 4.
///
/// Every rank must make the same calls in the same order, and they run one at a time in that order. `stream` is a
/// `cudaStream_t` of their GPU, and may be capturing. The buffers are any memory that its kernels reach, at any address,
/// and may be the same. All ranks get the same bits, and so does a second run. The end of the group releases the kernel,
/// so ask `putlane_group_status` before trusting the output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_all_reduce(
    collectives: *mut putlane_collectives_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: putlane_type_t,
    operation: putlane_operation_t,
    stream: *mut c_void,
) -> putlane_status_t {
    // SAFETY: the header asks the caller for a live stream, and buffers that its kernels reach.
    entry("putlane_all_reduce", || unsafe {
        let (reduction, len) = reduction_of(count, element, operation)?;
        enqueue(collectives, Collective::AllReduce(reduction), input, output, len, stream)
    })
}

/// As `putlane_all_reduce`, but each `input` has `count` elements for every rank, whose `output` gets the reduction of its
/// own. In place, `output` is this rank's part of `input`. Since version 4.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_reduce_scatter(
    collectives: *mut putlane_collectives_t,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    element: putlane_type_t,
    operation: putlane_operation_t,
    stream: *mut c_void,
) -> putlane_status_t {
    // SAFETY: the header asks the caller for a live stream, and buffers that its kernels reach.
    entry("putlane_reduce_scatter", || unsafe {
        let (reduction, len) = reduction_of(count, element, operation)?;
        enqueue(collectives, Collective::ReduceScatter(reduction), input, output, len, stream)
    })
}

/// As `putlane_all_reduce`, but every `output` gets the `size` bytes of each rank's `input`, in the order of the ranks. In
/// place, `input` is this rank's part of `output`. Since version 4.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_all_gather(
    collectives: *mut putlane_collectives_t,
    input: *const c_void,
    output: *mut c_void,
    size: usize,
    stream: *mut c_void,
) -> putlane_status_t {
    // SAFETY: the header asks the caller for a live stream, and buffers that its kernels reach.
    entry("putlane_all_gather", || unsafe {
        enqueue(collectives, Collective::AllGather, input, output, size as u64, stream)
    })
}

/// As `putlane_all_reduce`, but every `output` gets the `size` bytes of the `input` of `root`. The other ranks' `input` may
/// be NULL. Since version 4.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_broadcast(
    collectives: *mut putlane_collectives_t,
    input: *const c_void,
    output: *mut c_void,
    size: usize,
    root: c_int,
    stream: *mut c_void,
) -> putlane_status_t {
    // SAFETY: the header asks the caller for a live stream, and buffers that its kernels reach.
    entry("putlane_broadcast", || unsafe {
        enqueue(collectives, Collective::Broadcast { root: root as u32 }, input, output, size as u64, stream)
    })
}

/// The reduction, and the bytes of so many of its elements.
fn reduction_of(count: usize, element: c_int, operation: c_int) -> Result<(Reduction, u64)> {
    let unknown = |what, number| Error::argument(format_args!("there is no {what} {number}"));
    let element = element_numbered(element).ok_or_else(|| unknown("type", element))?;
    let operation = operation_numbered(operation).ok_or_else(|| unknown("operation", operation))?;
    Ok((Reduction { element, operation }, (count as u64).saturating_mul(element.size())))
}

/// # Safety
/// That of [`Collectives::enqueue`].
unsafe fn enqueue(
    collectives: *mut putlane_collectives_t,
    collective: Collective,
    input: *const c_void,
    output: *mut c_void,
    len: u64,
    stream: *mut c_void,
) -> Result<()> {
    let call = Call { collective, input: input as u64, output: output as u64, len };
    // SAFETY: the caller has promised the stream and the buffers.
    unsafe { find(collectives)?.enqueue(call, stream.cast()) }
}
