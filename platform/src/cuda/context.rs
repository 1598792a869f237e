//! A CUDA context, and making it current for a moment.

use std::ffi::{c_int, c_uint};
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use super::driver::sys::{CUcontext, CUlimit, CUmemLocation, CUmemLocationType, CUstreamCaptureMode};
use super::driver::{self, Driver};
use crate::os::standard_streams;
use crate::usage::{CONTEXTS, Held};
use crate::{Result, cu};

const NEEDS_CONTEXT: &str = "GPU buffers need a second CUDA context: about 270 MB of GPU memory, a compute mode \
    that allows it and, under MPS, CUDA_DEVICE_MAX_CONNECTIONS well below 32";

/// A context of our own, or one that the application lends.
pub struct Context {
    /// The driver that it belongs to.
    pub driver: &'static Driver,
    /// Its GPU.
    pub device: c_int,
    raw: CUcontext,
    /// There is one if we made it, and destroy it.
    pub(super) owned: Option<Held>,
}

// SAFETY: the driver lets any thread use a context.
unsafe impl Send for Context {}
// SAFETY: the driver lets threads use a context at the same time.
unsafe impl Sync for Context {}

impl Context {
    /// Makes a context on the GPU with this ordinal, leaving the thread's current one as it was.
    pub fn create(ordinal: c_int) -> Result<Arc<Self>> {
        let driver = driver::get()?;
        let (mut device, mut raw) = (0, ptr::null_mut());
        let _relaxed = RelaxedCapture::new(driver);
        standard_streams::reserve();
        // SAFETY: the outputs are live locals, and the pop undoes the push that creation implies.
        unsafe {
            cu!(driver, cuDeviceGet(&mut device, ordinal))?;
            cu!(driver, cuCtxCreate_v2(&mut raw, 0, device)).map_err(|error| error.during(NEEDS_CONTEXT))?;
            // Halves the context's GPU memory. Our kernel uses none of these.
            for limit in [
                CUlimit::CU_LIMIT_STACK_SIZE,
                CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE,
                CUlimit::CU_LIMIT_PRINTF_FIFO_SIZE,
            ] {
                (driver.cuCtxSetLimit)(limit, 0);
            }
            (driver.cuCtxPopCurrent_v2)(&mut ptr::null_mut());
        }
        Ok(Arc::new(Self { driver, raw, device, owned: Some(CONTEXTS.hold(1)) }))
    }

    /// The context that the CUDA runtime uses on the GPU with this ordinal. It stays retained.
    pub fn primary(ordinal: c_int) -> Result<Arc<Self>> {
        let (driver, mut device, mut raw) = (driver::get()?, 0, ptr::null_mut());
        // SAFETY: the outputs are live locals.
        unsafe {
            cu!(driver, cuDeviceGet(&mut device, ordinal))?;
            cu!(driver, cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        Ok(Arc::new(Self { driver, raw, device, owned: None }))
    }

    /// A context of the application's.
    ///
    /// # Safety
    /// The handle must be that of a context on this GPU, whenever the result is entered.
    pub unsafe fn borrowed(driver: &'static Driver, raw: CUcontext, device: c_int) -> Self {
        Self { driver, raw, device, owned: None }
    }

    /// The context that the calling thread has current, if it has one.
    ///
    /// # Safety
    /// The application must not have destroyed it whenever the result is entered.
    pub unsafe fn current() -> Option<Self> {
        let (driver, mut raw, mut device) = (driver::get().ok()?, ptr::null_mut(), 0);
        // SAFETY: the outputs are live locals.
        let is_found =
            unsafe { (driver.cuCtxGetCurrent)(&mut raw) == 0 && (driver.cuCtxGetDevice)(&mut device) == 0 };
        is_found.then_some(Self { driver, raw, device, owned: None })
    }

    /// The context in which the calling thread works on memory of this GPU. `owner` is 0 for VMM and pool memory.
    ///
    /// # Safety
    /// The application must not have destroyed it whenever the result is entered.
    pub(super) unsafe fn for_memory(owner: usize, device: c_int) -> Result<Arc<Self>> {
        // SAFETY: the caller has promised the context.
        let known = unsafe {
            match owner {
                0 => Self::current().filter(|context| context.device == device),
                _ => Some(Self::borrowed(driver::get()?, owner as CUcontext, device)),
            }
        };
        known.map_or_else(|| Self::primary(device), |context| Ok(Arc::new(context)))
    }

    /// The driver's handle.
    pub fn raw(&self) -> CUcontext {
        self.raw
    }

    /// A number that no other context of this process ever has, not even this one after a reset.
    pub(super) fn id(&self) -> Result<u64> {
        let (mut id, _entered) = (0, self.enter()?);
        // SAFETY: the context is current, so it lives, and the output is a live local.
        unsafe { cu!(self.driver, cuCtxGetId(self.raw, &mut id)) }.map(|()| id)
    }

    pub(super) fn location(&self) -> CUmemLocation {
        CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: self.device }
    }

    /// Makes the context current until the guard is dropped.
    pub fn enter(&self) -> Result<Entered> {
        // SAFETY: our own and primary contexts keep their handles, and that of any other was promised to us.
        unsafe { cu!(self.driver, cuCtxPushCurrent_v2(self.raw)) }?;
        Ok(Entered(RelaxedCapture::new(self.driver)))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.owned.is_some() {
            let _relaxed = RelaxedCapture::new(self.driver);
            // SAFETY: everything made in this context holds a reference to it, so nothing is left to use it.
            unsafe { (self.driver.cuCtxDestroy_v2)(self.raw) };
        }
    }
}

/// Runs `body` while the calling thread has no context current.
pub fn without_context<T>(body: impl FnOnce() -> T) -> T {
    let Some(driver) = driver::if_loaded() else { return body() };
    let (mut stack, mut top) = (Vec::new(), ptr::null_mut());
    // SAFETY: the output is a live local.
    while unsafe { (driver.cuCtxPopCurrent_v2)(&mut top) } == 0 && !top.is_null() {
        stack.push(top);
    }
    let result = body();
    for context in stack.into_iter().rev() {
        // SAFETY: it was current on this thread a moment ago.
        unsafe { (driver.cuCtxPushCurrent_v2)(context) };
    }
    result
}

/// While this lives, our calls do not invalidate a graph that another thread is capturing.
struct RelaxedCapture {
    driver: &'static Driver,
    previous: c_uint,
    this_thread: PhantomData<*const ()>,
}

impl RelaxedCapture {
    fn new(driver: &'static Driver) -> Self {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
        // SAFETY: it swaps a live integer with a setting of this thread.
        unsafe { (driver.cuThreadExchangeStreamCaptureMode)(&mut mode) };
        Self { driver, previous: mode, this_thread: PhantomData }
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: it swaps a live integer with a setting of this thread.
        unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(&mut self.previous) };
    }
}

/// Restores the thread's previous context when dropped.
pub struct Entered(RelaxedCapture);

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: it undoes the push in `enter`, on the same thread.
        unsafe { (self.0.driver.cuCtxPopCurrent_v2)(&mut ptr::null_mut()) };
    }
}
