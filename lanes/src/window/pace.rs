//! How a caller waits: it spins, then yields, then sleeps.

use std::thread;
use std::time::{Duration, Instant};

const SPIN: Duration = Duration::from_micros(10);
/// For this long after the last sign of life, a thread keeps its core.
pub const ALERT: Duration = Duration::from_millis(2);
/// The shortest sleep that the kernel grants.
pub const BLINK: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_micros(500);

pub struct Pace {
    began: Instant,
    last_move: Instant,
    limit: Duration,
}

impl Pace {
    pub fn new(limit: Duration) -> Self {
        let now = Instant::now();
        Self { began: now, last_move: now, limit }
    }

    pub fn left(&self) -> Duration {
        self.limit.saturating_sub(self.began.elapsed())
    }

    /// Lets a moment pass. False if the time is up.
    pub fn pause(&mut self, has_moved: bool) -> bool {
        let now = Instant::now();
        if has_moved {
            self.last_move = now;
        }
        match now - self.last_move {
            _ if now - self.began >= self.limit => return false,
            idle if idle < SPIN => {}
            idle if idle < ALERT => thread::yield_now(),
            idle => thread::sleep((idle / 1024).clamp(BLINK, LONGEST_SLEEP)),
        }
        true
    }
}
