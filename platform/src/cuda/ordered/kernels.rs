//! The kernels of GPU windows, which one group hands on to the next in the same context.
//!
//! On some machines the driver keeps about 900 bytes of heap for each function of each module that was ever loaded.
//! So a module is never unloaded, and goes only with its context. Groups that live at the same time cannot share one,
//! because it has a word of state.

use std::ptr;
use std::sync::Mutex;

use crate::cuda::Context;
use crate::cuda::driver::sys;
use crate::{Result, cu, lock};

const SOURCE: &str = concat!(include_str!("kernels.ptx"), "\0");

static UNUSED: Mutex<Vec<Module>> = Mutex::new(Vec::new());

#[derive(Clone, Copy)]
struct Module {
    /// Never used again, not even after a reset. So a module that has gone with its context is never taken.
    context_id: u64,
    put: sys::CUfunction,
    wait: sys::CUfunction,
    /// The word that a wait sets when it is cut short.
    is_spoiled: u64,
}

// SAFETY: the driver lets any thread use its handles.
unsafe impl Send for Module {}

/// One group's use of a module. None of its kernels may be running when this is dropped.
pub struct Kernels(Module);

impl Kernels {
    /// # Safety
    /// The stream must be a live one of this context.
    pub unsafe fn take(context: &Context, stream: sys::CUstream) -> Result<Self> {
        let (driver, mut context_id, _entered) = (context.driver, 0, context.enter()?);
        // SAFETY: the context is current, so it lives, and the output is a live local.
        unsafe { cu!(driver, cuCtxGetId(context.raw(), &mut context_id)) }?;
        let unused = lock(&UNUSED).extract_if(.., |module| module.context_id == context_id).next();
        let Some(module) = unused else { return load(context, context_id).map(Self) };
        let kernels = Self(module);
        // SAFETY: the word is the module's, which nothing else uses now, and the caller's promise.
        unsafe {
            cu!(driver, cuMemsetD8Async(module.is_spoiled, 0, size_of::<u32>(), stream))?;
            cu!(driver, cuStreamSynchronize(stream))?;
        }
        Ok(kernels)
    }

    pub fn put(&self) -> sys::CUfunction {
        self.0.put
    }

    pub fn wait(&self) -> sys::CUfunction {
        self.0.wait
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        lock(&UNUSED).push(self.0);
    }
}

/// The context must be current.
fn load(context: &Context, context_id: u64) -> Result<Module> {
    let (driver, mut raw) = (context.driver, ptr::null_mut());
    let mut module = Module { context_id, put: ptr::null_mut(), wait: ptr::null_mut(), is_spoiled: 0 };
    // SAFETY: the outputs are live locals, and the strings end in NUL.
    unsafe {
        cu!(driver, cuModuleLoadData(&mut raw, SOURCE.as_ptr().cast()))?;
        let mut find = || {
            cu!(driver, cuModuleGetFunction(&mut module.put, raw, c"putlane_put".as_ptr()))?;
            cu!(driver, cuModuleGetFunction(&mut module.wait, raw, c"putlane_wait".as_ptr()))?;
            cu!(driver, cuModuleGetGlobal_v2(&mut module.is_spoiled, &mut 0, raw, c"is_spoiled".as_ptr()))
        };
        find().inspect_err(|_| _ = (driver.cuModuleUnload)(raw))?;
    }
    Ok(module)
}
