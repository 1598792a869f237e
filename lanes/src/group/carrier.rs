//! The ways that a queued operation can take, and its steps on each.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::base::lanes::LaneId;
use putlane_core::base::table::Key;
use putlane_core::group::rma::queues::{Carrier, Start};
use putlane_core::group::rma::{Addition, MAX_COPIED, MAX_COPIED_FOR_GPU, Payload, Put, Receipt};
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::cuda::GpuCopy;
use putlane_platform::{Error, ErrorKind, Result};

use super::local::Loan;
use super::peer::Links;
use super::protocol::{self, Protocol};
use super::streams::Copying;
use crate::runtime::stats::{Count, Tally};

/// Offsets in a target that is reached by relay.
#[derive(Clone, Copy)]
pub struct Remote {
    pub region: u64,
    pub kind: MemoryKind,
    pub place: Span,
    /// Whether other operations reach it by copies, which would overtake this one unless its end means "landed".
    pub is_mapped: bool,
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
