//! Our CUDA streams, and waiting for the GPU within a limit.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Context;
use super::driver::{Driver, NOT_READY, sys};
use crate::{Result, cu};

/// A GPU that has stopped is given up on after this long.
pub(super) const DRAIN_LIMIT: Duration = Duration::from_secs(5);
/// A wait keeps its core for this long, which outlasts a short copy.
const SPIN_LIMIT: Duration = Duration::from_micros(100);
/// The driver clamps it.
const HIGHEST_PRIORITY: c_int = -100;

/// Makes a stream in the current context. Its kernels, and its copies within the GPU, get the next free place there, and not
/// the one after the application's grid. The error is the driver's code.
pub(super) fn create_urgent(
    driver: &Driver,
    flags: sys::CUstream_flags,
) -> std::result::Result<sys::CUstream, u32> {
    let mut raw = ptr::null_mut();
    // SAFETY: the output is a live local.
    match unsafe { (driver.cuStreamCreateWithPriority)(&mut raw, flags as u32, HIGHEST_PRIORITY) } {
        0 => Ok(raw),
        code => Err(code),
    }
}

/// A CUDA stream that we have made, and destroy.
pub struct OwnStream {
    /// NULL once it has gone with its context.
    raw: sys::CUstream,
    context: Arc<Context>,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for OwnStream {}
// SAFETY: the driver lets threads queue work on one stream at the same time.
unsafe impl Sync for OwnStream {}

impl OwnStream {
    /// Makes a stream that does not wait for the context's default stream.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut raw, _entered) = (ptr::null_mut(), context.enter()?);
        // SAFETY: the output is a live local.
        unsafe {
            cu!(context.driver, cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
        }?;
        Ok(Self { raw, context: context.clone() })
    }

    /// The same, but [urgent](create_urgent).
    pub(super) fn urgent(context: &Arc<Context>) -> Result<Self> {
        Self::with_priority(context, sys::CUstream_flags::CU_STREAM_NON_BLOCKING)
    }

    /// Makes an urgent stream that waits for the context's default stream.
    pub(super) fn behind_default(context: &Arc<Context>) -> Result<Self> {
        Self::with_priority(context, sys::CUstream_flags::CU_STREAM_DEFAULT)
    }

    fn with_priority(context: &Arc<Context>, flags: sys::CUstream_flags) -> Result<Self> {
        let (driver, _entered) = (context.driver, context.enter()?);
        let raw =
            create_urgent(driver, flags).map_err(|code| driver.error("cuStreamCreateWithPriority", code))?;
        Ok(Self { raw, context: context.clone() })
    }

    /// The driver's handle.
    pub fn raw(&self) -> sys::CUstream {
        self.raw
    }

    /// Whether all its work is done. It is an error if that has failed.
    pub fn is_idle(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is ours and lives, or else it is the default one.
        match unsafe { (self.context.driver.cuStreamQuery)(self.raw) } {
            NOT_READY => Ok(false),
            code => self.context.driver.check("a GPU copy", code).map(|()| true),
        }
    }

    /// Waits for all its work, without a limit. The caller has entered the context.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is ours and lives, or else it is the default one.
        unsafe { cu!(self.context.driver, cuStreamSynchronize(self.raw)) }
    }

    /// Lets go of a stream whose context has been reset or destroyed, without touching it.
    pub fn forget(&mut self) {
        self.raw = ptr::null_mut();
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        if !self.raw.is_null()
            && let Ok(_entered) = self.context.enter()
        {
            // SAFETY: the stream is ours, and is not used again.
            unsafe { (self.context.driver.cuStreamDestroy_v2)(self.raw) };
        }
    }
}

/// Polls work on the GPU until it is done. False if it is not, `limit` after `began`.
pub(super) fn drain(
    began: Instant,
    limit: Duration,
    mut is_done: impl FnMut() -> Result<bool>,
) -> Result<bool> {
    while !is_done()? {
        match began.elapsed() {
            waited if waited > limit => return Ok(false),
            waited if waited > SPIN_LIMIT => std::thread::yield_now(),
            _ => std::hint::spin_loop(),
        }
    }
    Ok(true)
}
