//! One member of a group: its start, its failure, and the steps that all members take together.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, TryLockError};
use std::thread::JoinHandle;
use std::time::Duration;

use putlane_core::base::lanes::LaneId;
use putlane_core::group::rma::Need;
use putlane_core::group::{CollectiveOp, Disagreement, Vote, agree};
use putlane_platform::os::poller::Poller;
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, ErrorKind, Result};

use super::bounce::BounceSlots;
use super::candidate::Joined;
use super::local::LocalMemoryTable;
use super::peer::{Links, PeerConnections};
use super::relay::Relay;
use super::state::{Front, MemberState};
use crate::connection::Runtime;
use crate::join::Pair;
use crate::memory::{Exporter, Region};

/// One member of a group, with the state of its front `F`. Any thread may call it, and its front must make it leave.
pub struct Member<F> {
    pub(super) rank: usize,
    /// By rank: what each member's exported handles call it, and the lane that carries our records to it.
    pub(super) ids: Vec<u64>,
    pub(super) control_lanes: Vec<LaneId>,
    /// The limit of the waits that take none of their own.
    pub timeout: Duration,
    pub(super) state: Mutex<MemberState<F>>,
    /// The threads that are waiting for that lock. One that polls without a pause would starve them.
    pub(super) contenders: AtomicUsize,
    /// Notified when something has moved, and when the group fails.
    pub(super) moved: Condvar,
    pub(super) has_failed: AtomicBool,
    pub(super) poller: Poller,
    pub(super) fabrics: Vec<Arc<dyn Exporter>>,
    /// Held through each collective call.
    collective: Mutex<()>,
    pub(super) thread: Mutex<Option<JoinHandle<()>>>,
    pub(super) stops: AtomicBool,
    pub(super) runtime: Arc<Runtime>,
}

impl<F: Front> Member<F> {
    /// Starts the member's thread, and waits until all others have come as far.
    pub(super) fn start(joined: Joined, front: F) -> Result<Arc<Self>> {
        let Joined { rank, ids, pairs, doorbell, timeout, poller, runtime } = joined;
        let (fabrics, mut control_lanes) = (Pair::fabrics(&pairs), vec![LaneId::Shm; ids.len()]);
        let mut peers = Vec::from_iter(ids.iter().map(|_| None));
        for pair in pairs {
            let other = pair.rank;
            control_lanes[other] = pair.sending.lane();
            peers[other] = Some(PeerConnections::new(pair, &poller)?);
        }
        let relay = Relay::new(
            rank,
            Links {
                peers,
                local: LocalMemoryTable::new(doorbell, BounceSlots::new(runtime.resources.clone())),
            },
        );
        let member = Arc::new(Self {
            rank,
            ids,
            control_lanes,
            timeout,
            state: Mutex::new(MemberState::new(relay, front)),
            contenders: AtomicUsize::new(0),
            moved: Condvar::new(),
            has_failed: AtomicBool::new(false),
            poller,
            fabrics,
            collective: Mutex::new(()),
            thread: Mutex::new(None),
            stops: AtomicBool::new(false),
            runtime,
        });
        // Without the barrier, a member that left at once would look dead to one that is still connecting.
        let barrier = |()| member.vote(&mut Waiter::new(timeout), CollectiveOp::Barrier, |_| 0);
        if let Err(error) = member.start_thread().and_then(barrier) {
            let error = member.fail(error);
            member.stop_thread();
            return Err(error);
        }
        Ok(member)
    }

    pub(super) fn ranks(&self) -> usize {
        self.ids.len()
    }

    /// The error that ended the group, if one has.
    #[inline]
    pub fn status(&self) -> Result<()> {
        if self.has_failed.load(Acquire) { self.state().failure() } else { Ok(()) }
    }

    /// Ends the group and tells the others why. Every wait ends, on streams too, and nothing is relayed afterwards.
    pub fn fail(&self, error: Error) -> Error {
        self.fail_locked(&mut self.state(), error)
    }

