//! Reads memory whose length the caller does not state, without faulting.

use std::slice;

use crate::abi::Address;

/// Divides every page size.
const PAGE: usize = 4096;

/// The `count` values at `address`, if that is aligned for them and every page of them can be read.
///
/// # Safety
/// Any bits must make a `T`, and nothing may write or unmap the memory while the slice lives.
pub unsafe fn readable<'a, T>(address: Address, count: usize) -> Option<&'a [T]> {
    let end = address.checked_add(count.checked_mul(size_of::<T>())?)?;
    let is_readable = address >= PAGE
        && address.is_multiple_of(align_of::<T>())
        && (address / PAGE..end.div_ceil(PAGE)).all(|page| can_read(page * PAGE));
    // SAFETY: the pages are mapped, and the rest is the caller's promise.
    is_readable.then(|| unsafe { slice::from_raw_parts(address as *const T, count) })
}

/// The kernel reads a signal set before it looks at what to do with it. Unlike `process_vm_readv`, this call
/// costs next to nothing and no sandbox forbids it.
fn can_read(page: Address) -> bool {
    const NO_SUCH_ACTION: libc::c_long = -1;
    const SET_BYTES: usize = 8;
    // SAFETY: with that action the call always fails, and changes nothing.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, NO_SUCH_ACTION, page, 0usize, SET_BYTES) };
    std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}
