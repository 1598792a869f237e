//! One queued operation: the way that it takes, and its steps on that way.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::lanes::LaneId;
use putlane_core::region::{MemoryKind, Span};
use putlane_core::rma::queues::{Carrier, Start};
use putlane_core::rma::{Addition, MAX_COPIED, MAX_COPIED_FOR_GPU, Payload, Put, Receipt, Signal};
use putlane_core::table::Key;
use putlane_platform::cuda::{Direction, GpuCopy};
use putlane_platform::{Error, ErrorKind, Result};

use super::local::Loan;
use super::peer::Links;
use super::protocol::{self, Protocol};
use super::streams::{Copying, Streams};
use super::target::Target;
use crate::memory::Region;
use crate::stats::{Count, Tally};

/// An offset in some rank's part of a window.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub window: Key,
    pub offset: u64,
}

/// Which way data goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transfer {
    Put,
    Get,
}

/// A put or a get between two windows.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub rank: usize,
    /// Any number. An addition follows the earlier operations that have the same rank and queue.
    pub queue: usize,
    pub transfer: Transfer,
    /// In our own part.
    pub local: Place,
    /// In the rank's part.
    pub remote: Place,
    /// With 0, neither place is looked at.
    pub len: u64,
    /// A word of the rank's, and what to add to it after a put.
    pub addition: Option<(Place, u64)>,
}

/// Offsets in a target that is reached by relay.
#[derive(Clone, Copy)]
pub struct Remote {
    region: u64,
    kind: MemoryKind,
    place: Span,
    /// Whether other operations reach it by copies, which would overtake this one unless its end means "landed".
    is_mapped: bool,
}

/// How an operation's data moves.
pub enum Way {
    /// There is none.
    None,
    /// We copy it: on one of our streams, or without one by the CPU.
    Copy {
        copy: GpuCopy,
        stream: Option<usize>,
        lane: LaneId,
        is_revoked: Arc<AtomicBool>,
    },
    /// It is relayed, and has been read already. NCCL may free such a source before it deregisters it.
    Value(Remote, [u8; MAX_COPIED_FOR_GPU as usize]),
    Put(Remote, Loan),
    Get(Remote, Loan),
}

pub struct Work {
    pub rank: usize,
    pub way: Way,
    pub addition: Option<Addition>,
    /// The windows that must stay until it is over.
    pub windows: Option<[Key; 2]>,
}

impl Way {
    /// Checks an operation that has data against its region and its target, and chooses its way.
    pub fn choose(operation: &Operation, ours: &Region, target: &Target, streams: &Streams) -> Result<Self> {
        let &Operation { rank, queue, transfer, local, remote, len, .. } = operation;
        Span { base: 0, len: ours.span().len }.offset_of(Span { base: local.offset, len })?;
        target.check(&Put { offset: remote.offset, len, signal: None })?;
        let span = Span { base: ours.span().base + local.offset, len };
        let (copier, near) = ours.gpu_access().map(|access| access.resolve(span)).unzip();
        if let Some(base) = target.address.filter(|_| copier == target.copier.as_ref()) {
            let (near, far) = (near.unwrap_or(span.base), base + remote.offset);
            let (to, from) = if transfer == Transfer::Put { (far, near) } else { (near, far) };
            return Ok(Self::Copy {
                copy: GpuCopy { to, from, len, direction: Direction::Across },
                stream: copier.and_then(|copier| streams.choose(copier, rank + queue)),
                lane: target.lane,
                is_revoked: target.is_revoked.clone(),
            });
        }
        let remote = Remote {
            region: target.region.to_bits(),
            kind: target.kind,
            place: Span { base: remote.offset, len },
            is_mapped: target.address.is_some(),
        };
        Ok(match transfer {
            Transfer::Put if ours.kind() == MemoryKind::Host && len <= MAX_COPIED_FOR_GPU => {
                let mut value = [0; MAX_COPIED_FOR_GPU as usize];
                // SAFETY: the span lies in a region in host memory, and fits the value.
                unsafe { ptr::copy_nonoverlapping(span.base as *const u8, value.as_mut_ptr(), len as usize) };
                Self::Value(remote, value)
            }
            Transfer::Put => Self::Put(remote, Loan::new(rank, span, ours.share_gpu_access())),
            Transfer::Get => Self::Get(remote, Loan::new(rank, span, ours.share_gpu_access())),
        })
    }
}

