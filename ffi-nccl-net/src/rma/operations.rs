//! The data path, which NCCL's progress threads call.

use std::ffi::c_int;

use nccl_sys::net::Opaque;
use nccl_sys::rma::{SIGNAL_ADD, SIGNAL_INCREMENT};
use nccl_sys::{SUCCESS, Status};
use putlane_lanes::group::queued::{OperationKind, QueuedOperation, WindowOffset};
use putlane_platform::boundary::required;
use putlane_platform::{Error, Result};

use super::objects::entry_on;
use crate::{cleared, to_key, to_pointer};

/// The arguments that all versions give for a transfer, in their order.
pub struct Data(pub u64, pub Opaque, pub usize, pub u64, pub Opaque, pub u32);
/// The arguments that all versions give for a signal, in their order.
pub struct SignalArguments(pub u64, pub Opaque, pub u64, pub u32);

fn place(memory: Opaque, offset: u64) -> WindowOffset {
    WindowOffset { window: to_key(memory), offset }
}

fn addition(SignalArguments(offset, memory, value, op): SignalArguments) -> Result<(WindowOffset, u64)> {
    match op {
        SIGNAL_INCREMENT => Ok((place(memory, offset), 1)),
        SIGNAL_ADD => Ok((place(memory, offset), value)),
        _ => Err(Error::argument(format_args!("there is no signal operation {op}"))),
    }
}

/// Starts an operation on one of a context's queues. Only a put may have a signal.
///
/// # Safety
/// `request` must be NULL or writable.
pub unsafe fn submit(
    (context, queue): (Opaque, c_int),
    kind: OperationKind,
    Data(from_offset, from, size, to_offset, to, rank): Data,
    signal: Option<SignalArguments>,
    request: *mut Opaque,
) -> Status {
    let (from, to) = (place(from, from_offset), place(to, to_offset));
    let (call, local, remote) = match kind {
        OperationKind::Get => ("iget", to, from),
        _ if signal.is_some() => ("iputSignal", from, to),
        _ => ("iput", from, to),
    };
    entry_on(call, context, |context| {
        // SAFETY: the caller has promised NULL or a writable output.
        let out = unsafe { cleared(request, "request") }?;
        let missing = || Error::argument(format_args!("the context has no queue {queue}"));
        let queue =
            usize::try_from(queue).ok().filter(|&queue| queue < context.queues).ok_or_else(missing)?;
        let addition = signal.map(addition).transpose()?;
        let operation =
            QueuedOperation { rank: rank as usize, queue, kind, local, remote, len: size as u64, addition };
        *out = to_pointer(context.coll.group.submit(&operation)?);
        Ok(())
    })
}

/// A get is done only once its data has landed, so there is nothing to flush.
pub unsafe extern "C" fn iflush(
    context: Opaque,
    _queue: c_int,
    _memory: Opaque,
    _rank: u32,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL passes NULL or a writable output.
    entry_on("iflush", context, |_| unsafe { cleared(request, "request") }.map(drop))
}

pub unsafe extern "C" fn test(coll: Opaque, request: Opaque, done: *mut c_int) -> Status {
    entry_on("test", coll, |context| {
        // SAFETY: NCCL passes NULL or a writable output.
        let done = unsafe { required(done, "done") }?;
        *done = 0;
        *done = context.coll.group.test(to_key(request))?.into();
        Ok(())
    })
}

pub unsafe extern "C" fn progress(context: Opaque) -> Status {
    entry_on("progress", context, |context| context.coll.group.poll())
}

/// The error is an answer here, and the call has not failed.
pub unsafe extern "C" fn query_last_error(context: Opaque, has_error: *mut bool) -> Status {
    let mut is_answered = false;
    let status = entry_on("queryLastError", context, |context| {
        // SAFETY: NCCL passes NULL or a writable output.
        let (out, status) = (unsafe { required(has_error, "hasError") }?, context.coll.group.status());
        (*out, is_answered) = (status.is_err(), true);
        status
    });
    if is_answered { SUCCESS } else { status }
}
