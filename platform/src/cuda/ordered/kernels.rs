//! The kernels of GPU windows, which one group hands on to the next in the same context.
//!
//! On some machines the driver keeps about 900 bytes of heap for each function of each module that was ever loaded.
//! So a module is never unloaded, and goes only with its context. Groups that live at the same time cannot share one,
//! because it has a word of state.

use std::sync::{Arc, Mutex};

use putlane_kernels::ptx;
use putlane_kernels::window::{PutSignal, WaitSignal};

use crate::cuda::{Context, KernelFunction, Module, OwnStream};
use crate::{Result, cu, lock};

static UNUSED: Mutex<Vec<WindowKernels>> = Mutex::new(Vec::new());

#[derive(Clone, Copy)]
pub struct WindowKernels {
    /// Never used again, not even after a reset. So a module that has gone with its context is never taken.
    context_id: u64,
    pub put: KernelFunction<PutSignal>,
    pub wait: KernelFunction<WaitSignal>,
    /// The address of the word that a wait sets when it is cut short.
    pub spoiled: u64,
}

impl WindowKernels {
    /// Kernels for one group alone. The stream is one of this context.
    pub fn take(context: &Arc<Context>, stream: &OwnStream) -> Result<Self> {
        let (driver, context_id, _entered) = (context.driver, context.id()?, context.enter()?);
        let unused = lock(&UNUSED).extract_if(.., |kernels| kernels.context_id == context_id).next();
        let Some(kernels) = unused else {
            let mut module = Module::load(context, ptx::WINDOW)?;
            let (put, wait, spoiled) = (module.function()?, module.function()?, module.state()?);
            module.forget();
            return Ok(Self { context_id, put, wait, spoiled });
        };
        // SAFETY: the word is the module's, which nothing else uses now.
        let queued =
            unsafe { cu!(driver, cuMemsetD8Async(kernels.spoiled, 0, size_of::<u64>(), stream.raw())) };
        queued.and_then(|()| stream.synchronize()).map(|()| kernels).inspect_err(|_| kernels.hand_on())
    }

    /// Leaves them for the next group. None of them may be running.
    pub fn hand_on(self) {
        lock(&UNUSED).push(self);
    }
}
