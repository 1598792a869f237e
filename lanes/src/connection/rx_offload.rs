//! Lets a copy thread read a busy receiver's TCP socket, while the program's one progress thread sends.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};

use putlane_platform::host::{CopyPool, Task};
use putlane_platform::{Result, boundary};

/// A shorter message is read in less time than the handover takes.
const WORTHWHILE: u64 = 64 << 10;

pub struct RxOffload<E> {
    end: Weak<Mutex<E>>,
    /// Reads the socket, apart from the rest of the end's work.
    read_ahead: fn(&mut E) -> Result<()>,
    is_wanted: AtomicBool,
    is_running: AtomicBool,
}

impl<E: Send + 'static> RxOffload<E> {
    pub fn new(end: &Arc<Mutex<E>>, read_ahead: fn(&mut E) -> Result<()>) -> Arc<Self> {
        Arc::new(Self {
            end: Arc::downgrade(end),
            read_ahead,
            is_wanted: false.into(),
            is_running: false.into(),
        })
    }

    /// Whether a thread is reading. Meanwhile the program's calls answer "not yet" rather than wait for the
    /// connection's lock.
    pub fn is_running(&self) -> bool {
        self.is_running.load(Acquire)
    }

    pub fn is_wanted(&self) -> bool {
        self.is_wanted.load(Relaxed)
    }

    /// Decides from a received message whether the next is offloaded, since messages tend to be as long as the one
    /// before.
    pub fn note_received(&self, bytes: u64) {
        self.is_wanted.store(bytes >= WORTHWHILE, Relaxed);
    }

    /// Has a thread read what has come so far. The connection must not be locked.
    pub fn start(self: &Arc<Self>, pool: &CopyPool) {
        if !self.is_running.swap(true, Acquire) {
            pool.spawn(self.clone());
        }
    }

    /// Waits until no copy thread holds the connection, so that none is left to drop it.
    pub fn wait(&self) {
        while self.is_running() {
            std::thread::yield_now();
        }
    }
}

impl<E: Send + 'static> Task for RxOffload<E> {
    fn run(&self) {
        if let Some(end) = self.end.upgrade()
            && let Ok(mut end) = end.try_lock()
        {
            let _ = boundary::guard("receiving", || (self.read_ahead)(&mut end));
        }
        self.is_running.store(false, Release);
    }
}
