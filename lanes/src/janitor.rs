//! One slow thread that looks after connections which their host is not calling.
//!
//! Hosts have no progress callback, yet UCX may hold the tail of a finished send, an idle staging ring should
//! give its pages back, and a revoked GPU import should be closed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use putlane_core::table::Key;

use crate::storage::GrowingTable;
use crate::{Error, Result, boundary, lock};

const BRISK: Duration = Duration::from_millis(5);
const LEISURELY: Duration = Duration::from_millis(500);

/// Something to visit.
pub trait Tended: Send + Sync {
    /// Does what can be done without waiting. True asks for the next visit soon.
    fn tend(&self) -> bool;
}

#[derive(Default)]
struct Shared {
    rounds: Mutex<GrowingTable<Arc<dyn Tended>>>,
    stop: AtomicBool,
}

/// The thread, started with the first connection.
#[derive(Default)]
pub struct Janitor {
    shared: Arc<Shared>,
    thread: OnceLock<JoinHandle<()>>,
}

impl Janitor {
    pub fn adopt(&self, item: Arc<dyn Tended>) -> Result<Key> {
        let mut rounds = lock(&self.shared.rounds);
        if self.thread.get().is_none() {
            let shared = self.shared.clone();
            let thread = thread::Builder::new().name("putlane-janitor".into()).spawn(move || shared.run());
            let _ = self.thread.set(thread.map_err(|cause| Error::system("starting a thread", cause))?);
        }
        Ok(rounds.insert(item).map_err(|_| putlane_core::Error::Full("table of connections"))?)
    }

    /// When this returns, the thread holds no reference to the item.
    pub fn release(&self, key: Key) {
        lock(&self.shared.rounds).remove(key);
    }

    /// Cuts a long sleep short.
    pub fn wake(&self) {
        if let Some(handle) = self.thread.get() {
            handle.thread().unpark();
        }
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Relaxed);
        self.wake();
        if let Some(handle) = self.thread.take() {
            let _ = handle.join();
        }
    }
}

impl Shared {
    fn run(&self) {
        while !self.stop.load(Ordering::Relaxed) {
            let round = || Ok(lock(&self.rounds).iter().fold(false, |soon, (_, item)| item.tend() | soon));
            let soon = boundary::guard("janitor", round).unwrap_or(false);
            thread::park_timeout(if soon { BRISK } else { LEISURELY });
        }
    }
}
