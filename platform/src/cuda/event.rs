//! Events that order the application's streams.

use std::ptr;
use std::sync::Arc;

use super::Context;
use super::driver::{NOT_READY, sys};
use crate::{Result, cu};

/// An event that we have made, and destroy. One that was never recorded counts as having happened.
pub struct Event {
    raw: sys::CUevent,
    context: Arc<Context>,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut raw, _entered) = (ptr::null_mut(), context.enter()?);
        // SAFETY: the output is a live local.
        unsafe {
            cu!(context.driver, cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))
        }?;
        Ok(Self { raw, context: context.clone() })
    }

    pub fn raw(&self) -> sys::CUevent {
        self.raw
    }

    /// Makes it stand for the work that is on a stream now.
    ///
    /// # Safety
    /// The stream must be live.
    pub unsafe fn record(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the event is ours, and the caller has promised the stream.
        unsafe { cu!(self.context.driver, cuEventRecord(self.raw, stream)) }
    }

    /// Holds a stream's later work until what it stands for now has happened.
    ///
    /// # Safety
    /// The stream must be live.
    pub unsafe fn hold(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the event is ours, and the caller has promised the stream.
        unsafe { cu!(self.context.driver, cuStreamWaitEvent(stream, self.raw, 0)) }
    }

    /// Holds a capturing stream's later work until what it stands for at the graph's launch has happened.
    ///
    /// # Safety
    /// The stream must be live.
    pub unsafe fn hold_at_each_replay(&self, stream: sys::CUstream) -> Result<()> {
        const EXTERNAL: u32 = 1;
        // SAFETY: the event is ours, and the caller has promised the stream.
        unsafe { cu!(self.context.driver, cuStreamWaitEvent(stream, self.raw, EXTERNAL)) }
    }

    pub fn has_happened(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the event is ours.
        match unsafe { (self.context.driver.cuEventQuery)(self.raw) } {
            NOT_READY => Ok(false),
            code => self.context.driver.check("a collective", code).map(|()| true),
        }
    }

    /// Waits until it has happened or the GPU has failed. It polls, since a wait inside the driver can lock other threads out.
    pub fn wait(&self) {
        while matches!(self.has_happened(), Ok(false)) {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the event is ours, and is not used again.
            unsafe { (self.context.driver.cuEventDestroy_v2)(self.raw) };
        }
    }
}
