//! Symmetric windows: one map on every member, each reached by all.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use putlane_core::group::rma::Signal;
use putlane_core::group::{CollectiveOp, Vote, agree};
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::cuda::ordered::Stream;
use putlane_platform::os::futex;
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, ErrorKind, Result};

use super::group::BlockingGroup;
use super::map::Map;
use super::target::Target;
use crate::group::doorbell::Sleeper;
use crate::group::member_memory::UnmapWait;
use crate::group::windows::{self, Offers};

/// Looks at a signal between two looks at the clock. They take about a microsecond.
const GLANCES: usize = 2048;

/// In a vote on routes: the sender relays its puts to the receiver.
const RELAYS: u64 = 1;
/// In a vote on routes: the sender cannot add atomically to every part.
const LACKS_ATOMICS: u64 = 2;

/// This member's view of a window.
pub struct Window {
    /// First, so that the GPU has settled before the targets go.
    map: Map,
    span: Span,
    kind: MemoryKind,
    /// By rank.
    targets: Vec<Target>,
    _unmaps: UnmapWait,
    /// It counts the group's windows, and so is equal on all members.
    number: u64,
    /// Whether any member is known to relay its puts to us, so that a wait should make progress.
    receives_relayed: bool,
}

impl Window {
    /// Registers a window, together with all other members. If one cannot, or the parts differ, all fail, and the
    /// group goes on.
    ///
    /// # Safety
    /// The memory must stay valid until the window is dropped, or until it has been deregistered if no
    /// call on it is under way then or made afterwards.
    pub unsafe fn register(group: &Arc<BlockingGroup>, span: Span) -> Result<Self> {
        let member = &group.member;
        let (_alone, mut waiter) = (member.begin_collective()?, Waiter::new(member.timeout));
        // SAFETY: the caller keeps the memory until the window, which owns the map, has ended.
        let map = windows::check_alignment(span).and_then(|()| unsafe { Map::register(group, span) });
        let offers = windows::offer(member, map.as_ref().ok().map(|map| &*map.region), &mut waiter);
        let (map, Offers { votes, is_exported_to_all }) = (map?, offers?);
        agree(votes.iter().map(|vote| vote.op)).map_err(|unequal| Error::new(ErrorKind::Usage, unequal))?;
        let (kind, number) = (map.region.kind(), group.windows.fetch_add(1, Ordering::Relaxed) + 1);
        let mut window = Self {
            map,
            span,
            kind,
            targets: Vec::new(),
            _unmaps: UnmapWait(kind),
            number,
            receives_relayed: !is_exported_to_all,
        };
        window.route(&votes, &mut waiter).map_err(|error| member.fail(error))?;
        Ok(window)
    }

    fn route(&mut self, votes: &[Vote], waiter: &mut Waiter) -> Result<()> {
        let Map { group, region: ours } = &self.map;
        let parts = windows::find_parts(&group.member, ours, votes, || group.gpu_mapper())?;
        self.targets = parts.into_iter().map(|memory| Target::new(group, memory)).collect();
        if self.kind == MemoryKind::Host {
            return Ok(());
        }
        // Preparing GPU memory for relays may wait for the context, so it must precede any stream's wait. It costs a
        // second context, so the members first say whether they relay.
        let atomics =
            if self.targets.iter().all(|target| target.memory.adds_directly) { 0 } else { LACKS_ATOMICS };
        let detail = |rank: usize| {
            if self.targets[rank].memory.address.is_none() { atomics | RELAYS } else { atomics }
        };
        let votes = group.member.vote(waiter, CollectiveOp::Routed, detail)?;
        let said = votes.iter().fold(0, |all, vote| all | vote.detail);
        self.receives_relayed = said & RELAYS != 0;
        // An owner's additions need not be atomic, so if it must make any, it makes them all.
        self.targets.iter_mut().for_each(|target| target.memory.adds_directly = said & LACKS_ATOMICS == 0);
        if self.receives_relayed || self.targets.iter().any(|target| target.memory.address.is_none()) {
            group.member.prepare(ours)?;
        }
        Ok(())
    }

