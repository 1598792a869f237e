//! Host memory that the GPU reaches: the driver's own, and ours that is registered with it.

use std::ffi::{c_uint, c_void};
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::Arc;

use putlane_core::memory::region::Span;

use super::Context;
use super::attributes::buffer_id;
use super::driver::sys;
use crate::usage::{Held, PINNED_BYTES};
use crate::{Result, cu};

/// A value in pinned memory that belongs to a context. Kernels find it at the same address as the CPU.
pub struct Pinned<T> {
    value: *mut T,
    buffer_id: u64,
    context: Arc<Context>,
    _held: Held,
}

// SAFETY: it owns its value as a box does, and the driver lets any thread free it.
unsafe impl<T: Send> Send for Pinned<T> {}

impl<T> Pinned<T> {
    /// Allocates it as zeroes.
    ///
    /// # Safety
    /// Zeroes must be a valid `T`. It must not be dereferenced once the context has been reset or destroyed.
    pub unsafe fn zeroed(context: &Arc<Context>) -> Result<Self> {
        let (driver, mut bytes, _entered) = (context.driver, ptr::null_mut(), context.enter()?);
        // SAFETY: the output is a live local, and then the start of pages that hold a `T`.
        unsafe {
            cu!(driver, cuMemHostAlloc(&mut bytes, size_of::<T>(), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            bytes.cast::<T>().write_bytes(0, 1);
        }
        let (buffer_id, _held) = (buffer_id(driver, bytes as u64), PINNED_BYTES.hold(size_of::<T>() as u64));
        Ok(Self { value: bytes.cast(), buffer_id, context: context.clone(), _held })
    }

    /// Where the CPU, the driver's copies and kernels find it.
    pub fn address(&self) -> u64 {
        self.value as u64
    }

    /// Whether it still exists, and so whether its context does. A destroyed context's handle must not be used even to
    /// ask that.
    pub fn is_alive(&self) -> bool {
        buffer_id(self.context.driver, self.address()) == self.buffer_id
    }
}

impl<T> Deref for Pinned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: `zeroed` was promised that the value is valid, and that its context lives now.
        unsafe { &*self.value }
    }
}

impl<T> DerefMut for Pinned<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: `zeroed` was promised that the value is valid, and that its context lives now.
        unsafe { &mut *self.value }
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // Freeing may wait for kernels, so in a context of our own it is left to that context's end.
        if self.context.owned.is_none()
            && self.is_alive()
            && let Ok(_entered) = self.context.enter()
        {
            // SAFETY: the memory is ours and still allocated, and is not used again.
            unsafe { (self.context.driver.cuMemFreeHost)(self.value.cast()) };
        }
    }
}

/// Memory of ours that a context's kernels reach until this is dropped.
pub struct PinnedRange {
    base: u64,
    kernel_address: u64,
    buffer_id: u64,
    context: Arc<Context>,
    _held: Held,
}

impl PinnedRange {
    /// # Safety
    /// The range must stay mapped until this is dropped, and no kernel may still use it then.
    pub unsafe fn new(context: &Arc<Context>, span: Span) -> Result<Self> {
        // SAFETY: the caller keeps the range mapped until the result has unregistered it.
        let _held = unsafe { register(context, span, sys::CU_MEMHOSTREGISTER_DEVICEMAP) }?;
        let (base, buffer_id) = (span.base, buffer_id(context.driver, span.base));
        let mut pinned = Self { base, kernel_address: 0, buffer_id, context: context.clone(), _held };
        pinned.kernel_address = kernel_address(context, base)?;
        Ok(pinned)
    }

    /// Where kernels find it.
    pub fn kernel_address(&self) -> u64 {
        self.kernel_address
    }
}

impl Drop for PinnedRange {
    fn drop(&mut self) {
        // The pinning has gone with a context that was reset or destroyed.
        if buffer_id(self.context.driver, self.base) == self.buffer_id {
            // SAFETY: `new` was promised that the GPU is done with the range by now.
            unsafe { unregister(&self.context, self.base) };
        }
    }
}

/// Pins memory of ours, until it is unregistered or the context ends. The flags are `CU_MEMHOSTREGISTER_*`.
///
/// # Safety
/// The range must stay mapped until then.
pub(super) unsafe fn register(context: &Context, span: Span, flags: c_uint) -> Result<Held> {
    let _entered = context.enter()?;
    // SAFETY: the caller has promised that the range stays mapped.
    unsafe { cu!(context.driver, cuMemHostRegister_v2(span.base as *mut c_void, span.len as usize, flags)) }?;
    Ok(PINNED_BYTES.hold(span.len))
}

/// Where kernels find registered memory. On some systems that has an address of its own on the GPU.
pub(super) fn kernel_address(context: &Context, base: u64) -> Result<u64> {
    let (mut address, _entered) = (0, context.enter()?);
    // SAFETY: the output is a live local, and the driver refuses an address that is not registered.
    unsafe { cu!(context.driver, cuMemHostGetDevicePointer_v2(&mut address, base as *mut c_void, 0)) }?;
    Ok(address)
}

/// Undoes [`register`].
///
/// # Safety
/// No copy or kernel may still use the range.
pub(super) unsafe fn unregister(context: &Context, base: u64) {
    if let Ok(_entered) = context.enter() {
        // SAFETY: the caller has promised that the GPU is done with the range.
        unsafe { (context.driver.cuMemHostUnregister)(base as *mut c_void) };
    }
}
