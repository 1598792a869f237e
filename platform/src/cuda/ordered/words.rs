//! Words of host memory that both the CPU and kernels reach.

use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use putlane_core::memory::import_cache::AllocationId;

use crate::cuda::{Context, GpuMapping, SharedMemory};
use crate::host::sealed_file;
use crate::{Error, ErrorKind, Result};

/// They are our own memory, only pinned by a context. So they stay if the application resets or destroys that, and the end
/// of the pinning tells us so.
pub struct PinnedWords<T>(GpuMapping, PhantomData<T>);

impl<T> PinnedWords<T> {
    /// # Safety
    /// A `T` must hold nothing but atomic words.
    pub(super) unsafe fn zeroed(context: &Arc<Context>) -> Result<Self> {
        let len = size_of::<T>().next_multiple_of(rustix::param::page_size()) as u64;
        let (file, origin) =
            (sealed_file(c"putlane-words", len)?, AllocationId { owner: 0, base: 0, buffer_id: 0 });
        let memory =
            SharedMemory { origin, len, key: SharedMemory::HOST_KEY, descriptor: Some(file.as_fd()) };
        Ok(Self(GpuMapping::open(context, &memory)?, PhantomData))
    }

    /// Where kernels find one of these words.
    pub fn for_kernels(&self, word: &AtomicU64) -> u64 {
        self.0.kernel_address() + (word.as_ptr() as u64 - self.0.address())
    }

    /// It is an error if the application has reset or destroyed the context.
    pub fn check_context(&self) -> Result<()> {
        let reason = "the CUDA context in which this group used the GPU has been reset or destroyed";
        if self.0.is_alive() { Ok(()) } else { Err(Error::new(ErrorKind::Cuda, reason)) }
    }
}

impl<T> Deref for PinnedWords<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: their mapping is ours whatever becomes of the context, starts as zeroes, and is only accessed
        // atomically by the CPU.
        unsafe { &*(self.0.address() as *const T) }
    }
}
