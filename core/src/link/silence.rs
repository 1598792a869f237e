//! Tells a machine that no longer answers from a peer that only does not read.
//!
//! The kernel's own limit, `TCP_USER_TIMEOUT`, cannot: it also ends a connection whose window has stayed closed that
//! long, which is what a stopped peer's does.

use crate::base::time::{Duration, Instant};

/// How often the kernel is asked within one limit, and the least time between two such looks.
const LOOKS: u32 = 32;
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);

/// What the kernel knows about one socket.
#[derive(Clone, Copy, Debug)]
pub struct Signs {
    /// A count of all that has come from the other machine, its probes too.
    pub segments: u32,
    /// Whether data or a probe of ours has not been answered.
    pub awaits_answer: bool,
}

/// Follows one socket that sends keepalive probes.
pub struct Silence {
    limit: Duration,
    segments: u32,
    heard_at: Instant,
    unanswered_since: Option<Instant>,
    next_look: Instant,
}

impl Silence {
    pub fn new(now: Instant, limit: Duration) -> Self {
        Self { limit, segments: 0, heard_at: now, unanswered_since: None, next_look: now }
    }

    /// Whether the other machine has been silent for the limit. Most calls do not ask for the signs.
    #[inline]
    pub fn has_lasted(&mut self, now: Instant, signs: impl FnOnce() -> Signs) -> bool {
        if now < self.next_look {
            return false;
        }
        self.next_look = now + (self.limit / LOOKS).max(SHORTEST_PERIOD);
        let Signs { segments, awaits_answer } = signs();
        if segments != self.segments {
            (self.segments, self.heard_at, self.unanswered_since) = (segments, now, None);
        }
        // Probes of a closed window grow rare, so a machine counts as silent only once it has had time to answer one.
        self.unanswered_since = self.unanswered_since.or(Some(now)).filter(|_| awaits_answer);
        now - self.heard_at >= self.limit
            && self.unanswered_since.is_some_and(|since| now - since >= self.limit / 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first second of an hour at which a limit of a minute is found to have passed.
    fn lost_at(signs: impl Fn(u32) -> (u32, bool)) -> Option<u32> {
        let mut silence = Silence::new(Instant::default(), Duration::from_secs(60));
        (0..3600).find(|&second| {
            let (segments, awaits_answer) = signs(second);
            let now = Instant::default() + Duration::from_secs(second.into());
            silence.has_lasted(now, || Signs { segments, awaits_answer })
        })
    }

    #[test]
    fn a_cut_link_is_lost_at_the_limit_and_not_before() {
        assert_eq!(lost_at(|second| (second.min(100), second > 107)), Some(160));
        assert_eq!(lost_at(|second| (if (100..158).contains(&second) { 100 } else { second }, true)), None);
    }

    #[test]
    fn a_closed_window_is_never_lost_while_its_rare_probes_are_answered() {
        assert_eq!(lost_at(|second| (second / 120, second % 120 >= 117)), None);
        assert_eq!(lost_at(|second| (1, second >= 120)), Some(136));
    }
}
