//! Each version's signatures, in terms of `setup` and `operations`.
//!
//! Hints are ignored, and every signal is strong.

use std::ffi::c_int;
use std::ptr::null_mut;

use nccl_sys::net::Opaque;
use nccl_sys::rma::{ConfigV13, ConfigV14, ConfigV17};
use nccl_sys::{SUCCESS, Status};
use putlane_lanes::group::queued::OperationKind;

use super::operations::{Data, SignalArguments, submit};
use super::setup;

pub unsafe extern "C" fn connect_v11(
    _context: Opaque,
    handles: *mut Opaque,
    ranks: c_int,
    rank: c_int,
    listener: Opaque,
    coll: *mut Opaque,
) -> Status {
    // SAFETY: NCCL passes a handle for each rank and a writable output, and keeps its abort flag through the call.
    unsafe { setup::connect((handles, ranks, rank), 1, listener, coll, null_mut()) }
}

pub unsafe extern "C" fn connect_v12(
    _context: Opaque,
    handles: *mut Opaque,
    ranks: c_int,
    rank: c_int,
    queues: c_int,
    _depth: c_int,
    listener: Opaque,
    coll: *mut Opaque,
) -> Status {
    // SAFETY: NCCL passes a handle for each rank and a writable output, and keeps its abort flag through the call.
    unsafe { setup::connect((handles, ranks, rank), queues.max(1) as usize, listener, coll, null_mut()) }
}

pub unsafe extern "C" fn connect_v17(
    _context: Opaque,
    handles: *mut Opaque,
    ranks: c_int,
    rank: c_int,
    listener: Opaque,
    coll: *mut Opaque,
    abort: *mut u32,
) -> Status {
    // SAFETY: NCCL passes a handle for each rank and a writable output, and keeps its abort flag through the call.
    unsafe { setup::connect((handles, ranks, rank), 1, listener, coll, abort) }
}

pub unsafe extern "C" fn create_context_v13(
    coll: Opaque,
    config: *mut ConfigV13,
    context: *mut Opaque,
    device_handle: *mut Opaque,
) -> Status {
    // SAFETY: NCCL passes a live configuration and writable outputs, or NULL.
    unsafe {
        if let Some(out) = device_handle.as_mut() {
            *out = null_mut();
        }
        setup::create_context(coll, config, |config| config.contexts, context)
    }
}

pub unsafe extern "C" fn create_context_v14(
    coll: Opaque,
    config: *mut ConfigV14,
    context: *mut Opaque,
) -> Status {
    // SAFETY: NCCL passes a live configuration and writable outputs, or NULL.
    unsafe { setup::create_context(coll, config, |config| config.contexts, context) }
}

pub unsafe extern "C" fn create_context_v17(
    coll: Opaque,
    config: *mut ConfigV17,
    context: *mut Opaque,
) -> Status {
    // SAFETY: NCCL passes a live configuration and writable outputs, or NULL.
    unsafe { setup::create_context(coll, config, |config| config.contexts, context) }
}

/// NCCL names a window by either handle, so they are the same.
pub unsafe extern "C" fn reg_mr_sym_v11(
    coll: Opaque,
    data: Opaque,
    size: usize,
    kind: c_int,
    flags: u64,
    memory: *mut Opaque,
    for_kernels: *mut Opaque,
) -> Status {
    // SAFETY: NCCL passes writable outputs and keeps the memory while it is used, and a call that succeeds has written
    // `memory`.
    unsafe {
        let status = setup::reg_mr_sym(coll, data, size, kind, flags, memory);
        if let Some(out) = for_kernels.as_mut() {
            *out = if status == SUCCESS { *memory } else { null_mut() };
        }
        status
    }
}

pub unsafe extern "C" fn reg_mr_sym_dma_buf_v11(
    coll: Opaque,
    data: Opaque,
    size: usize,
    kind: c_int,
    _offset: u64,
    _descriptor: c_int,
    flags: u64,
    memory: *mut Opaque,
    for_kernels: *mut Opaque,
) -> Status {
    // SAFETY: NCCL passes writable outputs, and keeps the memory while operations use it.
    unsafe { reg_mr_sym_v11(coll, data, size, kind, flags, memory, for_kernels) }
}

pub unsafe extern "C" fn reg_mr_sym_dma_buf_v14(
    coll: Opaque,
    data: Opaque,
    size: usize,
    kind: c_int,
    _offset: u64,
    _descriptor: c_int,
    flags: u64,
    memory: *mut Opaque,
) -> Status {
    // SAFETY: NCCL passes writable outputs, and keeps the memory while operations use it.
    unsafe { setup::reg_mr_sym(coll, data, size, kind, flags, memory) }
}

/// An entry point of the data path. Its line is its signature: what comes before the transfer's arguments, whether a
/// signal's follow those, and what comes before the request. It ends with the queue and the kind of transfer.
macro_rules! operations {
    ($($name:ident($($before:ident: $early:ty)?; data $(, $signal:ident)?; $($after:ident: $late:ty),*) => $queue:expr, $transfer:ident;)*) => {$(
        pub unsafe extern "C" fn $name(
            context: Opaque,
            $($before: $early,)?
            from_offset: u64, from: Opaque, size: usize, to_offset: u64, to: Opaque, rank: u32,
            $(word_offset: u64, $signal: Opaque, value: u64, op: u32,)?
            $($after: $late,)*
            request: *mut Opaque,
        ) -> Status {
            let data = Data(from_offset, from, size, to_offset, to, rank);
            let signal = None$(.or(Some(SignalArguments(word_offset, $signal, value, op))))?;
            // SAFETY: NCCL passes NULL or a writable output for the request.
            unsafe { submit((context, $queue), OperationKind::$transfer, data, signal, request) }
        }
    )*};
}

operations! {
    iput_v11(; data;) => 0, Put;
    iput_v12(; data; queue: c_int) => queue, Put;
    iput_v13(queue: c_int; data;) => queue, Put;
    iput_v17(queue: c_int; data; _hints: u32) => queue, Put;
    iget_v13(queue: c_int; data;) => queue, Get;
    iget_v17(queue: c_int; data; _hints: u32) => queue, Get;
    iput_signal_v11(; data, signal;) => 0, Put;
    iput_signal_v12(; data, signal; queue: c_int) => queue, Put;
    iput_signal_v13(queue: c_int; data, signal;) => queue, Put;
    iput_signal_v14(queue: c_int; data, signal; _is_strong: bool) => queue, Put;
    iput_signal_v17(queue: c_int; data, signal; _is_strong: bool, _hints: u32) => queue, Put;
}
