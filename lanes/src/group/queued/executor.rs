//! The queues of a queued group, and the steps that an operation takes through them.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::base::lanes::LaneId;
use putlane_core::base::table::Slot;
use putlane_core::group::rma::queues::{CopyStart, EntryList, Executor, QUEUES, QueueEntry, Queues};
use putlane_core::group::rma::{Addition, MAX_COPIED_FOR_GPU, Payload, Put, Receipt, RelayedPut, Rounds};
use putlane_core::memory::region::{MemoryKind, RegionKey};
use putlane_platform::cuda::GpuCopy;
use putlane_platform::storage::Growing;
use putlane_platform::{Error, ErrorKind, Result};

use super::streams::{CopyStreams, StartedCopy};
use crate::group::local::BufferRef;
use crate::group::relay::Relay;
use crate::group::state::Front;
use crate::runtime::stats::{Count, Tally};

putlane_core::key! {
    /// Names a window of a queued group.
    pub struct WindowKey;
}

/// How an operation's data moves.
pub enum Movement {
    /// There is none.
    None,
    /// We copy it: on one of our streams, or without one by the CPU.
    Copy { copy: GpuCopy, stream: Option<usize>, lane: LaneId, is_revoked: Arc<AtomicBool> },
    /// It is relayed to the target. `is_mapped` says whether other operations reach that by copies, which would
    /// overtake this one unless its end means "landed".
    Put { put: RelayedPut, source: PutSource, is_mapped: bool },
    /// It is relayed from this offset of the target's region.
    Get(RegionKey, u64, BufferRef),
}

pub enum PutSource {
    /// It has been read already. NCCL may free such a source before it deregisters it.
    Value([u8; MAX_COPIED_FOR_GPU as usize]),
    Buffer(BufferRef),
}

/// An operation that has been checked.
pub struct Work {
    pub rank: usize,
    pub movement: Movement,
    pub addition: Option<Addition>,
    /// The windows that must stay until it is over.
    pub windows: Option<[WindowKey; 2]>,
}

type Entries = Growing<Slot<QueueEntry<Work, StartedCopy>>>;

/// What a queued group keeps under the member's lock.
pub struct WorkQueues {
    pub queues: Queues<Work, StartedCopy, Entries, Vec<EntryList>>,
    pub streams: CopyStreams,
    pub rounds: Rounds,
    /// By rank. They count our own copies, and the connections count the rest.
    tallies: Vec<Tally>,
}

impl WorkQueues {
    /// Empty queues to the ranks that have these tallies.
    pub fn new(tallies: Vec<Tally>) -> Self {
        let queues = Queues::new(vec![EntryList::default(); tallies.len() * QUEUES]);
        Self { queues, streams: CopyStreams::default(), rounds: Rounds::new(tallies.len()), tallies }
    }
}

impl Front for WorkQueues {
    fn progress(&mut self, relay: &mut Relay) -> Result<bool> {
        self.queues.progress(&mut Steps { relay, streams: &mut self.streams, tallies: &mut self.tallies })
    }

    fn is_waiting(&self) -> bool {
        self.queues.is_busy()
    }

    fn drain_copies(&mut self) {
        self.streams.drain();
    }
}

struct Steps<'a> {
    relay: &'a mut Relay,
    streams: &'a mut CopyStreams,
    tallies: &'a mut [Tally],
}

impl Executor<Work, StartedCopy> for Steps<'_> {
    type Error = Error;

    fn start_copy(&mut self, work: &Work) -> Result<CopyStart<StartedCopy>> {
        let &Movement::Copy { copy, stream, lane, ref is_revoked } = &work.movement else {
            return Ok(CopyStart::Copied);
        };
        if is_revoked.load(Relaxed) {
            let reason =
                format_args!("rank {} deregistered a window that an operation was about to use", work.rank);
            return Err(Error::new(ErrorKind::Usage, reason));
        }
        // SAFETY: both ranges have been checked, and neither window ends before this work has or the streams are
        // drained.
        let start = unsafe {
            match stream {
                Some(stream) => {
                    self.streams.start(stream, copy)?.map_or(CopyStart::NotYet, CopyStart::Copying)
                }
                None => {
                    ptr::copy(copy.from as *const u8, copy.to as *mut u8, copy.len as usize);
                    CopyStart::Copied
                }
            }
        };
        if !matches!(start, CopyStart::NotYet) {
            self.tallies[work.rank].count_message(lane, copy.len);
            self.tallies[work.rank].add(lane, Count::Direct, copy.len);
        }
        Ok(start)
    }

    fn is_copied(&mut self, copy: StartedCopy) -> Result<bool> {
        self.streams.is_done(copy)
    }

    fn relay(&mut self, &Work { rank, ref movement, addition, .. }: &Work) -> Result<Option<Receipt>> {
        let relay = &mut *self.relay;
        match (movement, addition) {
            (Movement::Put { put, source, is_mapped }, _) => {
                let put = RelayedPut { addition, ..*put };
                let sent = match source {
                    PutSource::Value(value) => {
                        relay.put(rank, &put, Payload::Copied(&value[..put.put.len as usize]))
                    }
                    // SAFETY: the source lies in a window, which stays until this work is over or the group has failed.
                    PutSource::Buffer(source) => unsafe { relay.put_from(&put, source) },
                };
                Ok(sent?.map(|sent| if *is_mapped { relay.protocol.mark(rank) } else { sent }))
            }
            // SAFETY: the destination lies in a window, which stays until this work is over or the group has failed.
            (Movement::Get(region, offset, destination), _) => unsafe {
                relay.get(*region, *offset, destination)
            },
            // A member that has left in good order is not waiting for a signal.
            (_, Some(Addition { region, .. })) if relay.protocol.require(rank).is_ok() => {
                let put = Put { offset: 0, len: 0, signal: None };
                let only_addition = RelayedPut { region, kind: MemoryKind::Host, put, addition };
                relay.put(rank, &only_addition, Payload::Copied(&[]))
            }
            _ => Ok(Some(Receipt::Done)),
        }
    }
}
