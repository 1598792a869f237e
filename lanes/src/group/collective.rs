//! The steps that all members take together. They use the group's own sockets, so a dead member is an error.

use std::sync::{MutexGuard, TryLockError};

use putlane_core::group::rma::Need;
use putlane_core::group::{CollectiveOp, Disagreement, Vote, agree};
use putlane_platform::{Error, ErrorKind, Result};

use super::member::{Group, Mode};
use super::state::State;
use putlane_platform::os::wait::Waiter;

impl Group {
    /// Returns once all members have called it, and every put that they had started has landed.
    pub fn barrier(&self) -> Result<()> {
        let _alone = self.begin_collective()?;
        self.meet(CollectiveOp::Barrier, Waiter::new(self.timeout))
    }

    pub(super) fn begin_collective(&self) -> Result<MutexGuard<'_, u64>> {
        self.status()?;
        self.collective.try_lock().or_else(|error| match error {
            TryLockError::Poisoned(poisoned) => Ok(poisoned.into_inner()),
            TryLockError::WouldBlock => {
                Err(Error::argument("another thread is in a collective call on this group"))
            }
        })
    }

    /// Flushes, and then waits for the others.
    pub(super) fn meet(&self, op: CollectiveOp, mut waiter: Waiter) -> Result<()> {
        if !self.flush(waiter.left())? {
            return Err(self.fail(Error::new(ErrorKind::Remote, "our puts did not land in the time allowed")));
        }
        self.vote(&mut waiter, op, |_| 0).map(drop)
    }

    /// Takes one step, and returns every member's vote by rank. `detail` gives ours for each rank.
    /// The group survives only a refused registration.
    pub(super) fn vote(
        &self,
        waiter: &mut Waiter,
        op: CollectiveOp,
        detail: impl Fn(usize) -> u64,
    ) -> Result<Vec<Vote>> {
        let votes = self.collect(waiter, op, detail).map_err(|error| self.fail(error))?;
        match agree(votes.iter().map(|vote| vote.op)) {
            Ok(()) => Ok(votes),
            Err(Disagreement::Unequal { .. }) if self.mode == Mode::Queues => Ok(votes),
            Err(reason @ Disagreement::OutOfStep(_)) => Err(self.fail(Error::new(ErrorKind::Usage, reason))),
            Err(reason) => Err(Error::new(ErrorKind::Usage, reason)),
        }
    }

    fn collect(
        &self,
        waiter: &mut Waiter,
        op: CollectiveOp,
        detail: impl Fn(usize) -> u64,
    ) -> Result<Vec<Vote>> {
        let mut state = self.state();
        state.failure()?;
        let State { protocol, links, need, .. } = &mut *state;
        protocol.vote(links, op, detail)?;
        *need = Need::Now;
        state.listen_next();
        drop(state);
        waiter.note_move();
        let votes = self.wait(waiter, |state| match state.protocol.take_votes() {
            Ok(votes) => Ok(votes.map(Iterator::collect)),
            Err(error) => Err(state.failure.clone().unwrap_or_else(|| error.into())),
        })?;
        let late = || match self.state().protocol.missing_voter() {
            Some(rank) => format!("rank {rank} did not come to a collective call in the time allowed"),
            None => "a rank did not read our messages in the time allowed".into(),
        };
        votes.ok_or_else(|| Error::new(ErrorKind::Remote, late()))
    }
}
