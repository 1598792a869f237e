//! Cross-memory attach: the receiver copies straight out of the sender's private memory.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use putlane_core::link::control::PullProbe;

use super::Segment;
use crate::os::random;
use crate::{Error, ErrorKind, Result};

/// The kernel moves less than 2 GiB in one call.
const MOST_AT_ONCE: u64 = 1 << 30;

/// The sender's word that its sources are valid. The receiver checks it after each pull, so the sender can take
/// them back without the receiver's help.
pub struct PullGrant {
    segment: Arc<Segment>,
    _probe: Box<u64>,
}

impl PullGrant {
    pub fn new(segment: Arc<Segment>) -> Result<(Self, PullProbe)> {
        let word = Box::new(u64::from_ne_bytes(random()?));
        let probe = PullProbe { process: std::process::id(), address: &raw const *word as u64, value: *word };
        Ok((Self { segment, _probe: word }, probe))
    }
}

impl Drop for PullGrant {
    fn drop(&mut self) {
        self.segment.withdrawn().store(1, Ordering::Relaxed);
        // Pairs with the fence in `Puller::pull`: a pull that read a later write to a source also sees the word.
        fence(Ordering::SeqCst);
    }
}

/// A sender whose memory this process may read.
#[derive(Clone, Copy)]
pub struct Puller {
    process: u32,
}

impl Puller {
    /// Fails if the system refuses, or if the probe's process id is from another namespace.
    pub fn new(probe: PullProbe) -> Result<Self> {
        let (puller, mut value) = (Self { process: probe.process }, !probe.value);
        // SAFETY: the local has that length.
        unsafe { puller.read(&raw mut value as u64, probe.address, 8) }?;
        if value == probe.value { Ok(puller) } else { Err(refused("it has another process id here")) }
    }

    /// Copies `len` bytes from `from` in the sender, whose grant is on this segment.
    ///
    /// # Safety
    /// `to` must be writable for `len` bytes.
    pub unsafe fn pull(self, segment: &Segment, to: u64, from: u64, len: u64) -> Result<()> {
        for at in (0..len).step_by(MOST_AT_ONCE as usize) {
            // SAFETY: the caller has promised that `to` is writable for `len` bytes.
            unsafe { self.read(to + at, from.wrapping_add(at), (len - at).min(MOST_AT_ONCE)) }?;
        }
        fence(Ordering::SeqCst);
        match segment.withdrawn().load(Ordering::Relaxed) {
            0 => Ok(()),
            _ => Err(refused("it has taken it back")),
        }
    }

    /// # Safety
    /// `to` must be writable for `len` bytes.
    unsafe fn read(self, to: u64, from: u64, len: u64) -> Result<()> {
        let [to, from] = [to, from].map(|at| libc::iovec { iov_base: at as *mut _, iov_len: len as usize });
        // SAFETY: the caller has promised that `to` is writable for `len` bytes, and the kernel checks the other
        // process's addresses.
        match unsafe { libc::process_vm_readv(self.process as i32, &to, 1, &from, 1, 0) } {
            ..0 => Err(refused(io::Error::last_os_error())),
            copied if copied as u64 == len => Ok(()),
            _ => Err(refused("a part of it is not mapped")),
        }
    }
}

fn refused(reason: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Remote, reason).during("reading the peer's memory")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pull_needs_the_right_process_and_a_standing_grant() {
        let segment = Arc::new(Segment::create(256 << 10).unwrap());
        let (grant, probe) = PullGrant::new(segment.clone()).unwrap();
        assert!(Puller::new(PullProbe { value: probe.value ^ 1, ..probe }).is_err());
        let (puller, source, mut target) = (Puller::new(probe).unwrap(), [7u8; 100], [0u8; 100]);
        // SAFETY: the target has that length.
        let mut copy = |from| unsafe { puller.pull(&segment, target.as_mut_ptr() as u64, from, 100) };
        assert!(copy(2).is_err());
        copy(source.as_ptr() as u64).unwrap();
        drop(grant);
        assert!(copy(source.as_ptr() as u64).is_err());
        assert_eq!(target, source);
    }
}
