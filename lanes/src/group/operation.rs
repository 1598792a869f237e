//! A queued operation as its caller states it, its checks, and the choice of its way.

use std::ptr;

use putlane_core::base::table::Key;
use putlane_core::group::rma::{Addition, MAX_COPIED_FOR_GPU, Put, Signal};
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::cuda::{Direction, GpuCopy};
use putlane_platform::{Error, ErrorKind, Result};

use super::carrier::{Remote, Way};
use super::local::Loan;
use super::streams::Streams;
use super::target::Target;
use crate::memory::Region;

/// An offset in some rank's part of a window.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub window: Key,
    pub offset: u64,
}

/// Which way data goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

impl Operation {
    /// Checks an operation that has data against its region and its target, and chooses its way.
    pub(super) fn choose_way(&self, ours: &Region, target: &Target, streams: &Streams) -> Result<Way> {
        let &Self { rank, queue, transfer, local, remote, len, .. } = self;
        Span { base: 0, len: ours.span().len }.offset_of(Span { base: local.offset, len })?;
        target.check(&Put { offset: remote.offset, len, signal: None })?;
        if !ours.is_prepared() {
            return Err(Error::new(ErrorKind::Cuda, "no CUDA context could be made for the window's copies"));
        }
        let span = Span { base: ours.span().base + local.offset, len };
        let (copier, near) = ours.gpu_access().map(|access| access.resolve(span)).unzip();
        if let Some(base) = target.address.filter(|_| copier == target.copier.as_ref()) {
            let (near, far) = (near.unwrap_or(span.base), base + remote.offset);
            let (to, from) = if transfer == Transfer::Put { (far, near) } else { (near, far) };
            return Ok(Way::Copy {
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
                Way::Value(remote, value)
            }
            Transfer::Put => Way::Put(remote, Loan::new(rank, span, ours.share_gpu_access())),
            Transfer::Get => Way::Get(remote, Loan::new(rank, span, ours.share_gpu_access())),
        })
    }
}

/// Checks an addition against its target.
pub fn addition_to(target: &Target, offset: u64, value: u64) -> Result<Addition> {
    let signal = Signal { offset, value };
    signal.check(target.size)?;
    Ok(Addition { region: target.region.to_bits(), signal })
}
