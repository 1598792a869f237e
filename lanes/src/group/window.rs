//! Symmetric windows: one map on every member, each reached by all.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use putlane_core::Error as CoreError;
use putlane_core::base::table::Key;
use putlane_core::group::rma::{SIGNAL_BYTES, Signal};
use putlane_core::group::{CollectiveOp, Vote};
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::os::futex;
use putlane_platform::{Error, Result};

use super::doorbell::Sleeper;
use super::map::Map;
use super::member::Group;
use super::target::{Target, Unmapped};
use putlane_platform::cuda::ordered::Stream;
use putlane_platform::os::wait::Waiter;

/// Looks at a signal between two looks at the clock. They take about a microsecond.
const GLANCES: usize = 2048;

/// In a vote on routes: the sender relays its puts to the receiver.
const RELAYS: u64 = 1;
/// There too: the sender cannot add atomically to every part.
const LACKS_ATOMICS: u64 = 2;

/// This member's view of a window.
pub struct Window {
    /// First, so that the GPU has settled before the targets go.
    map: Map,
    span: Span,
    kind: MemoryKind,
    /// By rank.
    targets: Vec<Target>,
    _unmapped: Unmapped,
    /// The same on every member.
    number: u64,
    /// Whether any member is known to relay its puts to us, so that a wait should make progress.
    receives_relayed: bool,
}

impl Window {
    /// Registers a window, together with all other members. If one cannot, or the parts differ, all fail, and the
    /// group goes on.
    ///
    /// # Safety
    /// The memory must stay valid until the window is dropped, or until it has been deregistered or revoked if no
    /// call on it is under way then or made afterwards.
    pub unsafe fn register(group: &Arc<Group>, span: Span) -> Result<Self> {
        let (mut windows, mut waiter) = (group.begin_collective()?, Waiter::new(group.timeout));
        // SAFETY: the caller's promise.
        let Offered { map, votes, is_exported_to_all } = unsafe { offer(group, span, &mut waiter) }?;
        *windows += 1;
        let (kind, number) = (map.region.kind(), *windows);
        let mut window = Self {
            map,
            span,
            kind,
            targets: Vec::new(),
            _unmapped: Unmapped(kind),
            number,
            receives_relayed: !is_exported_to_all,
        };
        window.route(&votes, &mut waiter).map_err(|error| group.fail(error))?;
        Ok(window)
    }

    fn route(&mut self, votes: &[Vote], waiter: &mut Waiter) -> Result<()> {
        let Map { group, region: ours } = &self.map;
        self.targets = find_targets(&self.map, votes)?;
        if self.kind == MemoryKind::Host {
            return Ok(());
        }
        // Preparing GPU memory for relays may wait for the context, so it must precede any stream's wait. It costs a
        // second context, so the members first say whether they relay.
        let atomics = if self.targets.iter().all(|target| target.adds_directly) { 0 } else { LACKS_ATOMICS };
        let detail =
            |rank: usize| if self.targets[rank].address.is_none() { atomics | RELAYS } else { atomics };
        let said =
            group.vote(waiter, CollectiveOp::Routed, detail)?.iter().fold(0, |all, vote| all | vote.detail);
        self.receives_relayed = said & RELAYS != 0;
        // An owner's additions need not be atomic, so if it must make any, it makes them all.
        self.targets.iter_mut().for_each(|target| target.adds_directly = said & LACKS_ATOMICS == 0);
        if self.receives_relayed || self.targets.iter().any(|target| target.address.is_none()) {
            group.prepare(ours)?;
        }
        Ok(())
    }

    /// Waits until all members have called this and their puts have landed; if they do not, the group fails.
    /// Either way the window is over.
    pub fn deregister(&self, limit: Duration) -> Result<()> {
        let (group, op) = (self.group(), CollectiveOp::Deregister(self.number));
        let met = group.begin_collective().and_then(|_alone| group.meet(op, Waiter::new(limit)));
        let met = met.map_err(|error| group.fail(error));
        self.revoke();
        met
    }

