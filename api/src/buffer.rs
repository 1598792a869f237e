//! Memory that we own, and that peers on this machine can map.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, slice};

use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::cuda::GpuBuffer;
use putlane_platform::host::{CopyRange, HostCopy, Stores, shareable};
use putlane_platform::memory;

use crate::error::Result;
use crate::process::ProcessBound;

struct OwnedMemory {
    span: Span,
    on_gpu: Option<Arc<GpuBuffer>>,
}

impl Drop for OwnedMemory {
    fn drop(&mut self) {
        // SAFETY: the address came from the allocator, and whatever used the memory has held this.
        let _ = unsafe { memory::free(self.span.base) };
    }
}

/// Zeroed host or GPU memory, which is freed when this is dropped.
///
/// ```
/// let mut buffer = putlane_api::Buffer::host(8)?;
/// buffer.write(4, b"data")?;
/// assert_eq!(buffer.as_slice(), Some(&b"\0\0\0\0data"[..]));
/// assert!(buffer.write(5, b"data").is_err());
/// # Ok::<(), putlane_api::Error>(())
/// ```
pub struct Buffer {
    span: Span,
    kind: MemoryKind,
    allocation: ProcessBound<OwnedMemory>,
}

impl Buffer {
    /// Host memory on a page boundary. It holds a file descriptor.
    pub fn host(len: usize) -> Result<Self> {
        Ok(Self::own(Span { base: shareable::allocate(len)? as u64, len: len as u64 }, MemoryKind::Host))
    }

    /// Memory on the GPU with this ordinal. It takes a multiple of 2 MiB, and retains the GPU's primary context.
    pub fn gpu(device: i32, len: usize) -> Result<Self> {
        Ok(Self::own(Span { base: memory::allocate_on_gpu(device, len)?, len: len as u64 }, MemoryKind::Gpu))
    }

    /// Its length in bytes, which is never 0.
    pub fn size(&self) -> usize {
        self.span.len as usize
    }

    /// Where it lives.
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// Its first address, for kernels and other foreign code.
    pub fn as_ptr(&self) -> *mut u8 {
        self.span.base as *mut u8
    }

    /// Its bytes, if it is host memory.
    pub fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: the memory is ours, and is written only through `&mut self` until a window or a map takes it.
        self.is_in_host().then(|| unsafe { slice::from_raw_parts(self.as_ptr(), self.size()) })
    }

    /// Its bytes to change, if it is host memory.
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: the memory is ours and `&mut self` is unique, since a put that reads it holds a shared reference.
        self.is_in_host().then(|| unsafe { slice::from_raw_parts_mut(self.as_ptr(), self.size()) })
    }

    /// Fills `bytes` from `offset`, and waits for that.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let span = self.part(offset..offset.saturating_add(bytes.len()))?;
        if let Some(on_gpu) = &self.allocation.get("buffer")?.on_gpu {
            return Ok(on_gpu.read(offset, bytes)?);
        }
        let (to, from) = (bytes.as_mut_ptr(), span.base as *const u8);
        // SAFETY: the span is ours while `self` lives and as long as `bytes`, and this copy lets others write it meanwhile.
        unsafe { HostCopy { to, from, len: bytes.len(), stores: Stores::Racing(CopyRange::Source) }.run() };
        Ok(())
    }

    /// Copies `bytes` to `offset`, and waits for that.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.write_shared(offset, bytes)
    }

    /// Copies `bytes` to `offset`, for an owner that lends no slice of the buffer.
    pub(crate) fn write_shared(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let span = self.part(offset..offset.saturating_add(bytes.len()))?;
        if let Some(on_gpu) = &self.allocation.get("buffer")?.on_gpu {
            return Ok(on_gpu.write(offset, bytes)?);
        }
        let (to, from) = (span.base as *mut u8, bytes.as_ptr());
        // SAFETY: the span is ours while `self` lives and as long as `bytes`, which lies elsewhere since no slice is
        // lent.
        unsafe {
            HostCopy { to, from, len: bytes.len(), stores: Stores::Racing(CopyRange::Destination) }.run()
        };
        Ok(())
    }

    /// The addresses of these offsets.
    pub(crate) fn part(&self, offsets: Range<usize>) -> Result<Span> {
        self.allocation.get("buffer")?;
        let len = offsets.end.checked_sub(offsets.start);
        let len = len.ok_or(putlane_core::Error::Invalid("a range ends before it starts"))? as u64;
        let offset =
            Span { base: 0, len: self.span.len }.offset_of(Span { base: offsets.start as u64, len })?;
        Ok(Span { base: self.span.base + offset, len })
    }

    fn own(span: Span, kind: MemoryKind) -> Self {
        let on_gpu = memory::gpu_buffer_at(span.base);
        Self { span, kind, allocation: ProcessBound::new(OwnedMemory { span, on_gpu }) }
    }

    fn is_in_host(&self) -> bool {
        self.kind == MemoryKind::Host && self.allocation.get("buffer").is_ok()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("kind", &self.kind).field("size", &self.size()).finish_non_exhaustive()
    }
}

/// The buffer of a window or a map, which has none if the caller keeps the memory.
pub fn owned(buffer: Option<&Buffer>) -> Result<&Buffer> {
    Ok(buffer.ok_or(putlane_core::Error::Invalid(
        "the memory is the caller's own, to be read and written directly",
    ))?)
}
