//! Tells host memory from GPU memory.

use putlane_core::memory::region::{MemoryKind, Span};

use crate::cuda::{Allocation, Location, driver};
use crate::{Error, Result};

/// What the caller knows about a range, and what it wants from it.
#[derive(Clone, Copy, Debug)]
pub enum Hint {
    /// The application has said what it is.
    Stated(MemoryKind),
    /// It is host memory if the CPU can write it, as it can managed memory. Otherwise it must be GPU memory.
    HostIfWritable,
    /// It is GPU memory if the driver says so, as it does of managed memory. Otherwise it is taken for host memory.
    GpuIfKnown,
}

/// The allocation around a range of GPU memory, or `None` for host memory. Host memory never starts CUDA.
#[inline]
pub fn classify(span: Span, hint: Hint) -> Result<Option<Allocation>> {
    let Span { base, len } = span;
    let is_on_gpu = || driver::if_loaded().is_some_and(|driver| Location::of(driver, base).is_some());
    match hint {
        _ if len == 0 => Ok(None),
        Hint::Stated(MemoryKind::Host) => Ok(None),
        // NCCL rounds a user's buffer out to whole pages, so its ends may lie outside the allocation.
        Hint::Stated(MemoryKind::Gpu) => {
            Allocation::around(base.saturating_add(len / 2)).or_else(|_| Allocation::around(base)).map(Some)
        }
        Hint::HostIfWritable if is_cpu_writable(span) => Ok(None),
        Hint::HostIfWritable => allocation_of(span).map(Some).map_err(|error| {
            Error::argument(format_args!(
                "{len} bytes at {base:#x} are not writable host memory, nor GPU memory: {error}"
            ))
        }),
        Hint::GpuIfKnown => is_on_gpu().then(|| allocation_of(span)).transpose(),
    }
}

/// Whether a range lies in managed memory, which the CPU can reach too.
pub fn is_managed(span: Span) -> bool {
    let location =
        driver::if_loaded().and_then(|driver| Location::of(driver, span.base.saturating_add(span.len / 2)));
    location.is_some_and(|location| location.managed)
}

/// The allocation at the start of a range of GPU memory. Only VMM memory may run on into others.
fn allocation_of(span: Span) -> Result<Allocation> {
    let first = Allocation::around(span.base)?;
    if !first.span.contains(span) {
        let last = Allocation::around(span.base.saturating_add(span.len - 1));
        if first.legacy || !last.is_ok_and(|last| !last.legacy) {
            first.span.offset_of(span)?;
        }
    }
    Ok(first)
}

/// Whether the CPU may write both ends of a range that is not empty. Asking CUDA would start it.
fn is_cpu_writable(span: Span) -> bool {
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
    is_writable(span.base) && is_writable(span.base.saturating_add(span.len - 1))
}