    /// Ends this member's part now.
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
                group.drive_for(&mut group.state(), &mut waiter);
            }
            let status = group.status();
            if self.has_come(signal, &waiter)? {
                return Ok(true);
            }
            status?;
            let sleep = |time| {
                let Some(word) = self.host_word(signal) else { return std::thread::sleep(time) };
                sleeper.get_or_insert_with(|| Sleeper::new(&group.doorbells));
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
        self.group().status()?;
        signal.check(self.span.len)?;
        let gpu = self.group().gpu.get().filter(|_| self.kind == MemoryKind::Gpu);
        let gpu = gpu.ok_or_else(|| Error::argument("a wait on a stream needs a GPU window"))?;
        // SAFETY: the caller's promise, and the word is inside the window.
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
        // SAFETY: the word is aligned and inside the window, whose memory was promised for the length of any call.
        is_in_host.then(|| unsafe { AtomicU64::from_ptr((self.span.base + signal.offset) as *mut u64) })
    }
}

/// Our part of a window that all members have agreed on.
pub(super) struct Offered {
    pub map: Map,
    /// By rank. Each describes that member's part.
    pub votes: Vec<Vote>,
    pub is_exported_to_all: bool,
}

/// The first step of a registration, within a collective call.
///
/// # Safety
/// As [`Map::new`].
pub(super) unsafe fn offer(group: &Arc<Group>, span: Span, waiter: &mut Waiter) -> Result<Offered> {
    let map = if span.base.is_multiple_of(SIGNAL_BYTES) {
        // SAFETY: the caller's promise.
        unsafe { Map::register(group, span) }
    } else {
        Err(Error::argument("a window's address must be a multiple of 8"))
    };
    let (mut offer, mut region, mut is_exported_to_all) = (None, 0, false);
    if let Ok(map) = &map {
        (offer, region) = (Some((span.len, map.region.kind())), map.region.id.to_bits());
        is_exported_to_all = export_to_local_peers(map).map_err(|error| group.fail(error))?;
    }
    let votes = group.vote(waiter, CollectiveOp::Register(offer), |_| region);
    Ok(Offered { map: map?, votes: votes?, is_exported_to_all })
}

/// The way to each member's part. Its export has come before its vote. An error must end the group.
pub(super) fn find_targets(Map { group, region: ours }: &Map, votes: &[Vote]) -> Result<Vec<Target>> {
    let mut targets = Vec::with_capacity(votes.len());
    for (rank, vote) in votes.iter().enumerate() {
        let region = Key::from_bits(vote.detail);
        let CollectiveOp::Register(Some((size, kind))) = vote.op else {
            return Err(CoreError::Protocol("it offered no memory").into());
        };
        let import = group.state().import(rank, region);
        let target = match &import {
            _ if rank == group.rank => group.own_target(ours),
            Some(import) => group.imported_target(rank, import, Some(ours)),
            None => group.relayed_target(rank, (region, size, kind), ours),
        };
        if (target.size, target.kind) != (size, kind) || !target.is_aligned {
            return Err(CoreError::Protocol("it exported other memory than it offered").into());
        }
        if let Some(import) = import.filter(|_| target.address.is_some()) {
            import.close_descriptor();
        }
        targets.push(target);
    }
    Ok(targets)
}

/// Exports a window's part to each member that might map it. True if that is every one.
fn export_to_local_peers(Map { group, region }: &Map) -> Result<bool> {
    let (state, mut is_everyone) = (group.state(), true);
    let pairs = state.links.peers.iter().flatten().map(|peer| &peer.pair);
    for receiving in pairs.filter(|pair| pair.rank != group.rank).map(|pair| &pair.receiving) {
        if receiving.0.lane().is_local() && region.direct_extent(receiving.0.fabric).is_some() {
            receiving.export(region)?;
        } else {
            is_everyone = false;
        }
    }
    Ok(is_everyone)
}
