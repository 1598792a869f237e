//! Follows a member's connections to all the others while they are made.

use core::ops::DerefMut;

use crate::Error;
use crate::base::time::{Duration, Instant};

/// One member's end takes others with it, and theirs may show first. So a loss is reported only once a connection
/// that was lost at the same time would have said so, and the report can name them together.
pub const REPORT_AFTER: Duration = Duration::from_millis(300);

/// What is known about one other member.
#[derive(Clone, Copy, Debug, Default)]
pub struct RosterEntry {
    is_reached: bool,
    has_called: bool,
    is_lost: bool,
}

/// How far joining has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JoinOutcome {
    Pending,
    Joined,
    /// It is time to report the members that were lost.
    Failed,
}

/// One [`RosterEntry`] for each rank.
pub struct Roster<S> {
    rank: usize,
    entries: S,
    /// Connections that have not been made, in both directions.
    missing: usize,
    lost: usize,
    first_loss: Option<Instant>,
}

impl<S: DerefMut<Target = [RosterEntry]>> Roster<S> {
    pub fn new(rank: usize, entries: S) -> Self {
        let missing = 2 * entries.len().saturating_sub(1);
        Self { rank, entries, missing, lost: 0, first_loss: None }
    }

    /// The other ranks in the order of calling. Each member starts with its right-hand neighbour, so that they do not
    /// all call rank 0 at once.
    pub fn others(&self) -> impl Iterator<Item = usize> + use<S> {
        let (rank, ranks) = (self.rank, self.entries.len());
        (1..ranks).map(move |step| (rank + step) % ranks)
    }

    /// Our connection to `rank` has been made.
    pub fn reached(&mut self, rank: usize) {
        self.missing -= usize::from(!core::mem::replace(&mut self.entries[rank].is_reached, true));
    }

    /// An admitted caller has said that it has this rank.
    pub fn called_by(&mut self, rank: u64) -> Result<usize, Error> {
        let rank = usize::try_from(rank).unwrap_or(usize::MAX);
        match self.entries.get_mut(rank) {
            Some(entry) if rank != self.rank && !entry.has_called => entry.has_called = true,
            _ => return Err(Error::Protocol("it did not say a rank of its own")),
        }
        self.missing -= 1;
        Ok(rank)
    }

    pub fn lose(&mut self, rank: usize, now: Instant) {
        self.lost += usize::from(!core::mem::replace(&mut self.entries[rank].is_lost, true));
        self.first_loss.get_or_insert(now);
    }

    pub fn outcome(&self, now: Instant) -> JoinOutcome {
        match self.first_loss {
            Some(since) if now - since > REPORT_AFTER || self.lost + 1 == self.entries.len() => {
                JoinOutcome::Failed
            }
            None if self.missing == 0 => JoinOutcome::Joined,
            _ => JoinOutcome::Pending,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Instant = Instant::from_nanos(0);

    #[test]
    fn each_other_rank_may_call_once() {
        let mut roster = Roster::new(1, vec![RosterEntry::default(); 3]);
        assert_eq!(
            [1, 3, 0, 0, 2].map(|rank| roster.called_by(rank).is_ok()),
            [false, false, true, false, true]
        );
        for rank in roster.others() {
            assert_eq!(roster.outcome(START), JoinOutcome::Pending);
            roster.reached(rank);
        }
        assert_eq!(roster.outcome(START), JoinOutcome::Joined);
    }

    #[test]
    fn a_loss_is_reported_late_unless_nobody_else_is_left() {
        let mut roster = Roster::new(0, vec![RosterEntry::default(); 3]);
        roster.lose(2, START);
        assert_eq!(roster.outcome(START + REPORT_AFTER), JoinOutcome::Pending);
        assert_eq!(roster.outcome(START + 2 * REPORT_AFTER), JoinOutcome::Failed);
        roster.lose(1, START);
        assert_eq!(roster.outcome(START), JoinOutcome::Failed);
    }
}