    pub(super) fn state(&self) -> MutexGuard<'_, MemberState<F>> {
        if let Ok(state) = self.state.try_lock() {
            return state;
        }
        self.contenders.fetch_add(1, Relaxed);
        let state = self.state.lock();
        self.contenders.fetch_sub(1, Relaxed);
        state.unwrap_or_else(|poisoned| {
            let mut state = poisoned.into_inner();
            let error = Error::new(ErrorKind::Internal, "an earlier call hit an internal error");
            self.fail_locked(&mut state, error);
            state
        })
    }

    #[cold]
    pub(super) fn fail_locked(&self, state: &mut MemberState<F>, mut error: Error) -> Error {
        // A bad argument is one that changed nothing.
        if error.kind == ErrorKind::Argument {
            error.kind = ErrorKind::Usage;
        }
        let error = state.failure.get_or_insert(error).clone();
        self.has_failed.store(true, Release);
        // The streams come first, since the application may be waiting for them with its context locked.
        state.front.release_streams();
        state.kernels.iter().for_each(|kernels| kernels.note_failure());
        state.relay.links.peers.iter_mut().filter_map(Option::take).for_each(|peer| peer.abort(&error));
        state.relay.links.local.bounce.drain();
        state.front.drain_copies();
        self.moved.notify_all();
        self.poller.interrupt();
        error
    }

    /// Readies a region for relayed data and signals. It may make a context, so the caller must hold no lock.
    pub(super) fn prepare(&self, region: &Region) -> Result<()> {
        self.runtime.registry.prepare_copies(region)?;
        region.gpu_access().map_or(Ok(()), |access| access.resolve(region.span()).0.prepare_updates())
    }

    /// Waits for every put and get that the relay has taken. False if the time ran out.
    pub(super) fn flush_relay(&self, waiter: &mut Waiter) -> Result<bool> {
        let mut state = self.state();
        for rank in 0..self.ranks() {
            state.relay.protocol.mark(rank);
        }
        drop(state);
        // Marking again as each member's turn comes saves a list of marks, and asks nothing new.
        let (mut rank, mut marks) = (0, None);
        let flushed = self.wait(waiter, |state| {
            state.failure()?;
            let protocol = &mut state.relay.protocol;
            while rank < self.ranks() {
                let [puts, gets] =
                    *marks.get_or_insert_with(|| [protocol.mark(rank), protocol.mark_gets(rank)]);
                if !(protocol.is_over(rank, puts)? && protocol.is_over(rank, gets)?) {
                    return Ok(None);
                }
                (rank, marks) = (rank + 1, None);
            }
            Ok(Some(()))
        });
        Ok(flushed?.is_some())
    }

    /// Keeps other threads out of collective calls, for as long as the result lives.
    pub(super) fn begin_collective(&self) -> Result<MutexGuard<'_, ()>> {
        self.status()?;
        self.collective.try_lock().or_else(|error| match error {
            TryLockError::Poisoned(poisoned) => Ok(poisoned.into_inner()),
            TryLockError::WouldBlock => {
                Err(Error::argument("another thread is in a collective call on this group"))
            }
        })
    }

    /// Takes one step of a collective call, and returns every member's vote by rank. `detail` gives ours for each rank.
    ///
    /// Votes use the group's own sockets, so a dead member is an error. The group survives only a refused registration.
    /// Whether the parts of a window must be alike is the front's to judge.
    pub(super) fn vote(
        &self,
        waiter: &mut Waiter,
        op: CollectiveOp,
        detail: impl Fn(usize) -> u64,
    ) -> Result<Vec<Vote>> {
        let votes = self.collect(waiter, op, detail).map_err(|error| self.fail(error))?;
        match agree(votes.iter().map(|vote| vote.op)) {
            Ok(()) | Err(Disagreement::Unequal { .. }) => Ok(votes),
            Err(reason @ Disagreement::OutOfStep(_)) => Err(self.fail(Error::new(ErrorKind::Usage, reason))),
            Err(reason @ Disagreement::Unable(_)) => Err(Error::new(ErrorKind::Usage, reason)),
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
        let Relay { protocol, links, need } = &mut state.relay;
        protocol.vote(links, op, detail)?;
        *need = Need::Now;
        state.listen_next();
        drop(state);
        waiter.note_move();
        let votes = self.wait(waiter, |state| match state.relay.protocol.take_votes() {
            Ok(votes) => Ok(votes.map(Iterator::collect)),
            Err(error) => Err(state.failure.clone().unwrap_or_else(|| error.into())),
        })?;
        let late = || match self.state().relay.protocol.missing_voter() {
            Some(rank) => format!("rank {rank} did not come to a collective call in the time allowed"),
            None => "a rank did not read our messages in the time allowed".into(),
        };
        votes.ok_or_else(|| Error::new(ErrorKind::Remote, late()))
    }
}
