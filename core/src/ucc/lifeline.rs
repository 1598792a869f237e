//! When to call another rank's lifeline, and what its refusals mean.

use crate::base::time::{Duration, Instant};

/// The time between two looks at a lifeline. Members that start together meet before the first.
pub const PROBE_PERIOD: Duration = Duration::from_millis(200);
/// A full queue leaves a call unanswered, so each is replaced before the shortest link timeout could end it.
const CALL_LIMIT: Duration = Duration::from_millis(1500);

/// Tells a dead member from a slow one by calling its lifeline, a listener that never accepts. The kernel takes
/// such calls while the process lives, even a stopped one, and refuses them afterwards.
#[derive(Clone, Copy, Debug, Default)]
pub struct LifelineProbe {
    called_at: Option<Instant>,
    /// A busy kernel may reset one call, so it takes two in a row.
    was_refused: bool,
}

impl LifelineProbe {
    /// Whether this look needs a new call, which the caller must then make.
    pub fn needs_call(&mut self, now: Instant) -> bool {
        let is_due = self.called_at.is_none_or(|since| now - since >= CALL_LIMIT);
        if is_due {
            self.called_at = Some(now);
        }
        is_due
    }

    /// The call stands. One that was made in this same look may still be refused, and proves nothing.
    pub fn note_standing(&mut self, now: Instant) {
        self.was_refused &= self.called_at == Some(now);
    }

    /// The call was refused. True if the member is dead.
    pub fn note_refused(&mut self) -> bool {
        self.called_at = None;
        core::mem::replace(&mut self.was_refused, true)
    }

    /// The call failed for a reason of our own, which says nothing about the member.
    pub fn note_inconclusive(&mut self) {
        self.called_at = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Instant = Instant::from_nanos(0);

    #[test]
    fn only_two_refusals_in_a_row_mean_death() {
        let mut probe = LifelineProbe::default();
        assert!(probe.needs_call(START) && !probe.note_refused());
        assert!(probe.needs_call(START + PROBE_PERIOD) && !probe.needs_call(START + 2 * PROBE_PERIOD));
        probe.note_standing(START + 2 * PROBE_PERIOD);
        assert!(!probe.note_refused() && probe.needs_call(START + 3 * PROBE_PERIOD));
        probe.note_standing(START + 3 * PROBE_PERIOD);
        assert!(probe.note_refused());
    }
}
