//! Cross-memory attach: the receiver copies straight out of the sender's private memory.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use putlane_core::greeting::Beacon;

use crate::runtime::random;
use crate::{Error, ErrorKind, Result};

/// The kernel moves less than 2 GiB in one call.
const MOST_AT_ONCE: u64 = 1 << 30;

/// The sender's word that its sources are valid. The receiver reads it behind each pull, so the sender can take
/// them back without the receiver's help, and a process id from another namespace is noticed.
pub struct Promise(Box<AtomicU64>);

impl Promise {
    pub fn new() -> Result<(Self, Beacon)> {
        let value = u64::from_ne_bytes(random()?) | 1;
        let word = Box::new(AtomicU64::new(value));
        let beacon = Beacon { process: std::process::id(), address: word.as_ptr() as u64, value };
        Ok((Self(word), beacon))
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        // Volatile, since no reader of the word is in this process.
        // SAFETY: the word is ours.
        unsafe { self.0.as_ptr().write_volatile(0) };
        std::sync::atomic::fence(Ordering::SeqCst);
    }
}

/// Copies `len` bytes from `from` in the beacon's process. With none, it only tries whether that is permitted.
///
/// # Safety
/// `to` must be writable for `len` bytes.
pub unsafe fn pull(beacon: Beacon, to: u64, from: u64, len: u64) -> Result<()> {
    let part = |base: u64, len: u64| libc::iovec { iov_base: base as *mut _, iov_len: len as usize };
    for at in (0..len.max(1)).step_by(MOST_AT_ONCE as usize) {
        let (mut value, len) = (0u64, (len - at).min(MOST_AT_ONCE));
        let ours = [part(to + at, len), part(&raw mut value as u64, 8)];
        let theirs = [part(from.wrapping_add(at), len), part(beacon.address, 8)];
        // SAFETY: the caller's promise, and the kernel checks the other process's addresses.
        let copied =
            unsafe { libc::process_vm_readv(beacon.process as i32, ours.as_ptr(), 2, theirs.as_ptr(), 2, 0) };
        let reason = match copied {
            ..0 => io::Error::last_os_error().to_string(),
            _ if copied as u64 == len + 8 && value == beacon.value => continue,
            _ => "it has taken it back, or has another process id here".into(),
        };
        return Err(Error::new(ErrorKind::Remote, reason).during("reading the peer's memory"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pull_fails_once_the_promise_has_ended() {
        let ((promise, beacon), source, mut target) = (Promise::new().unwrap(), [7u8; 100], [0u8; 100]);
        // SAFETY: the target has that length.
        let mut copy = || unsafe { pull(beacon, target.as_mut_ptr() as u64, source.as_ptr() as u64, 100) };
        copy().unwrap();
        drop(promise);
        assert!(copy().is_err());
        assert_eq!(target, source);
    }
}
