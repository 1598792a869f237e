//! Wakes threads that sleep until a signal in host memory comes.
//!
//! The writer of a signal looks for sleepers without a fence, which would slow every put. So it can miss one that is
//! just falling asleep, and no such sleep may be long.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use putlane_core::group::rma::Effect;
use putlane_platform::host::Segment;
use putlane_platform::os::futex;

/// Counts the threads of one member that sleep on a signal, where a writer of signals can see it.
#[derive(Clone)]
pub enum Doorbell {
    /// For writers in the member's own process.
    Own(Arc<AtomicU64>),
    /// The count for the sender of the connection that has this segment.
    Shared(Arc<Segment>),
}

impl Doorbell {
    /// Stores a signal or adds it, which publishes all that this thread has written before.
    #[inline]
    pub fn signal(&self, word: &AtomicU64, value: u64, effect: Effect) {
        // Both pair with the waiter's acquire.
        match effect {
            Effect::Store => word.store(value, Ordering::Release),
            Effect::Add => _ = word.fetch_add(value, Ordering::Release),
        }
        if self.sleepers().load(Ordering::Relaxed) != 0 {
            futex::wake(word);
        }
    }

    #[inline]
    fn sleepers(&self) -> &AtomicU64 {
        match self {
            Self::Own(count) => count,
            Self::Shared(segment) => segment.sleepers(),
        }
    }
}

/// A thread that is counted on these doorbells, until this is dropped.
pub struct Sleeper<'a>(&'a [Doorbell]);

impl<'a> Sleeper<'a> {
    pub fn new(doorbells: &'a [Doorbell]) -> Self {
        for doorbell in doorbells {
            doorbell.sleepers().fetch_add(1, Ordering::SeqCst);
        }
        Self(doorbells)
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        for doorbell in self.0 {
            doorbell.sleepers().fetch_sub(1, Ordering::Relaxed);
        }
    }
}
