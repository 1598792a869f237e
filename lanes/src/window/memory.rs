//! Memory that peers on this machine can map, and telling host memory from GPU memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use putlane_core::region::Span;

use super::gpu::OwnStream;
use super::invalid;
use crate::cuda::{Context, GpuBuffer};
use crate::{Result, cu, lock, shareable};

/// By first address.
static ON_GPU: Mutex<BTreeMap<u64, Arc<GpuBuffer>>> = Mutex::new(BTreeMap::new());

/// Allocates `len` zeroed bytes on the GPU with this ordinal.
pub fn allocate_on_gpu(ordinal: i32, len: usize) -> Result<u64> {
    if !(1..=isize::MAX as usize).contains(&len) {
        return Err(invalid(format_args!("{len} bytes cannot be allocated")));
    }
    let context = Context::primary(ordinal)?;
    let (buffer, stream) = (GpuBuffer::shareable(&context, len)?, OwnStream::new(&context)?);
    let (address, _entered) = (buffer.address(), context.enter()?);
    // SAFETY: the range is the new buffer's, and the stream holds nothing else.
    unsafe {
        cu!(context.driver, cuMemsetD8Async(address, 0, len, stream.raw))?;
        cu!(context.driver, cuStreamSynchronize(stream.raw))?;
    }
    lock(&ON_GPU).insert(address, Arc::new(buffer));
    Ok(address)
}

/// Frees what [`allocate_on_gpu`] or [`shareable::allocate`] returned, once no window or map is left in it.
///
/// # Safety
/// The caller must not use the memory again.
pub unsafe fn free(address: u64) -> Result<()> {
    let on_gpu = lock(&ON_GPU).remove(&address);
    // SAFETY: the caller's promise.
    if on_gpu.is_some() { Ok(()) } else { unsafe { shareable::free(address as *mut u8) } }
}

/// Our own GPU allocation that starts here.
pub(super) fn gpu_buffer_at(address: u64) -> Option<Arc<GpuBuffer>> {
    lock(&ON_GPU).get(&address).cloned()
}

/// Whether the CPU may write both ends of a range that is not empty. Asking CUDA would start it.
pub(super) fn is_host(span: Span) -> bool {
    // The kernel adds 0 to the word atomically, wakes nobody, and reports a fault instead of raising it.
    let is_writable = |address: u64| {
        let (unused, operation) = (0u32, libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG);
        let add_nothing = libc::FUTEX_OP_ADD << 28 | libc::FUTEX_OP_CMP_EQ << 24;
        // SAFETY: no value changes, and a waiter on a futex has to expect a wake-up without cause.
        let result = unsafe {
            libc::syscall(libc::SYS_futex, &raw const unused, operation, 0, 0u64, address & !3, add_nothing)
        };
        result >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
    };
    is_writable(span.base) && is_writable(span.base + (span.len - 1))
}
