//! How a thread waits for a peer: it spins, then yields, then sleeps.

use crate::base::time::{Duration, Instant};

const SPIN_LIMIT: Duration = Duration::from_micros(10);
/// For this long after the last sign of life, a thread keeps its core.
const YIELD_LIMIT: Duration = Duration::from_millis(2);
/// The shortest sleep that the kernel grants.
pub const SHORTEST_SLEEP: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_micros(500);

/// A yield that takes this long has given a whole time slice to another program.
const SLOW_YIELD: Duration = Duration::from_micros(500);
const SHORTEST_CROWDING: Duration = Duration::from_millis(16);
const LONGEST_CROWDING: Duration = Duration::from_secs(1);

/// What to do before the next look.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    Spin,
    Yield,
    Sleep(Duration),
}

/// One wait, with its time limit.
pub struct Backoff {
    deadline: Instant,
    last_move: Instant,
}

impl Backoff {
    pub fn new(now: Instant, limit: Duration) -> Self {
        Self { deadline: now + limit, last_move: now }
    }

    pub fn left(&self, now: Instant) -> Duration {
        self.deadline - now
    }

    /// Something has moved, so more is likely to follow soon.
    pub fn note_move(&mut self, now: Instant) {
        self.last_move = now;
    }

    /// `None` if the time is up.
    pub fn pause(&self, now: Instant) -> Option<Pause> {
        match now - self.last_move {
            _ if now >= self.deadline => None,
            quiet if quiet < SPIN_LIMIT => Some(Pause::Spin),
            quiet if quiet < YIELD_LIMIT => Some(Pause::Yield),
            _ => Some(Pause::Sleep(self.sleep(now))),
        }
    }

    /// A sleep that adds little to the wait so far.
    pub fn sleep(&self, now: Instant) -> Duration {
        ((now - self.last_move) / 1024).clamp(SHORTEST_SLEEP, LONGEST_SLEEP)
    }
}

/// Whether a thread shares its core with a busy program. If it does, every yield costs it a time slice, whereas the
/// kernel lets a thread that wakes from a sleep run at once.
#[derive(Clone, Copy, Debug)]
pub struct Crowding {
    until: Instant,
    period: Duration,
}

impl Crowding {
    pub const NONE: Self = Self { until: Instant::from_nanos(0), period: Duration::ZERO };

    pub fn is_crowded(&self, now: Instant) -> bool {
        now < self.until
    }

    /// One slow yield may be chance, so the thread soon tries again. It waits longer each time that confirms the last.
    pub fn note_yield(&mut self, began: Instant, ended: Instant) {
        if ended - began >= SLOW_YIELD {
            let period = if began - self.until < self.period { self.period * 4 } else { Duration::ZERO };
            self.period = period.clamp(SHORTEST_CROWDING, LONGEST_CROWDING);
            self.until = ended + self.period;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Instant = Instant::from_nanos(1 << 40);

    #[test]
    fn a_wait_spins_yields_sleeps_and_ends() {
        let mut backoff = Backoff::new(START, Duration::from_secs(1));
        let pauses = [Duration::ZERO, SPIN_LIMIT, YIELD_LIMIT, Duration::from_secs(1)];
        let expected = [Some(Pause::Spin), Some(Pause::Yield), Some(Pause::Sleep(SHORTEST_SLEEP)), None];
        assert_eq!(pauses.map(|after| backoff.pause(START + after)), expected);
        backoff.note_move(START + YIELD_LIMIT);
        assert_eq!(backoff.pause(START + YIELD_LIMIT), Some(Pause::Spin));
        assert_eq!(Backoff::new(START, Duration::ZERO).pause(START), None);
    }

    #[test]
    fn crowding_lasts_longer_when_it_recurs_and_is_forgotten_otherwise() {
        let mut crowding = Crowding::NONE;
        crowding.note_yield(START, START + SPIN_LIMIT);
        assert!(!crowding.is_crowded(START + SPIN_LIMIT));
        for (pause, period) in [(0, SHORTEST_CROWDING), (0, 4 * SHORTEST_CROWDING), (9, SHORTEST_CROWDING)] {
            let began = crowding.until.max(START) + Duration::from_secs(pause);
            crowding.note_yield(began, began + SLOW_YIELD);
            assert_eq!(crowding.until, began + SLOW_YIELD + period);
        }
    }
}
