//! Unmaps what the copiers no longer need, on a thread that does nothing else.
//!
//! The driver may make an unmap wait for the application's kernels, and those may be waiting for our progress. A
//! mapping's last user can be anywhere: inside a send, under a group's lock or on the janitor. So none of them unmaps.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant};

use crate::{boundary, lock, log, os};

/// Unmaps that take longer are waiting for kernels, and end in their own time.
const FINISHING_LIMIT: Duration = Duration::from_secs(1);
const FINISHING_PERIOD: Duration = Duration::from_micros(50);

static BACKLOG: Mutex<Backlog> =
    Mutex::new(Backlog { mappings: VecDeque::new(), has_thread: false, pauses: 0 });
/// The mappings in the backlog, and the one that the thread has taken.
static UNFINISHED: AtomicUsize = AtomicUsize::new(0);
/// The process that has the thread. A forked child inherits the count without it.
static PROCESS: AtomicU32 = AtomicU32::new(0);

struct Backlog {
    mappings: VecDeque<Box<dyn Send>>,
    /// The thread ends whenever none is left.
    has_thread: bool,
    pauses: usize,
}

impl Backlog {
    fn is_due(&self) -> bool {
        self.pauses == 0 && !self.mappings.is_empty()
    }

    fn start_thread(&mut self) {
        if self.is_due() && !self.has_thread {
            // After a failure, the next unmap tries again.
            let started = os::thread::start("putlane-unmap", unmap_all);
            let report =
                |cause| log::warn(format_args!("GPU memory stays mapped: starting a thread: {cause}"));
            self.has_thread = started.map_err(report).is_ok();
        }
    }
}

/// No unmap begins while one of these lives. It is for a stream that waits for copies from its own context: an unmap would
/// wait for the stream, and keep those copies out meanwhile.
pub struct UnmapPause(());

impl UnmapPause {
    /// Waits up to a second for an unmap that has begun.
    pub fn begin() -> Self {
        lock(&BACKLOG).pauses += 1;
        wait_while(|| lock(&BACKLOG).has_thread, FINISHING_LIMIT);
        Self(())
    }
}

impl Drop for UnmapPause {
    fn drop(&mut self) {
        let mut backlog = lock(&BACKLOG);
        backlog.pauses -= 1;
        backlog.start_thread();
    }
}

/// A mapping that may be dropped under any lock.
pub(in crate::cuda) struct UnmappedLater<M: Send + 'static>(Option<M>);

impl<M: Send> UnmappedLater<M> {
    pub fn new(mapping: M) -> Self {
        Self(Some(mapping))
    }
}

impl<M: Send> Deref for UnmappedLater<M> {
    type Target = M;

    fn deref(&self) -> &M {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl<M: Send> Drop for UnmappedLater<M> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(unmap_later);
    }
}

/// Hands over a mapping whose drop unmaps it.
pub(in crate::cuda) fn unmap_later(mapping: impl Send + 'static) {
    static HOOKED: Once = Once::new();
    // SAFETY: the handler takes nothing. It is registered after the driver's own, and so runs before them.
    HOOKED.call_once(|| _ = unsafe { libc::atexit(finish_at_exit) });
    PROCESS.store(std::process::id(), Relaxed);
    UNFINISHED.fetch_add(1, Relaxed);
    let mut backlog = lock(&BACKLOG);
    backlog.mappings.push_back(Box::new(mapping));
    backlog.start_thread();
}

fn unmap_all() {
    let next = || {
        let mut backlog = lock(&BACKLOG);
        backlog.has_thread = backlog.is_due();
        if backlog.has_thread { backlog.mappings.pop_front() } else { None }
    };
    while let Some(mapping) = next() {
        let _ = boundary::guard("unmapping", || {
            drop(mapping);
            Ok(())
        });
        UNFINISHED.fetch_sub(1, Release);
    }
}

/// Whether some memory that was let go of is still mapped.
pub(in crate::cuda) fn has_unfinished_unmaps() -> bool {
    UNFINISHED.load(Acquire) > 0 && PROCESS.load(Relaxed) == std::process::id()
}

pub(in crate::cuda) fn finish_unmaps_within(limit: Duration) {
    wait_while(|| has_unfinished_unmaps() && lock(&BACKLOG).has_thread, limit);
}

fn wait_while(is_busy: impl Fn() -> bool, limit: Duration) {
    let began = Instant::now();
    while is_busy() && began.elapsed() < limit {
        std::thread::sleep(FINISHING_PERIOD);
    }
}

/// Waits up to a second until the memory that copiers have let go of is unmapped, for a caller whose program may go on
/// to end its context. The caller must hold no lock.
pub fn finish_unmaps() {
    finish_unmaps_within(FINISHING_LIMIT);
}

/// Our thread must not be inside the driver while that shuts down.
extern "C" fn finish_at_exit() {
    finish_unmaps();
}
