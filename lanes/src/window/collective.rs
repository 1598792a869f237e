//! The steps that all members take together. They use the group's own sockets, so a dead member is an error.

use std::sync::{MutexGuard, TryLockError};

use putlane_core::window::{Ballot, Disagreement, Motion, Parcel, agree};

use super::pace::Pace;
use super::state::has_left;
use super::{Group, invalid};
use crate::{Error, ErrorKind, Result};

impl Group {
    /// Returns once all members have called it, and every put that they had started has landed.
    pub fn barrier(&self) -> Result<()> {
        let _alone = self.begin_collective()?;
        self.meet(Motion::Barrier, Pace::new(self.timeout))
    }

    pub(super) fn begin_collective(&self) -> Result<MutexGuard<'_, u64>> {
        self.status()?;
        self.collective.try_lock().or_else(|error| match error {
            TryLockError::Poisoned(poisoned) => Ok(poisoned.into_inner()),
            TryLockError::WouldBlock => Err(invalid("another thread is in a collective call on this group")),
        })
    }

    /// Flushes, and then waits for the others.
    pub(super) fn meet(&self, motion: Motion, mut pace: Pace) -> Result<()> {
        if !self.flush(pace.left())? {
            return Err(self.fail(Error::new(ErrorKind::Remote, "our puts did not land in the time allowed")));
        }
        self.vote(&mut pace, motion, |_| 0).map(drop)
    }

    /// Takes one step, and returns every member's ballot by rank. `detail` gives ours for each rank.
    /// The group survives only a refused registration.
    pub(super) fn vote(
        &self,
        pace: &mut Pace,
        motion: Motion,
        detail: impl Fn(usize) -> u64,
    ) -> Result<Vec<Ballot>> {
        let ballots = self.collect(pace, |rank| Ballot { motion, detail: detail(rank) });
        let ballots = ballots.map_err(|error| self.fail(error))?;
        match agree(&ballots) {
            Ok(()) => Ok(ballots),
            Err(reason @ Disagreement::OutOfStep(_)) => Err(self.fail(Error::new(ErrorKind::Usage, reason))),
            Err(reason) => Err(Error::new(ErrorKind::Usage, reason)),
        }
    }

    fn collect(&self, pace: &mut Pace, ours: impl Fn(usize) -> Ballot) -> Result<Vec<Ballot>> {
        let mut state = self.state();
        state.ballots[self.rank].push_back(ours(self.rank));
        for rank in (0..self.ranks()).filter(|&rank| rank != self.rank) {
            state.member(rank)?.wires.tell(Parcel::Ballot(ours(rank)), None)?;
        }
        drop(state);
        let mut missing = None;
        let ballots = self.wait(pace, true, |state| {
            missing = state.ballots.iter().position(|ballots| ballots.is_empty());
            // The caller may end the process as soon as we return, so our own ballots must have left by then.
            if missing.is_none() && state.flush_parcels() == 0 {
                return Ok(state.ballots.iter_mut().map(|ballots| ballots.pop_front()).collect());
            }
            state.failure()?;
            let is_hopeless = |&rank: &usize| state.ballots[rank].is_empty() && state.members[rank].is_none();
            (0..self.ranks()).find(is_hopeless).map_or(Ok(None), |rank| Err(has_left(rank)))
        })?;
        let late = || match missing {
            Some(rank) => format!("rank {rank} did not come to a collective call in the time allowed"),
            None => "a rank did not read our messages in the time allowed".into(),
        };
        ballots.ok_or_else(|| Error::new(ErrorKind::Remote, late()))
    }
}
