//! Cross-memory attach: the receiver copies straight out of the sender's private memory.

use std::io;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex};

use putlane_core::link::control::PullProbe;

use super::{CopyPool, Segment, Task};
use crate::os::random;
use crate::{Error, ErrorKind, Result, lock};

/// The least that a thread takes of a pull that is shared.
const SHORTEST_PIECE: u64 = 128 << 10;
/// What each thread moves of one pull, which takes about a millisecond even into fresh pages.
const MOST_PER_THREAD: u64 = 2 << 20;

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
pub struct Puller(Arc<SharedPull>);

struct SharedPull {
    process: u32,
    rest: Mutex<Rest>,
}

/// What is left of a pull.
#[derive(Default)]
struct Rest {
    to: u64,
    from: u64,
    len: u64,
    piece: u64,
    /// The pieces that threads have taken, and not finished.
    open: usize,
    failure: Option<Error>,
}

impl Puller {
    /// Fails if the system refuses, or if the probe's process id is from another namespace.
    pub fn new(probe: PullProbe) -> Result<Self> {
        let (pull, mut value) = (SharedPull { process: probe.process, rest: Mutex::default() }, !probe.value);
        // SAFETY: the local has that length.
        unsafe { pull.read(&raw mut value as u64, probe.address, 8) }?;
        if value == probe.value {
            Ok(Self(Arc::new(pull)))
        } else {
            Err(refused("it has another process id here"))
        }
    }

    /// Copies the first of `len` bytes from `from` in the sender, whose grant is on this segment, and returns how many. The
    /// kernel pins each page by itself, which takes longer than the copy, so the pool's threads share a long one.
    ///
    /// # Safety
    /// `to` must be writable for `len` bytes.
    pub unsafe fn pull(
        &mut self,
        segment: &Segment,
        pool: &CopyPool,
        to: u64,
        from: u64,
        len: u64,
    ) -> Result<u64> {
        let threads = 1 + (pool.thread_count() as u64).min(len / SHORTEST_PIECE / 2);
        let len = len.min(threads * MOST_PER_THREAD);
        let piece = if threads == 1 { len } else { (len / threads / 4).max(SHORTEST_PIECE) };
        *lock(&self.0.rest) = Rest { to, from, len, piece, ..Rest::default() };
        (1..threads).for_each(|_| pool.spawn(self.0.clone()));
        self.0.run();
        while lock(&self.0.rest).open > 0 {
            std::thread::yield_now();
        }
        lock(&self.0.rest).failure.take().map_or(Ok(()), Err)?;
        fence(Ordering::SeqCst);
        match segment.withdrawn().load(Ordering::Relaxed) {
            0 => Ok(len),
            _ => Err(refused("it has taken it back")),
        }
    }
}

impl Task for SharedPull {
    fn run(&self) {
        let mut rest = lock(&self.rest);
        while rest.len > 0 {
            let (to, from, len) = (rest.to, rest.from, rest.len.min(rest.piece));
            (rest.to, rest.from, rest.len, rest.open) =
                (to + len, from.wrapping_add(len), rest.len - len, rest.open + 1);
            drop(rest);
            // SAFETY: `Puller::pull` is promised the destination, and waits for every piece.
            let failure = unsafe { self.read(to, from, len) }.err();
            rest = lock(&self.rest);
            (rest.open, rest.failure) = (rest.open - 1, rest.failure.take().or(failure));
        }
    }
}

impl SharedPull {
    /// # Safety
    /// `to` must be writable for `len` bytes.
    unsafe fn read(&self, to: u64, from: u64, len: u64) -> Result<()> {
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
        const LEN: u64 = 1_000_003;
        let (mut puller, pool) = (Puller::new(probe).unwrap(), CopyPool::new("test", 2));
        let (source, mut target) =
            (Vec::from_iter((0..LEN).map(|at| (at % 251) as u8)), vec![0; LEN as usize]);
        // SAFETY: the target has that length.
        let mut copy = |from| unsafe { puller.pull(&segment, &pool, target.as_mut_ptr() as u64, from, LEN) };
        assert!(copy(2).is_err());
        assert_eq!(copy(source.as_ptr() as u64).unwrap(), LEN);
        drop(grant);
        assert!(copy(source.as_ptr() as u64).is_err());
        assert!(target == source);
    }
}
