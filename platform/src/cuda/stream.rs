//! A stream of ours.

use std::ptr;
use std::sync::Arc;

use super::Context;
use super::driver::{NOT_READY, sys};
use crate::{Result, cu};

/// A stream that does not wait for the default one.
pub struct OwnStream {
    /// NULL once it has gone with its context.
    raw: sys::CUstream,
    context: Arc<Context>,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for OwnStream {}

impl OwnStream {
    /// Makes one in this context.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut raw, _entered) = (ptr::null_mut(), context.enter()?);
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the output is a live local.
        unsafe { cu!(context.driver, cuStreamCreate(&mut raw, flags)) }?;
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
            code => self.context.driver.check("a put on the GPU", code).map(|()| true),
        }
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
