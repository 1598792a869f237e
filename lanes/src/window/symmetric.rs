//! Symmetric windows: one map of the same size on every member, each imported by all.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use putlane_core::Error as CoreError;
use putlane_core::region::{MemoryKind, Span};
use putlane_core::table::Key;
use putlane_core::window::{Ballot, Motion, SIGNAL_BYTES, Signal};

use super::pace::Pace;
use super::{Group, Map, Stream, Target, invalid};
use crate::{Error, ErrorKind, Result};

/// Looks at a signal between two looks at the clock. They take about a microsecond.
const GLANCES: usize = 2048;

/// This member's view of a window.
pub struct Window {
    /// First, so that the GPU has settled before the targets go.
    map: Map,
    /// By rank.
    targets: Vec<Target>,
    /// The same on every member.
    number: u64,
    /// Whether any member relays its puts to us, so that a wait should make progress.
    receives_relayed: bool,
}

impl Window {
    /// Registers a window, together with all other members. If one cannot or the sizes differ, all fail, and the
    /// group goes on.
    ///
    /// # Safety
    /// The memory must stay valid until the window is deregistered or dropped.
    pub unsafe fn register(group: &Arc<Group>, span: Span) -> Result<Self> {
        let (mut windows, mut pace) = (group.begin_collective()?, Pace::new(group.timeout));
        let map = match span.base.is_multiple_of(SIGNAL_BYTES) {
            // SAFETY: the caller's promise.
            true => unsafe { Map::register(group, span) },
            false => Err(invalid("a window's address must be a multiple of 8")),
        };
        let (offer, region) =
            map.as_ref().ok().map(|map| ((span.len, map.kind), map.region.to_bits())).unzip();
        let ballots = group.vote(&mut pace, Motion::Register(offer), |_| region.unwrap_or(0));
        let (map, ballots) = (map?, ballots?);
        *windows += 1;
        let mut window = Self { map, targets: Vec::new(), number: *windows, receives_relayed: false };
        window.route(&ballots, &mut pace).map_err(|error| group.fail(error))?;
        Ok(window)
    }

    fn route(&mut self, ballots: &[Ballot], pace: &mut Pace) -> Result<()> {
        let Map { group, region, span, .. } = &self.map;
        for (rank, ballot) in ballots.iter().enumerate() {
            let silent = || Error::new(ErrorKind::Remote, format_args!("rank {rank} did not answer in time"));
            let target = group.reach(rank, Key::from_bits(ballot.detail), pace)?.ok_or_else(silent)?;
            if (target.size, target.kind) != (span.len, self.map.kind) || !target.is_aligned {
                return Err(CoreError::Protocol("it lent other memory than it offered").into());
            }
            // Registering GPU memory with a connection may wait for the context, so it must precede any stream's wait.
            if target.address.is_none() {
                group.introduce(rank, *region, false)?;
            }
            self.targets.push(target);
        }
        let ballots = group.vote(pace, Motion::Routed, |rank| self.targets[rank].address.is_none().into())?;
        for (rank, _) in
            ballots.iter().enumerate().filter(|(rank, ballot)| ballot.detail != 0 && *rank != group.rank)
        {
            group.introduce(rank, *region, true)?;
            self.receives_relayed = true;
        }
        Ok(())
    }

    /// Waits until all members have called this and their puts have landed; if they do not, the group fails.
    /// Either way the window is over.
    pub fn deregister(&self, limit: Duration) -> Result<()> {
        let group = self.group();
        let met = group
            .begin_collective()
            .and_then(|_alone| group.meet(Motion::Deregister(self.number), Pace::new(limit)));
        let met = met.map_err(|error| group.fail(error));
        self.revoke();
        met
    }

    /// Ends this member's part now, even if a call on another thread still holds the window.
    pub fn revoke(&self) {
        self.map.revoke();
    }

    /// Its group.
    #[inline]
    pub fn group(&self) -> &Arc<Group> {
        &self.map.group
    }

    /// One rank's part.
    #[inline]
    pub fn target(&self, rank: i64) -> Result<&Target> {
        let found = usize::try_from(rank).ok().and_then(|rank| self.targets.get(rank));
        found.ok_or_else(|| {
            invalid(format_args!("there is no rank {rank} in a group of {}", self.targets.len()))
        })
    }

    /// Watches a signal for a microsecond, if that is all it takes to see it come. False decides nothing.
    #[inline]
    pub fn glance(&self, signal: Signal) -> bool {
        let is_in_host = self.map.kind == MemoryKind::Host && signal.check(self.map.span.len).is_ok();
        let looks = if self.receives_relayed { 1 } else { GLANCES };
        // SAFETY: the word is aligned and inside the window. The acquire pairs with the signal's release.
        let word = || unsafe { AtomicU64::from_ptr((self.map.span.base + signal.offset) as *mut u64) };
        is_in_host && (0..looks).any(|_| word().load(Ordering::Acquire) >= signal.value)
    }

    /// Waits until a signal in our part holds at least its value. One that has come counts even after a failure.
    pub fn wait(&self, signal: Signal, limit: Duration) -> Result<bool> {
        signal.check(self.map.span.len)?;
        let (group, mut pace) = (self.group(), Pace::new(limit));
        let fail = |error| group.fail_on_gpu(error);
        loop {
            let has_moved = self.receives_relayed && {
                let mut state = group.state();
                state.is_driven |= !limit.is_zero();
                group.drive(&mut state, None, false)
            };
            let status = group.status();
            let word = self.map.span.base + signal.offset;
            let has_come = match group.gpu.get().filter(|_| self.map.kind == MemoryKind::Gpu) {
                // SAFETY: the word is inside the window.
                Some(gpu) => signal.value <= unsafe { gpu.peek(word, group.timeout) }.map_err(fail)?,
                None => self.glance(signal),
            };
            if has_come {
                return Ok(true);
            }
            status?;
            if !pace.pause(has_moved) {
                return Ok(false);
            }
        }
    }

    /// Makes a stream wait for a signal in our part, or for the end of the group.
    ///
    /// # Safety
    /// The stream must be live, and pass the wait before the window ends.
    pub unsafe fn wait_on_stream(&self, signal: Signal, stream: Stream) -> Result<()> {
        self.group().status()?;
        signal.check(self.map.span.len)?;
        let gpu = self.group().gpu.get().filter(|_| self.map.kind == MemoryKind::Gpu);
        let gpu = gpu.ok_or_else(|| invalid("a wait on a stream needs a GPU window"))?;
        // SAFETY: the caller's promise, and the word is inside the window.
        let queued = unsafe { gpu.wait(stream, None, self.map.span.base + signal.offset, signal.value) };
        queued.map_err(|error| self.group().fail_on_gpu(error))
    }
}
