//! What kind of memory an address is.

use std::sync::Arc;

use putlane_core::memory::region::Span;

use crate::Result;
use crate::cuda::Context;
use crate::cuda::attributes::attributes;
use crate::cuda::driver::Driver;
use crate::cuda::driver::sys::CUmemorytype;
use crate::cuda::driver::sys::CUpointer_attribute::*;

/// Memory that is reached through the driver: plain, VMM, pool or managed.
#[derive(Clone, Copy, Debug)]
pub struct Location {
    /// Whether it is managed memory.
    pub managed: bool,
    /// The ordinal of its GPU, or -1 for VMM and pool memory that lies in the host.
    pub(in crate::cuda) device: i32,
    /// The context that owns it; 0 for VMM and pool memory.
    pub(in crate::cuda) context: usize,
    /// The allocation, or for VMM the reservation.
    pub(in crate::cuda) span: Span,
}

impl Location {
    /// Whether it is a GPU's own memory, and holds all of `span`.
    pub fn holds_on_gpu(&self, span: Span) -> bool {
        !self.managed && self.device >= 0 && self.span.contains(span)
    }

    /// Whether it came from `cudaMalloc`, and so can be shared by legacy IPC handle.
    pub fn is_legacy(&self) -> bool {
        self.context != 0
    }

    /// The context in which the calling thread works on it.
    ///
    /// # Safety
    /// The application must not have destroyed that whenever the result is entered.
    pub unsafe fn context(&self) -> Result<Arc<Context>> {
        // SAFETY: the caller has promised the context.
        unsafe { Context::for_memory(self.context, self.device) }
    }

    /// Whether this context's kernels reach it.
    pub fn belongs_to(&self, context: &Context) -> bool {
        self.device == context.device && [0, context.raw() as usize].contains(&self.context)
    }

    pub(crate) fn of(driver: &Driver, address: u64) -> Option<Self> {
        // Every host message asks this, so the rest waits until the driver has owned up to the address.
        let [kind] = attributes(driver, address, [CU_POINTER_ATTRIBUTE_MEMORY_TYPE]);
        if kind == 0 {
            return None;
        }
        let rest = [
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_CONTEXT,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let [managed, device, context, base, len] = attributes(driver, address, rest);
        let in_host = kind == CUmemorytype::CU_MEMORYTYPE_HOST as u64 && managed == 0;
        // Pinned memory has a context. Host memory without one need not be mapped for the CPU.
        (!in_host || context == 0).then_some(Self {
            managed: managed != 0,
            device: if in_host { -1 } else { device as i32 },
            context: context as usize,
            span: Span { base, len },
        })
    }
}
