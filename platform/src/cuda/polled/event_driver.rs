//! The CUDA calls of the core's event queues.

use std::ptr;

use putlane_core::gpu::events;

use crate::cuda::driver::sys::{self, CUcontext, CUevent, CUstream};
use crate::cuda::driver::{Driver, NOT_READY};
use crate::cuda::stream::create_urgent;

/// The core's view of the real driver. The caller keeps the right context current.
pub struct EventDriver(&'static Driver);

impl EventDriver {
    /// Takes the driver's word for every handle.
    ///
    /// # Safety
    /// It may be passed only contexts whose handle is valid, and only live streams and events that it has made.
    pub unsafe fn new(driver: &'static Driver) -> Self {
        Self(driver)
    }
}

pub(super) fn outcome(code: u32) -> std::result::Result<(), u32> {
    if code == 0 { Ok(()) } else { Err(code) }
}

#[allow(clippy::not_unsafe_ptr_arg_deref)] // Making the value is the unsafe step.
impl events::Driver for EventDriver {
    type Context = CUcontext;
    type Stream = CUstream;
    type Event = CUevent;

    fn context_id(&mut self, context: CUcontext) -> Option<u64> {
        let mut id = 0;
        // SAFETY: the output is a live local.
        (unsafe { (self.0.cuCtxGetId)(context, &mut id) } == 0).then_some(id)
    }

    fn create_stream(&mut self, _: CUcontext) -> std::result::Result<CUstream, u32> {
        create_urgent(self.0, sys::CUstream_flags::CU_STREAM_NON_BLOCKING)
    }

    fn create_event(&mut self, _: CUcontext) -> std::result::Result<CUevent, u32> {
        let (mut event, flags) = (ptr::null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the output is a live local.
        outcome(unsafe { (self.0.cuEventCreate)(&mut event, flags) }).map(|()| event)
    }

    fn record(&mut self, event: CUevent, stream: CUstream) -> std::result::Result<(), u32> {
        // SAFETY: promised to `new`.
        outcome(unsafe { (self.0.cuEventRecord)(event, stream) })
    }

    fn query(&mut self, event: CUevent) -> std::result::Result<bool, u32> {
        // SAFETY: `new` was promised that only live handles of the current context are passed.
        match unsafe { (self.0.cuEventQuery)(event) } {
            NOT_READY => Ok(false),
            code => outcome(code).map(|()| true),
        }
    }

    fn destroy_stream(&mut self, stream: CUstream) {
        // SAFETY: `new` was promised that only live handles of the current context are passed.
        unsafe { (self.0.cuStreamDestroy_v2)(stream) };
    }

    fn destroy_event(&mut self, event: CUevent) {
        // SAFETY: `new` was promised that only live handles of the current context are passed.
        unsafe { (self.0.cuEventDestroy_v2)(event) };
    }
}
