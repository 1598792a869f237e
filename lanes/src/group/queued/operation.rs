//! A queued operation as its caller states it, its checks, and the choice of how its data moves.

use std::ptr;

use putlane_core::group::rma::{Addition, MAX_COPIED_FOR_GPU, Put, RelayedPut, Signal};
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::cuda::{Direction, GpuCopy};
use putlane_platform::{Error, ErrorKind, Result};

use super::executor::{Movement, PutSource, WindowKey};
use super::streams::CopyStreams;
use crate::group::local::BufferRef;
use crate::group::member_memory::MemberMemory;
use crate::memory::Region;

/// An offset in some rank's part of a window.
#[derive(Clone, Copy, Debug)]
pub struct WindowOffset {
    pub window: WindowKey,
    pub offset: u64,
}

/// Whether data goes to the other rank, or comes from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperationKind {
    Put,
    Get,
}

/// A put or a get between two windows.
#[derive(Clone, Copy, Debug)]
pub struct QueuedOperation {
    pub rank: usize,
    /// Any number. An addition follows the earlier operations that have the same rank and queue.
    pub queue: usize,
    pub kind: OperationKind,
    /// In our own part.
    pub local: WindowOffset,
    /// In the rank's part.
    pub remote: WindowOffset,
    /// The bytes to move. With 0, neither offset is looked at.
    pub len: u64,
    /// A word of the rank's, and what to add to it after a put.
    pub addition: Option<(WindowOffset, u64)>,
}

impl QueuedOperation {
    /// Checks an operation that has data against its region and its target, and chooses how the data moves.
    pub(super) fn choose_movement(
        &self,
        ours: &Region,
        target: &MemberMemory,
        streams: &CopyStreams,
    ) -> Result<Movement> {
        let &Self { rank, queue, local, remote, len, .. } = self;
        Span { base: 0, len: ours.span().len }.offset_of(Span { base: local.offset, len })?;
        let put = Put { offset: remote.offset, len, signal: None };
        target.check(&put)?;
        if !ours.is_prepared() {
            return Err(Error::new(ErrorKind::Cuda, "no CUDA context could be made for the window's copies"));
        }
        let span = Span { base: ours.span().base + local.offset, len };
        let (copier, near) = ours.gpu_access().map(|access| access.resolve(span)).unzip();
        if let Some(base) = target.address.filter(|_| copier == target.copier.as_ref()) {
            let (near, far) = (near.unwrap_or(span.base), base + remote.offset);
            let (to, from) = if self.kind == OperationKind::Put { (far, near) } else { (near, far) };
            return Ok(Movement::Copy {
                copy: GpuCopy { to, from, len, direction: Direction::Across },
                stream: copier.and_then(|copier| streams.choose(copier, rank + queue)),
                lane: target.lane,
                is_revoked: target.is_revoked.clone(),
            });
        }
        let &MemberMemory { region, kind, .. } = target;
        let buffer = BufferRef::new(rank, span, ours.share_gpu_access());
        let source = match self.kind {
            OperationKind::Get => return Ok(Movement::Get(region, remote.offset, buffer)),
            OperationKind::Put if ours.kind() == MemoryKind::Host && len <= MAX_COPIED_FOR_GPU => {
                let mut value = [0; MAX_COPIED_FOR_GPU as usize];
                // SAFETY: the span lies in a region in host memory, and fits the value.
                unsafe { ptr::copy_nonoverlapping(span.base as *const u8, value.as_mut_ptr(), len as usize) };
                PutSource::Value(value)
            }
            OperationKind::Put => PutSource::Buffer(buffer),
        };
        let put = RelayedPut { region, kind, put, addition: None };
        Ok(Movement::Put { put, source, is_mapped: target.address.is_some() })
    }
}

/// Checks an addition against its target.
pub fn addition_to(target: &MemberMemory, offset: u64, value: u64) -> Result<Addition> {
    let signal = Signal { offset, value };
    signal.check(target.size)?;
    Ok(Addition { region: target.region, signal })
}
