//! A few threads that share the copies of large messages, and sleep when there are none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;

use super::HostCopy;
use crate::log;

/// Long enough to bridge the gaps within a collective; waking a thread costs more than a piece.
const SPIN: Duration = Duration::from_micros(150);
const JOBS_PER_CONNECTION: usize = 32;

#[derive(Default)]
#[repr(align(64))]
struct Flag(AtomicBool);

/// One connection's copies in the pool.
#[derive(Default)]
pub struct Jobs {
    running: Arc<[Flag; JOBS_PER_CONNECTION]>,
    next: usize,
}

struct Job {
    copy: HostCopy,
    running: Arc<[Flag; JOBS_PER_CONNECTION]>,
    slot: usize,
}

// SAFETY: whoever starts a job promises that its ranges stay valid, for any thread, until it is done.
unsafe impl Send for Job {}

impl Job {
    fn run(self) {
        // SAFETY: promised to `CopyPool::start`.
        unsafe { self.copy.run() };
        // Pairs with the acquire in `is_done`, and publishes the copied bytes.
        self.running[self.slot].0.store(false, Ordering::Release);
    }
}

struct Shared {
    queue: ArrayQueue<Job>,
    asleep: Box<[Flag]>,
    stop: AtomicBool,
}

/// The threads and their queue.
pub struct CopyPool {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl CopyPool {
    pub fn new(threads: usize) -> Self {
        let asleep = (0..threads).map(|_| Flag::default()).collect();
        let shared = Arc::new(Shared { queue: ArrayQueue::new(256), asleep, stop: AtomicBool::new(false) });
        let spawn = |index| {
            let shared = shared.clone();
            let spawned =
                thread::Builder::new().name("putlane-copy".into()).spawn(move || shared.work(index));
            spawned.map_err(|cause| log::warn(format_args!("copies will be slower: no thread: {cause}"))).ok()
        };
        Self { threads: (0..threads).map_while(spawn).collect(), shared }
    }

    /// Hands the copy to a thread and returns its slot, or does it now if no thread can take it.
    ///
    /// # Safety
    /// As [`HostCopy::run`], until [`Self::is_done`] says so.
    pub unsafe fn start(&self, jobs: &mut Jobs, copy: HostCopy) -> Option<usize> {
        let slot = jobs.next;
        if self.threads.is_empty() || jobs.running[slot].0.swap(true, Ordering::Acquire) {
            // SAFETY: the caller's promise.
            unsafe { copy.run() };
            return None;
        }
        if let Err(job) = self.shared.queue.push(Job { copy, running: jobs.running.clone(), slot }) {
            job.run();
            return None;
        }
        jobs.next = (slot + 1) % JOBS_PER_CONNECTION;
        self.wake_for_backlog();
        Some(slot)
    }

    /// Whether a copy has finished. While it waits, the caller takes on a queued copy that no thread has.
    pub fn is_done(&self, jobs: &Jobs, slot: usize) -> bool {
        let is_done = || !jobs.running[slot].0.load(Ordering::Acquire);
        if !is_done()
            && let Some(job) = self.shared.queue.pop()
        {
            job.run();
        }
        is_done()
    }

    fn wake_for_backlog(&self) {
        // Pairs with the fence in `work`: either the thread sees the job, or we see that it sleeps.
        fence(Ordering::SeqCst);
        let wanted = self.shared.asleep.iter().zip(&self.threads).take(self.shared.queue.len());
        for (asleep, thread) in wanted {
            if asleep.0.load(Ordering::Relaxed) && asleep.0.swap(false, Ordering::Relaxed) {
                return thread.thread().unpark();
            }
        }
    }
}

impl Drop for CopyPool {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Relaxed);
        for thread in self.threads.drain(..) {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn work(&self, index: usize) {
        let mut idle_since = Instant::now();
        while !self.stop.load(Ordering::Relaxed) {
            if let Some(job) = self.queue.pop() {
                job.run();
                idle_since = Instant::now();
            } else if idle_since.elapsed() < SPIN {
                thread::yield_now();
            } else {
                self.asleep[index].0.store(true, Ordering::Relaxed);
                fence(Ordering::SeqCst);
                if self.queue.is_empty() {
                    thread::park();
                }
                self.asleep[index].0.store(false, Ordering::Relaxed);
                idle_since = Instant::now();
            }
        }
    }
}
