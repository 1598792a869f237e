//! Sleeping until another process changes a word of shared memory.

use std::ptr;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

/// Sleeps while the word still holds `seen`, until [`wake`] or at most for `limit`. It may return without cause.
///
/// The kernel compares only the low half, which comes first on the little-endian CPUs that we run on.
pub fn wait(word: &AtomicU64, seen: u64, limit: Duration) {
    let limit = libc::timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos().into() };
    // SAFETY: the kernel only reads the word and the limit, both of which live.
    unsafe {
        libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, seen as u32, ptr::from_ref(&limit))
    };
}

/// Wakes every thread that sleeps on the word, in any process that maps it.
pub fn wake(word: &AtomicU64) {
    // SAFETY: the kernel uses the address only as a name.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}