/// Checks an addition against its target.
pub fn addition_to(target: &Target, offset: u64, value: u64) -> Result<Addition> {
    let signal = Signal { offset, value };
    signal.check(target.size)?;
    Ok(Addition { region: target.region.to_bits(), signal })
}

/// What the steps need of a group's state.
pub struct Steps<'a> {
    pub protocol: &'a mut Protocol,
    pub links: &'a mut Links,
    /// By rank. They count our own copies, and the connections count the rest.
    pub tallies: &'a mut [Tally],
}

impl Carrier<Work, Copying> for Steps<'_> {
    type Error = Error;

    fn start_copy(&mut self, work: &Work) -> Result<Start<Copying>> {
        let &Way::Copy { copy, stream, lane, ref is_revoked } = &work.way else { return Ok(Start::Copied) };
        if is_revoked.load(Relaxed) {
            let reason =
                format_args!("rank {} deregistered a window that an operation was about to use", work.rank);
            return Err(Error::new(ErrorKind::Usage, reason));
        }
        // SAFETY: both ranges have been checked, and neither window ends before this work has or the streams are drained.
        let start = unsafe {
            match stream {
                Some(stream) => self.links.streams.start(stream, copy)?.map_or(Start::NotYet, Start::Copying),
                None => {
                    ptr::copy(copy.from as *const u8, copy.to as *mut u8, copy.len as usize);
                    Start::Copied
                }
            }
        };
        if !matches!(start, Start::NotYet) {
            self.tallies[work.rank].count_message(lane, copy.len);
            self.tallies[work.rank].add(lane, Count::Direct, copy.len);
        }
        Ok(start)
    }

    fn is_copied(&mut self, copy: Copying) -> Result<bool> {
        self.links.streams.is_done(copy)
    }

    fn relay(&mut self, work: &Work) -> Result<Option<Receipt>> {
        match &work.way {
            // A member that has left in good order is not waiting for a signal.
            Way::None | Way::Copy { .. }
                if work.addition.is_none() || self.protocol.require(work.rank).is_err() =>
            {
                Ok(Some(Receipt::Done))
            }
            Way::None | Way::Copy { .. } => {
                let nothing = (Put { offset: 0, len: 0, signal: None }, Payload::Copied(&[]));
                self.protocol.put(self.links, work.rank, (0, MemoryKind::Host), nothing, work.addition)
            }
            Way::Value(remote, value) => {
                self.put(work, remote, Payload::Copied(&value[..remote.place.len as usize]))
            }
            Way::Put(remote, Loan { span, gpu: None, .. })
                if remote.kind == MemoryKind::Host && span.len <= MAX_COPIED =>
            {
                // SAFETY: the span lies in a window in host memory, which stays until this work has ended.
                let bytes = unsafe { std::slice::from_raw_parts(span.base as *const u8, span.len as usize) };
                self.put(work, remote, Payload::Copied(bytes))
            }
            Way::Put(remote, source) => {
                let loan = self.links.local.lend(source.clone())?;
                let receipt = self.put(work, remote, Payload::Lent(loan));
                if !matches!(receipt, Ok(Some(_))) {
                    self.links.local.end_loan(loan);
                }
                receipt
            }
            Way::Get(remote, destination) => {
                protocol::get(self.protocol, self.links, (remote.region, remote.place), destination)
            }
        }
    }
}

impl Steps<'_> {
    fn put(&mut self, work: &Work, remote: &Remote, payload: Payload<Key>) -> Result<Option<Receipt>> {
        let put = Put { offset: remote.place.base, len: remote.place.len, signal: None };
        let receipt = self.protocol.put(
            self.links,
            work.rank,
            (remote.region, remote.kind),
            (put, payload),
            work.addition,
        )?;
        Ok(receipt.map(|sent| if remote.is_mapped { self.protocol.mark(work.rank) } else { sent }))
    }
}
