//! Times how long sends to a peer are under way.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::base::time::Instant;
use putlane_platform::os::clock;

/// The stopwatches' clock.
#[inline]
pub fn nanoseconds() -> u64 {
    (clock::now() - Instant::from_nanos(0)).as_nanos() as u64
}

/// One connection's. Those to one peer share a link, so a moment in which several send counts for only one of them.
pub struct Stopwatch {
    /// Up to when some connection to this peer has counted, in nanoseconds.
    counted_until: Arc<AtomicU64>,
    /// While sends are under way, when the first began, and the id of the latest.
    running: Option<(u64, u32)>,
}

impl Stopwatch {
    pub fn new(counted_until: Arc<AtomicU64>) -> Self {
        Self { counted_until, running: None }
    }

    pub fn note_send(&mut self, now: u64, id: u32) {
        self.running = Some((self.running.map_or(now, |(since, _)| since), id));
    }

    /// Notes the test of a send, and returns the nanoseconds that nobody has counted yet.
    pub fn note_test(&mut self, now: u64, id: u32, is_done: bool) -> u64 {
        let Some((since, latest)) = self.running else { return 0 };
        if is_done && id == latest {
            self.running = None;
        }
        now.saturating_sub(self.counted_until.fetch_max(now, Relaxed).max(since))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sends_side_by_side_count_once_and_pauses_not_at_all() {
        let shared = Arc::new(AtomicU64::new(0));
        let [mut first, mut second] = [shared.clone(), shared].map(Stopwatch::new);
        first.note_send(10, 1);
        first.note_send(11, 2);
        second.note_send(12, 1);
        let busy =
            first.note_test(15, 1, true) + second.note_test(18, 1, true) + first.note_test(20, 2, true);
        assert_eq!((busy, first.note_test(90, 2, true)), (10, 0));
        second.note_send(100, 2);
        assert_eq!(second.note_test(103, 2, false), 3);
    }
}
