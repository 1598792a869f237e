//! putlane as an NCCL net plugin: `ncclNetPlugin_v6` to `v12`, a tuner, and the GIN and RMA tables.
//!
//! `setup`, `properties`, `registration` and `comm` implement the newest signatures, and `adapters` the older ones. `tuner` keeps
//! LL128 off our lanes, and `guard` refuses it, and ranks that disagree, where the tuner cannot help.
//! `gpu_buffers` offers NCCL those on request. `encryption` follows NCCL in turning that on.
//! `rma` serves NCCL's windows.
//!
//! # Safety of the entry points
//! Each takes what NCCL's plugin contract says. Beyond that, NULL is refused wherever it would be followed,
//! and contexts, listeners and memory handles are table keys, so that stale or foreign ones are refused too.

mod adapters;
mod comm;
mod context;
mod encryption;
mod environment;
mod fused;
mod gpu_buffers;
mod guard;
mod logger;
mod nccl_file;
mod properties;
mod registration;
mod rma;
mod setup;
mod tables;
mod tuner;

use std::ffi::c_int;

use nccl_sys::Status;
use nccl_sys::net::{Name, Opaque};
use putlane_core::base::table::TableKey;
use putlane_platform::{Error, ErrorKind, Result, boundary};

/// What `NCCL_NET` is matched against.
const NAME: Name = Name(c"putlane".as_ptr());
/// The most that NCCL puts in one message.
const MAX_MESSAGE: usize = 1 << 30;

/// Runs an entry point: no panic leaves it, and an error is logged and becomes NCCL's code.
fn entry(call: &str, body: impl FnOnce() -> Result<()>) -> Status {
    boundary::guard(call, || body().map_err(with_advice)).map_or_else(status_of, |()| nccl_sys::SUCCESS)
}

fn status_of(kind: ErrorKind) -> Status {
    match kind {
        ErrorKind::Argument | ErrorKind::Internal => nccl_sys::INTERNAL_ERROR,
        ErrorKind::Usage => nccl_sys::INVALID_USAGE,
        ErrorKind::Remote => nccl_sys::REMOTE_ERROR,
        ErrorKind::System => nccl_sys::SYSTEM_ERROR,
        ErrorKind::Cuda => nccl_sys::CUDA_ERROR,
    }
}

/// Adds what to do about an error that ends the job. One of usage names its own remedy.
#[cold]
fn with_advice(error: Error) -> Error {
    let advice = match error.kind {
        ErrorKind::Remote => "The peer's own output may have the first error",
        ErrorKind::Cuda => "`putlane run --host`, or PUTLANE_BUFFERS=host, runs without our GPU copies",
        ErrorKind::System => "`putlane doctor` checks this machine and its limits",
        ErrorKind::Usage | ErrorKind::Argument | ErrorKind::Internal => return error,
    };
    error.followed_by(format_args!(". {advice}"))
}

fn to_pointer(key: impl TableKey) -> Opaque {
    key.to_bits() as Opaque
}

fn to_key<K: TableKey>(pointer: Opaque) -> K {
    K::from_bits(pointer as u64)
}

fn device_index(device: c_int) -> Result<usize> {
    device
        .try_into()
        .map_err(|_| Error::new(ErrorKind::Argument, format_args!("there is no device {device}")))
}

/// An output that reads as NULL until the call has something to give.
///
/// # Safety
/// `out` must be NULL or writable.
unsafe fn cleared<'a>(out: *mut Opaque, name: &str) -> Result<&'a mut Opaque> {
    // SAFETY: the caller has promised NULL or a writable output.
    let out = unsafe { boundary::required(out, name) }?;
    *out = std::ptr::null_mut();
    Ok(out)
}
