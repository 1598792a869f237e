//! GPU memory that we allocate ourselves.

use std::ptr;
use std::sync::Arc;

use putlane_core::memory::region::Span;

use super::allocation::{DESCRIPTOR, map_vmm, unmap_vmm};
use crate::cuda::driver::sys;
use crate::cuda::{Context, OwnStream};
use crate::usage::{GPU_BYTES, Held};
use crate::{Result, cu};

/// A multiple of every GPU's VMM granularity so far.
const VMM_GRANULARITY: usize = 2 << 20;

/// Allocates at least `len` bytes on a GPU, and maps them for the context's.
pub(in crate::cuda) fn create_vmm(context: &Context, device: i32, len: usize) -> Result<Span> {
    let (mut handle, len) = (0, len.max(1).next_multiple_of(VMM_GRANULARITY));
    // SAFETY: zero is a valid value of every field, and the output is a live local.
    let base = unsafe {
        let mut properties: sys::CUmemAllocationProp = std::mem::zeroed();
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.requestedHandleTypes = DESCRIPTOR;
        properties.location = sys::CUmemLocation { id: device, ..context.location() };
        properties.allocFlags.gpuDirectRDMACapable = context.driver.has_gpudirect_vmm(device).into();
        cu!(context.driver, cuMemCreate(&mut handle, len, &properties, 0))?;
        map_vmm(context, handle, len)?
    };
    Ok(Span { base, len: len as u64 })
}

/// One allocation, freed when this is dropped.
pub struct GpuBuffer {
    context: Arc<Context>,
    span: Span,
    legacy: bool,
    _held: Held,
}

impl GpuBuffer {
    /// VMM memory that other processes can import by descriptor, as `ncclMemAlloc` gives.
    pub fn shareable(context: &Arc<Context>, len: usize) -> Result<Self> {
        let _entered = context.enter()?;
        Ok(Self::owning(context, create_vmm(context, context.device, len)?, false))
    }

    /// The same, filled with zeroes. It waits for none of the application's streams.
    pub fn zeroed(context: &Arc<Context>, len: usize) -> Result<Self> {
        let (buffer, stream, _entered) =
            (Self::shareable(context, len)?, OwnStream::new(context)?, context.enter()?);
        // SAFETY: the range is the new buffer's, and the stream holds nothing else.
        unsafe { cu!(context.driver, cuMemsetD8Async(buffer.address(), 0, len, stream.raw())) }?;
        stream.synchronize().map(|()| buffer)
    }

    /// Memory that belongs to the context, as `cudaMalloc` gives.
    pub fn legacy(context: &Arc<Context>, len: usize) -> Result<Self> {
        let (mut base, _entered) = (0, context.enter()?);
        // SAFETY: the output is a live local.
        unsafe { cu!(context.driver, cuMemAlloc_v2(&mut base, len.max(1))) }?;
        Ok(Self::owning(context, Span { base, len: len as u64 }, true))
    }

    fn owning(context: &Arc<Context>, span: Span, legacy: bool) -> Self {
        Self { context: context.clone(), span, legacy, _held: GPU_BYTES.hold(span.len) }
    }

    /// Its first address.
    pub fn address(&self) -> u64 {
        self.span.base
    }

    /// Copies `bytes` to `offset` behind the work of the default stream, and waits.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.write_by(None, offset, bytes)
    }

    /// Fills `bytes` from `offset` behind the work of the default stream, and waits.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.read_by(None, offset, bytes)
    }

    /// Writes as [`Self::write`] does, on a stream of the buffer's context if one is given.
    pub fn write_by(&self, stream: Option<&OwnStream>, offset: usize, bytes: &[u8]) -> Result<()> {
        let (driver, stream) = (self.context.driver, stream.map_or(ptr::null_mut(), OwnStream::raw));
        let (to, _entered) = (self.place(offset, bytes.len())?, self.context.enter()?);
        // SAFETY: the stream lives, and both ranges are valid until the synchronisation returns.
        unsafe {
            cu!(driver, cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), stream))?;
            cu!(driver, cuStreamSynchronize(stream))
        }
    }

    /// Reads as [`Self::read`] does, on a stream of the buffer's context if one is given.
    pub fn read_by(&self, stream: Option<&OwnStream>, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (driver, stream) = (self.context.driver, stream.map_or(ptr::null_mut(), OwnStream::raw));
        let (from, _entered) = (self.place(offset, bytes.len())?, self.context.enter()?);
        // SAFETY: the stream lives, and both ranges are valid until the synchronisation returns.
        unsafe {
            cu!(driver, cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), stream))?;
            cu!(driver, cuStreamSynchronize(stream))
        }
    }

    fn place(&self, offset: usize, len: usize) -> Result<u64> {
        let access = Span { base: self.span.base.saturating_add(offset as u64), len: len as u64 };
        Ok(self.span.offset_of(access).map(|_| access.base)?)
    }
}

impl Drop for GpuBuffer {
    fn drop(&mut self) {
        // VMM memory outlives the context, and can be unmapped without it.
        let entered = self.context.enter();
        if self.legacy && entered.is_err() {
            return;
        }
        // SAFETY: the memory is ours, and is not used again.
        unsafe {
            if self.legacy {
                (self.context.driver.cuMemFree_v2)(self.span.base);
            } else {
                unmap_vmm(self.context.driver, self.span.base, self.span.len as usize);
            }
        }
    }
}
