//! A few threads that share the copies of large messages, and sleep when there are none.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering, fence};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;

use super::HostCopy;
use crate::{lock, log, os};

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

/// Other short work for a thread. It must wait for nothing, since any caller of the pool may end up running it.
pub trait Task: Send + Sync {
    fn run(&self);

    /// Does a little of the work, for a caller of the pool. That has other things to do, and hands the task in again if
    /// it is not done.
    fn run_briefly(&self) {
        self.run();
    }
}

enum Job {
    Copy { copy: HostCopy, running: Arc<[Flag; JOBS_PER_CONNECTION]>, slot: usize },
    Task(Arc<dyn Task>),
}

impl Job {
    fn run(self) {
        match self {
            Self::Copy { copy, running, slot } => {
                // SAFETY: promised to `CopyPool::start`.
                unsafe { copy.run() };
                // Pairs with the acquire in `is_done`, and publishes the copied bytes.
                running[slot].0.store(false, Ordering::Release);
            }
            Self::Task(task) => task.run(),
        }
    }
}

struct Workers {
    queue: ArrayQueue<Job>,
    asleep: Box<[Flag]>,
    /// Threads that are awake and have no job.
    looking: AtomicUsize,
    stop: AtomicBool,
}

/// The threads and their queue.
pub struct CopyPool {
    shared: Arc<Workers>,
    /// Started by the first job.
    threads: OnceLock<Vec<JoinHandle<()>>>,
    name: &'static str,
    /// Until when a caller that has run a task counts as too busy for another.
    busy_until: Mutex<Instant>,
}

impl CopyPool {
    pub fn new(name: &'static str, threads: usize) -> Self {
        let asleep = (0..threads).map(|_| Flag::default()).collect();
        let (looking, stop) = (AtomicUsize::new(0), AtomicBool::new(false));
        let shared = Arc::new(Workers { queue: ArrayQueue::new(256), asleep, looking, stop });
        Self { shared, threads: OnceLock::new(), name, busy_until: Mutex::new(Instant::now()) }
    }

    pub fn thread_count(&self) -> usize {
        self.shared.asleep.len()
    }

    fn threads(&self) -> &[JoinHandle<()>] {
        let spawn = |index| {
            let shared = self.shared.clone();
            let spawned = os::thread::start(self.name, move || shared.work(index));
            spawned.map_err(|cause| log::warn(format_args!("copies will be slower: no thread: {cause}"))).ok()
        };
        self.threads.get_or_init(|| (0..self.shared.asleep.len()).map_while(spawn).collect())
    }

    /// Hands the copy to a thread and returns its slot, or does it now if no thread can take it.
    ///
    /// # Safety
    /// Both ranges must be valid for `len` bytes, and must not overlap, until [`Self::is_done`] says so.
    pub unsafe fn start(&self, jobs: &mut Jobs, copy: HostCopy) -> Option<usize> {
        let slot = jobs.next;
        if self.threads().is_empty() || jobs.running[slot].0.swap(true, Ordering::Acquire) {
            // SAFETY: the caller keeps two valid ranges that do not overlap, and this copy ends at once.
            unsafe { copy.run() };
            return None;
        }
        if let Err(job) = self.shared.queue.push(Job::Copy { copy, running: jobs.running.clone(), slot }) {
            job.run();
            return None;
        }
        jobs.next = (slot + 1) % JOBS_PER_CONNECTION;
        self.wake_for_backlog();
        Some(slot)
    }

    /// Has the task run once, by a thread if one can take it.
    pub fn spawn(&self, task: Arc<dyn Task>) {
        if self.threads().is_empty() || self.shared.queue.push(Job::Task(task.clone())).is_err() {
            return task.run();
        }
        self.wake_for_backlog();
    }

    /// Queues a task for whoever comes first. The caller must follow that with [`Self::assist`] or [`Self::delegate`].
    pub fn offer(&self, task: Arc<dyn Task>) {
        if let Err(job) = self.shared.queue.push(Job::Task(task)) {
            job.run();
        }
    }

    /// Sees to the tasks for which no thread is looking, by running one. Up to `helpers` threads are woken for more than
    /// that, or if the caller spends most of its time here, so a slow network leaves them asleep.
    pub fn assist(&self, helpers: usize) {
        // Pairs with the fence in `work`, as in `wake_among`.
        fence(Ordering::SeqCst);
        let backlog = self.shared.queue.len().saturating_sub(self.shared.looking.load(Ordering::Relaxed));
        if backlog == 0 {
            return;
        }
        let began = Instant::now();
        if backlog > 1 || began < *lock(&self.busy_until) {
            self.wake_among(helpers);
        }
        match self.shared.queue.pop() {
            Some(Job::Task(task)) => task.run_briefly(),
            Some(job) => job.run(),
            None => return,
        }
        *lock(&self.busy_until) = began + 2 * began.elapsed();
    }

    /// Leaves the tasks to so many threads, for a caller that must come back soon. It runs one only if there is no thread.
    pub fn delegate(&self, threads: usize) {
        if threads == 0 || self.threads().is_empty() { self.assist(0) } else { self.wake_among(threads) }
    }

    /// Whether a copy has finished. A caller that copies cannot feed the threads, so it helps only with a backlog.
    pub fn is_done(&self, jobs: &Jobs, slot: usize) -> bool {
        let is_done = || !jobs.running[slot].0.load(Ordering::Acquire);
        if !is_done() && self.shared.queue.len() > self.threads().len() {
            self.help();
        }
        is_done()
    }

    /// Takes on one job that no thread has.
    pub fn help(&self) {
        self.shared.queue.pop().map_or_else(std::hint::spin_loop, Job::run);
    }

    fn wake_for_backlog(&self) {
        self.wake_among(self.thread_count());
    }

    /// Wakes one of the first `count` threads, if a job waits for which none is looking.
    fn wake_among(&self, count: usize) {
        // Pairs with the fence in `work`: either the thread sees the job, or we see that it sleeps.
        fence(Ordering::SeqCst);
        if self.shared.queue.len() <= self.shared.looking.load(Ordering::Relaxed) {
            return;
        }
        for (asleep, thread) in self.shared.asleep.iter().zip(self.threads()).take(count) {
            if asleep.0.load(Ordering::Relaxed) && asleep.0.swap(false, Ordering::Relaxed) {
                return thread.thread().unpark();
            }
        }
    }
}

impl Drop for CopyPool {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Relaxed);
        for thread in self.threads.take().unwrap_or_default() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Workers {
    fn work(&self, index: usize) {
        while !self.stop.load(Ordering::Relaxed) {
            if let Some(job) = self.queue.pop().or_else(|| self.look_for_job()) {
                job.run();
                continue;
            }
            self.asleep[index].0.store(true, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            if self.queue.is_empty() {
                thread::park();
            }
            self.asleep[index].0.store(false, Ordering::Relaxed);
        }
    }

    fn look_for_job(&self) -> Option<Job> {
        self.looking.fetch_add(1, Ordering::Relaxed);
        let (since, mut job) = (Instant::now(), None);
        while job.is_none() && since.elapsed() < SPIN {
            thread::yield_now();
            job = self.queue.pop();
        }
        self.looking.fetch_sub(1, Ordering::Relaxed);
        job
    }
}
