//! Reads memory whose length the caller does not state, without faulting.

use std::slice;

use crate::abi::Address;

/// Divides every page size.
const PAGE: usize = 4096;

/// Memory from some address on. Each page that begins in it is tried once. One that it starts in the middle of
/// is taken on trust, as with any pointer, so most handles cost no system call.
pub struct Probe {
    start: Address,
    /// The number of the first page that has not been tried.
    next_page: usize,
}

impl Probe {
    pub fn at(start: Address) -> Self {
        Self { start, next_page: start.div_ceil(PAGE) }
    }

    /// The first `count` values, if they are aligned and can be read.
    ///
    /// # Safety
    /// Any bits must make a `T`, and nothing may write or unmap the memory while the slice lives.
    pub unsafe fn first<'a, T>(&mut self, count: usize) -> Option<&'a [T]> {
        let end = self.start.checked_add(count.checked_mul(size_of::<T>())?)?.div_ceil(PAGE);
        while self.next_page < end && can_read(self.next_page * PAGE) {
            self.next_page += 1;
        }
        let is_readable =
            self.start >= PAGE && self.next_page >= end && self.start.is_multiple_of(align_of::<T>());
        // SAFETY: the pages are mapped, and the rest is the caller's promise.
        is_readable.then(|| unsafe { slice::from_raw_parts(self.start as *const T, count) })
    }
}

/// The kernel reads a signal set before it looks at what to do with it. Unlike `process_vm_readv`, this call
/// is one that sandboxes allow.
fn can_read(page: Address) -> bool {
    const NO_SUCH_ACTION: libc::c_long = -1;
    const SET_BYTES: usize = 8;
    // SAFETY: with that action the call always fails, and changes nothing.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, NO_SUCH_ACTION, page, 0usize, SET_BYTES) };
    std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}
