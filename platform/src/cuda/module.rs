//! Loads the modules of [`putlane_kernels`], and launches their kernels.

use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use putlane_kernels::{Grid, Kernel, STATE};

use super::Context;
use super::driver::{Driver, sys};
use crate::{Result, cu};

/// PTX that the driver has compiled for one context. Dropping it unloads it.
pub struct Module {
    /// NULL once it is left to its context.
    raw: sys::CUmodule,
    context: Arc<Context>,
}

// SAFETY: the driver lets any thread use a module.
unsafe impl Send for Module {}

impl Module {
    /// Loads one of the modules in [`putlane_kernels::ptx`].
    pub fn load(context: &Arc<Context>, ptx: &CStr) -> Result<Self> {
        let (mut raw, _entered) = (ptr::null_mut(), context.enter()?);
        // SAFETY: the output is a live local, and the source is a C string.
        unsafe { cu!(context.driver, cuModuleLoadData(&mut raw, ptx.as_ptr().cast())) }?;
        Ok(Self { raw, context: context.clone() })
    }

    /// Finds a kernel in the module.
    pub fn function<K: Kernel>(&self) -> Result<KernelFunction<K>> {
        let (driver, mut raw, _entered) = (self.context.driver, ptr::null_mut(), self.context.enter()?);
        // SAFETY: the output is a live local, and the module is loaded or NULL.
        unsafe { cu!(driver, cuModuleGetFunction(&mut raw, self.raw, K::NAME.as_ptr())) }?;
        Ok(KernelFunction { driver, raw, kernel: PhantomData })
    }

    /// The address of the module's own GPU memory, which starts as zeroes.
    pub fn state(&self) -> Result<u64> {
        let (mut address, _entered) = (0, self.context.enter()?);
        // SAFETY: the outputs are live locals, and the module is loaded or NULL.
        unsafe {
            cu!(self.context.driver, cuModuleGetGlobal_v2(&mut address, &mut 0, self.raw, STATE.as_ptr()))
        }?;
        Ok(address)
    }

    /// Lets go of the module without unloading it. It ends, or has ended, with its context.
    pub fn forget(&mut self) {
        self.raw = ptr::null_mut();
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if !self.raw.is_null()
            && let Ok(_entered) = self.context.enter()
        {
            // SAFETY: the module is ours, and `Function::launch` was promised that it would not be needed now.
            unsafe { (self.context.driver.cuModuleUnload)(self.raw) };
        }
    }
}

/// The kernel `K` in a loaded [`Module`].
#[derive(Clone, Copy)]
pub struct KernelFunction<K> {
    driver: &'static Driver,
    raw: sys::CUfunction,
    kernel: PhantomData<K>,
}

// SAFETY: the driver lets any thread use a function.
unsafe impl<K> Send for KernelFunction<K> {}
// SAFETY: the driver lets threads launch a function at the same time.
unsafe impl<K> Sync for KernelFunction<K> {}

impl<K: Kernel> KernelFunction<K> {
    /// Queues the kernel on a stream.
    ///
    /// # Safety
    /// The module's context must be current, and the stream a live one of it. Until the kernel has ended, the module
    /// must stay loaded, and the memory that the arguments lead to must be mapped for that context's kernels.
    pub unsafe fn launch(&self, stream: sys::CUstream, mut kernel: K) -> Result<()> {
        let Grid { blocks, threads } = kernel.grid();
        let mut argument: *mut c_void = (&raw mut kernel).cast();
        // SAFETY: the entry's one parameter is a `K`, which the driver copies before it returns. The caller has
        // promised the context, the stream and the memory.
        unsafe {
            cu!(
                self.driver,
                cuLaunchKernel(
                    self.raw,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream,
                    &mut argument,
                    ptr::null_mut()
                )
            )
        }
    }
}