    /// Waits until all members have called this and their puts have landed; if they do not, the group fails.
    /// Either way the window is over.
    pub fn deregister(&self, limit: Duration) -> Result<()> {
        let met = self.group().meet(CollectiveOp::Deregister(self.number), limit);
        let met = met.map_err(|error| self.group().member.fail(error));
        self.map.revoke();
        met
    }

    #[inline]
    pub fn group(&self) -> &Arc<BlockingGroup> {
        &self.map.group
    }

    /// One rank's part.
    #[inline]
    pub fn target(&self, rank: usize) -> Result<&Target> {
        let ranks = self.targets.len();
        // A negative rank of a C caller's reads as it was meant.
        let missing =
            || Error::argument(format_args!("there is no rank {} in a group of {ranks}", rank as isize));
        self.targets.get(rank).ok_or_else(missing)
    }

    /// Watches a signal for a microsecond, if that is all it takes to see it come. False decides nothing.
    #[inline]
    pub fn glance(&self, signal: Signal) -> bool {
        let looks = if self.receives_relayed { 1 } else { GLANCES };
        // The acquire pairs with the signal's release.
        self.host_word(signal)
            .is_some_and(|word| (0..looks).any(|_| word.load(Ordering::Acquire) >= signal.value))
    }

    /// Waits until a signal in our part holds at least its value. One that has come counts even after a failure.
    pub fn wait(&self, signal: Signal, limit: Duration) -> Result<bool> {
        signal.check(self.span.len)?;
        let (group, mut waiter, mut sleeper) = (self.group(), Waiter::new(limit), None);
        loop {
            if self.receives_relayed {
                group.member.drive_for(&mut group.member.state(), &mut waiter);
            }
            let status = group.member.status();
            if self.has_come(signal, &waiter)? {
                return Ok(true);
            }
            status?;
            let sleep = |time| {
                let Some(word) = self.host_word(signal) else { return std::thread::sleep(time) };
                sleeper.get_or_insert_with(|| Sleeper::new(&group.own_doorbells));
                let seen = word.load(Ordering::Relaxed);
                if seen < signal.value {
                    futex::wait(word, seen, time);
                }
            };
            if !waiter.pause_with(sleep) {
                return Ok(false);
            }
        }
    }

    /// Makes a stream wait for a signal in our part, or for the end of the group.
    ///
    /// # Safety
    /// The stream must be live, and pass the wait before the window ends.
    pub unsafe fn wait_on_stream(&self, signal: Signal, stream: Stream) -> Result<()> {
        self.group().member.status()?;
        signal.check(self.span.len)?;
        let gpu = self.group().gpu.get().filter(|_| self.kind == MemoryKind::Gpu);
        let gpu = gpu.ok_or_else(|| Error::argument("a wait on a stream needs a GPU window"))?;
        // SAFETY: the caller's stream is live and passes the wait in time, and the word is inside the window.
        let queued = unsafe { gpu.wait(stream, None, self.span.base + signal.offset, signal.value) };
        queued.map_err(|error| self.group().fail_on_gpu(error))
    }

    /// The signal must have been checked.
    fn has_come(&self, signal: Signal, waiter: &Waiter) -> Result<bool> {
        let Some(gpu) = self.group().gpu.get().filter(|_| self.kind == MemoryKind::Gpu) else {
            // A thread that sleeps between looks would gain nothing by spinning.
            let look = |word: &AtomicU64| word.load(Ordering::Acquire) >= signal.value;
            return Ok(if waiter.has_slept {
                self.host_word(signal).is_some_and(look)
            } else {
                self.glance(signal)
            });
        };
        // SAFETY: the word is inside the window.
        let value = unsafe { gpu.peek(self.span.base + signal.offset, waiter.left()) };
        Ok(value.map_err(|error| self.group().fail_on_gpu(error))?.is_some_and(|value| value >= signal.value))
    }

    /// `None` unless the signal is a word of our part, and that is host memory.
    #[inline]
    fn host_word(&self, signal: Signal) -> Option<&AtomicU64> {
        let is_in_host = self.kind == MemoryKind::Host && signal.check(self.span.len).is_ok();
        // SAFETY: the word is aligned and inside the window, whose memory `register` is promised for the length of any
        // call.
        is_in_host.then(|| unsafe { AtomicU64::from_ptr((self.span.base + signal.offset) as *mut u64) })
    }
}
