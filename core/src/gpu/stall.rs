//! Notices that a GPU has stopped making our copies.
//!
//! Under MPS, and within one GPU, they need an SM. A kernel of the application's that holds them all may be waiting for
//! those very copies.

use crate::base::time::{Duration, Instant};

/// Our work gets the place of the next block that ends, and few blocks live for so long unless they wait.
pub const STALL_LIMIT: Duration = Duration::from_secs(20);
/// A longer pause between two looks counts as this, since the whole process may have been stopped.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// How long nothing that was asked about has ended.
#[derive(Default)]
pub struct Stall {
    last_look: Option<Instant>,
    waited: Duration,
}

impl Stall {
    /// Takes the answer about a copy, and says whether the limit has been reached.
    #[inline]
    pub fn is_reached(&mut self, is_done: bool, now: impl FnOnce() -> Instant) -> bool {
        if is_done {
            *self = Self::default();
            return false;
        }
        let now = now();
        self.waited += (now - self.last_look.replace(now).unwrap_or(now)).min(LONGEST_PAUSE);
        self.waited >= STALL_LIMIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_time_of_fruitless_looks_counts() {
        let (mut stall, mut now) = (Stall::default(), Instant::default());
        let mut look_after = |pause, is_done| {
            now = now + pause;
            stall.is_reached(is_done, || now)
        };
        assert!((0..150).all(|_| !look_after(LONGEST_PAUSE, false)) && !look_after(LONGEST_PAUSE, true));
        assert!((0..2).all(|_| !look_after(STALL_LIMIT, false)));
        assert_eq!((0..).position(|_| look_after(LONGEST_PAUSE, false)), Some(198));
    }
}
