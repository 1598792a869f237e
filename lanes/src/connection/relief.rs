//! Lets a copy thread read a busy receiver's TCP socket, while the host's one progress thread sends.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use super::End;
use crate::boundary;
use crate::host::{CopyPool, Errand};

/// A shorter message is read in less time than the handover takes.
const WORTHWHILE: u64 = 64 << 10;

pub struct Relief<E> {
    end: Arc<Mutex<E>>,
    is_wanted: AtomicBool,
    is_running: AtomicBool,
}

impl<E: End> Relief<E> {
    /// Boxed, since a thread holds its address.
    pub fn new(end: Arc<Mutex<E>>) -> Box<Self> {
        Box::new(Self { end, is_wanted: false.into(), is_running: false.into() })
    }

    /// While it is, the host's calls answer "not yet" rather than wait for the connection's lock.
    pub fn is_running(&self) -> bool {
        self.is_running.load(Acquire)
    }

    pub fn is_wanted(&self) -> bool {
        self.is_wanted.load(Relaxed)
    }

    /// Messages tend to be as long as the one before.
    pub fn note_received(&self, bytes: u64) {
        self.is_wanted.store(bytes >= WORTHWHILE, Relaxed);
    }

    /// Has a thread read what has come so far. The connection must not be locked.
    pub fn start(&self, pool: &CopyPool) {
        if !self.is_running.swap(true, Acquire) {
            // SAFETY: we are boxed, and not dropped before the errand has ended.
            unsafe { pool.send_on(self) };
        }
    }
}

impl<E: End> Errand for Relief<E> {
    fn run(&self) {
        if let Ok(mut end) = self.end.try_lock() {
            let _ = boundary::guard("receiving", || {
                end.link().pump_all();
                Ok(())
            });
        }
        self.is_running.store(false, Release);
    }
}

impl<E> Drop for Relief<E> {
    fn drop(&mut self) {
        while self.is_running.load(Acquire) {
            std::thread::yield_now();
        }
    }
}
