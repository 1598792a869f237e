//! The block of each exchange that a member sends to itself.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use putlane_core::memory::region::MemoryKind::{Gpu, Host};
use putlane_core::memory::region::Span;
use putlane_platform::Result;
use putlane_platform::cuda::{Allocation, CopyQueue, CopyTicket, Direction, GpuCopy};
use putlane_platform::host::{HostCopy, Jobs, Stores, copy_one_step};

use super::peer::{MeshBacklog, Prepared};
use crate::runtime::resources::{Process, Resources};

/// A host block of these sizes is copied in [`PARTS`], each of which hides the wait for one record of a peer's:
/// the ready record, the delivery and the credit.
const PARTED: Range<u64> = 16 << 10..512 << 10;
const PARTS: u64 = 3;

enum Running {
    Host { rest: HostCopy, part: usize },
    Gpu(CopyTicket),
}

/// Makes one copy at a time.
pub struct OwnBlock {
    /// On the GPU that was used last, whose ordinal comes with it.
    queue: Option<(i32, CopyQueue)>,
    running: Option<Running>,
    jobs: Jobs,
    /// How many exchanges have had their block copied.
    pub copied: u64,
    resources: Arc<Resources>,
}

impl OwnBlock {
    pub fn new(resources: Arc<Resources>) -> Self {
        Self { queue: None, running: None, jobs: Jobs::default(), copied: 0, resources }
    }

    /// Whether [`Self::advance`] would keep the CPU busy with a copy.
    #[inline]
    pub fn is_due(&self, backlog: &MeshBacklog) -> bool {
        !matches!(self.running, Some(Running::Gpu(_))) && backlog.get(self.copied).is_some()
    }

    /// Whether [`Self::advance`] has stopped between two of the [`PARTS`] of a block.
    #[inline]
    pub fn is_between_parts(&self) -> bool {
        matches!(self.running, Some(Running::Host { part, .. }) if part != usize::MAX)
    }

    /// Copies blocks until one has to wait, or has been given a step of a long copy.
    #[inline]
    pub fn advance(&mut self, backlog: &MeshBacklog, rank: usize) -> Result<()> {
        while let Some(prepared) = backlog.get(self.copied) {
            let is_done = if self.running.is_some() { self.poll()? } else { self.start(prepared, rank)? };
            if !is_done {
                break;
            }
            self.copied += 1;
        }
        Ok(())
    }

    /// Copies the block of a short exchange on the host, which is next and not in the backlog yet.
    #[inline]
    pub fn copy_at_once(&mut self, prepared: &Prepared, rank: usize) -> Result<()> {
        let is_done = self.start(prepared, rank)?;
        debug_assert!(is_done, "a short block is copied in one step");
        self.copied += 1;
        Ok(())
    }

    /// Waits for a copy on the GPU. One by the CPU just stops.
    pub fn abandon(&mut self) {
        if let (Some(Running::Gpu(ticket)), Some((_, queue))) = (self.running.take(), &mut self.queue) {
            queue.drain(ticket, Instant::now());
        }
    }

    fn poll(&mut self) -> Result<bool> {
        let is_done = match (&mut self.running, &self.queue) {
            (Some(Running::Host { rest, part }), _) => {
                let len = rest.len.min(*part);
                let mut step = HostCopy { len, ..*rest };
                // SAFETY: promised to `Mesh::post`, and a layout's buffers do not overlap otherwise.
                unsafe { copy_one_step(&self.resources.pool, &mut self.jobs, &mut step) };
                *rest = HostCopy { len: rest.len - len + step.len, ..step };
                rest.len == 0
            }
            (Some(Running::Gpu(ticket)), Some((_, queue))) => queue.is_done(*ticket)?,
            _ => true,
        };
        if is_done {
            self.running = None;
        }
        Ok(is_done)
    }

    /// True if the copy is already done.
    #[inline]
    fn start(&mut self, Prepared { exchange, .. }: &Prepared, rank: usize) -> Result<bool> {
        let (Span { base: from, len }, to) =
            (exchange.layout.source_for(rank), exchange.layout.target_for(rank).base);
        let direction = match (exchange.source.kind, exchange.target.kind) {
            _ if to == from => return Ok(true),
            (Host, Host) => {
                let rest = HostCopy {
                    to: to as *mut u8,
                    from: from as *const u8,
                    len: len as usize,
                    stores: Stores::Plain,
                };
                if len < PARTED.start {
                    // SAFETY: `Mesh::post` was promised the buffers, and those of a layout do not overlap.
                    unsafe { rest.run() };
                    return Ok(true);
                }
                let part = if PARTED.contains(&len) {
                    len.div_ceil(PARTS).next_multiple_of(64) as usize
                } else {
                    usize::MAX
                };
                self.running = Some(Running::Host { rest, part });
                return self.poll();
            }
            (Host, Gpu) => Direction::In,
            (Gpu, Host) => Direction::Out,
            (Gpu, Gpu) => Direction::Across,
        };
        self.start_on_gpu(GpuCopy { to, from, len, direction }).map(|()| false)
    }

    fn start_on_gpu(&mut self, copy: GpuCopy) -> Result<()> {
        let device =
            Allocation::around(if copy.direction == Direction::Out { copy.from } else { copy.to })?.device;
        let queue = match self.queue.take() {
            Some((last, queue)) if last == device => queue,
            _ => self.resources.copier(device, Process::This)?.open_queue()?,
        };
        let (_, queue) = self.queue.insert((device, queue));
        // SAFETY: promised to `Mesh::post`; a mesh that ends waits for this copy.
        self.running = unsafe { queue.start(copy) }?.map(Running::Gpu);
        Ok(())
    }
}

impl Drop for OwnBlock {
    fn drop(&mut self) {
        self.abandon();
    }
}
