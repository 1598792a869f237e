//! One slow thread that looks after connections which their program is not calling.
//!
//! The embedding programs have no progress callback, yet a lane may hold the tail of a finished send, an idle staging
//! ring should give its pages back, and a revoked GPU import should be closed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, Result, boundary, cuda, lock, os};

const LONGEST_SLEEP: Duration = Duration::from_millis(500);

putlane_core::key! {
    /// Names something that the janitor visits.
    pub struct JanitorKey;
}

/// Something to visit.
pub trait Tended: Send + Sync {
    /// Does what can be done without waiting, and may ask for the next visit within some time.
    fn tend(&self) -> Option<Duration>;
}

#[derive(Default)]
struct Rounds {
    items: Mutex<GrowingTable<JanitorKey, Arc<dyn Tended>>>,
    stop: AtomicBool,
}

#[derive(Default)]
pub struct Janitor {
    rounds: Arc<Rounds>,
    handle: Mutex<Option<JoinHandle<()>>>,
    thread: OnceLock<Thread>,
}

impl Janitor {
    /// Starts the thread, unless it has been started before.
    pub fn start(&self) -> Result<()> {
        let mut handle = lock(&self.handle);
        if self.thread.get().is_none() {
            let rounds = self.rounds.clone();
            let spawned = os::thread::start("putlane-janitor", move || rounds.run());
            let spawned = spawned.map_err(|cause| Error::system("starting a thread", cause))?;
            let _ = self.thread.set(handle.insert(spawned).thread().clone());
        }
        Ok(())
    }

    /// Visits an item from now on.
    pub fn adopt(&self, item: Arc<dyn Tended>) -> Result<JanitorKey> {
        let key = lock(&self.rounds.items).insert(item);
        Ok(key.map_err(|_| putlane_core::Error::Full("table of connections"))?)
    }

    /// Ends the visits to an item. The caller must hold the only other reference to the item, and is its sole owner
    /// when this returns.
    pub fn release(&self, key: JanitorKey) {
        let removed = lock(&self.rounds.items).remove(key);
        // A visit that is under way waits for nothing.
        while removed.as_ref().is_some_and(|item| Arc::strong_count(item) > 2) {
            thread::yield_now();
        }
    }

    /// Cuts a long sleep short.
    pub fn wake(&self) {
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }

    /// Ends the thread for good, and waits briefly for the unmaps that the connections have left behind.
    pub fn stop(&self) {
        self.rounds.stop.store(true, Ordering::Relaxed);
        self.wake();
        let handle = lock(&self.handle).take();
        if let Some(handle) = handle {
            let _ = handle.join();
        }
        cuda::finish_unmaps();
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Rounds {
    fn run(&self) {
        let mut next = 0;
        while !self.stop.load(Ordering::Relaxed) {
            let mut sleep = LONGEST_SLEEP;
            // The table is not locked during a visit, which may call into UCX or CUDA.
            while let Some(item) = self.item_from(&mut next) {
                let wish = boundary::guard("janitor", || Ok(item.tend()));
                sleep = sleep.min(wish.ok().flatten().unwrap_or(LONGEST_SLEEP));
            }
            next = 0;
            thread::park_timeout(sleep);
        }
    }

    fn item_from(&self, position: &mut usize) -> Option<Arc<dyn Tended>> {
        lock(&self.items).next_from(position).cloned()
    }
}
