//! Waiting, as the core's backoff says.

use std::cell::Cell;
use std::thread;

use crate::os::clock;
use putlane_core::base::backoff::{Backoff, Crowding, Pause};
use putlane_core::base::time::{Duration, Instant};

thread_local! {
    static CROWDING: Cell<Crowding> = const { Cell::new(Crowding::NONE) };
}

/// One wait, with its time limit.
pub struct Waiter {
    backoff: Backoff,
    /// Whether the last pause was a sleep.
    pub has_slept: bool,
}

impl Waiter {
    pub fn new(limit: Duration) -> Self {
        Self { backoff: Backoff::new(clock::now(), limit), has_slept: false }
    }

    pub fn left(&self) -> Duration {
        self.backoff.left(clock::now())
    }

    pub fn has_time(&self, now: Instant) -> bool {
        !self.backoff.left(now).is_zero()
    }

    pub fn note_move(&mut self) {
        self.backoff.note_move(clock::now());
    }

    /// Lets a moment pass. False if the time is up.
    pub fn pause(&mut self) -> bool {
        self.pause_with(thread::sleep)
    }

    /// Pauses as [`Self::pause`] does, with the caller's own way of sleeping for about the given time.
    pub fn pause_with(&mut self, sleep: impl FnOnce(Duration)) -> bool {
        let (now, mut crowding) = (clock::now(), CROWDING.get());
        let pause = match self.backoff.pause(now) {
            None => return false,
            Some(_) if crowding.is_crowded(now) => Pause::Sleep(self.backoff.sleep(now)),
            Some(pause) => pause,
        };
        self.has_slept = matches!(pause, Pause::Sleep(_));
        match pause {
            Pause::Sleep(time) => sleep(time),
            Pause::Yield => {
                thread::yield_now();
                crowding.note_yield(now, clock::now());
                CROWDING.set(crowding);
            }
            _ => {}
        }
        true
    }
}
