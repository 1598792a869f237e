//! The block of each exchange that a member sends to itself.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use putlane_core::region::MemoryKind::{Gpu, Host};
use putlane_core::table::Key;

use super::{Backlog, Exchange};
use crate::cuda::{Access, Allocation, Direction, GpuCopy, SharedCopier, Ticket};
use crate::host::{HostCopy, Jobs, Stores, copy_in_bulk};
use crate::{Result, Runtime, lock, log};

/// A GPU that has stopped is given up on after this long.
const ABANDON_LIMIT: Duration = Duration::from_secs(5);
/// A host block of these sizes is copied in [`PARTS`], each of which hides the wait for one record of a peer's:
/// the ready record, the delivery and the credit.
const PARTED: Range<u64> = 16 << 10..512 << 10;
const PARTS: u64 = 3;

struct Queue {
    device: i32,
    copier: SharedCopier,
    key: Key,
}

impl Drop for Queue {
    fn drop(&mut self) {
        lock(&self.copier).close_queue(self.key);
    }
}

/// Makes one copy at a time.
pub struct OwnBlock {
    /// On the GPU that was used last.
    queue: Option<Queue>,
    running: Option<Ticket>,
    jobs: Jobs,
    copied: u64,
    /// The bytes of the next block that have been copied.
    part_way: u64,
    runtime: Arc<Runtime>,
}

impl OwnBlock {
    pub fn new(runtime: Arc<Runtime>) -> Self {
        Self { queue: None, running: None, jobs: Jobs::default(), copied: 0, part_way: 0, runtime }
    }

    /// Whether [`Self::advance`] would start a copy.
    pub fn is_due(&self, backlog: &Backlog) -> bool {
        self.running.is_none() && backlog.get(self.copied).is_some()
    }

    /// Whether [`Self::advance`] has stopped between two parts of a block.
    pub fn is_part_way(&self) -> bool {
        self.part_way > 0
    }

    /// Returns how many exchanges have had their block copied.
    pub fn advance(&mut self, backlog: &Backlog, rank: usize) -> Result<u64> {
        while let Some(exchange) = backlog.get(self.copied) {
            let is_done = if self.running.is_some() { self.poll()? } else { self.start(exchange, rank)? };
            if !is_done {
                break;
            }
            self.copied += 1;
        }
        Ok(self.copied)
    }

    /// Waits for the copy in flight.
    pub fn abandon(&mut self) {
        let deadline = Instant::now() + ABANDON_LIMIT;
        while matches!(self.poll(), Ok(false)) {
            if Instant::now() > deadline {
                log::warn(format_args!(
                    "a GPU copy did not finish within {ABANDON_LIMIT:?}, and is abandoned"
                ));
                break;
            }
            std::thread::yield_now();
        }
        self.running = None;
    }

    fn poll(&mut self) -> Result<bool> {
        let (Some(ticket), Some(queue)) = (self.running, &self.queue) else { return Ok(true) };
        let is_done = lock(&queue.copier).is_done(ticket)?;
        self.running.take_if(|_| is_done);
        Ok(is_done)
    }

    /// True if the copy is already done.
    fn start(&mut self, exchange: &Exchange, rank: usize) -> Result<bool> {
        let layout = &exchange.layout;
        let (to, from, len) = (layout.from(rank).base, layout.to(rank).base, layout.block);
        let (direction, on_gpu) = match (exchange.source.kind, exchange.target.kind) {
            _ if to == from => return Ok(true),
            (Host, Host) => {
                let at = self.part_way;
                let most = if PARTED.contains(&len) { len.div_ceil(PARTS).next_multiple_of(64) } else { len };
                let part = most.min(len - at);
                self.part_way = if at + part == len { 0 } else { at + part };
                let copy = HostCopy {
                    to: (to + at) as *mut u8,
                    from: (from + at) as *const u8,
                    len: part as usize,
                    stores: Stores::Plain,
                };
                // SAFETY: promised to `Mesh::post`, and a layout's buffers do not overlap otherwise.
                unsafe { copy_in_bulk(self.runtime.copy_pool(), &mut self.jobs, copy) };
                return Ok(!self.is_part_way());
            }
            (Host, Gpu) => (Direction::In, to),
            (Gpu, Host) => (Direction::Out, from),
            (Gpu, Gpu) => (Direction::Across, to),
        };
        let device = Allocation::around(on_gpu)?.device;
        let queue = match self.queue.take().filter(|queue| queue.device == device) {
            Some(queue) => queue,
            None => {
                let copier = self.runtime.copier(Access { device, through_helper: false })?;
                let key = lock(&copier).open_queue()?;
                Queue { device, copier, key }
            }
        };
        let queue = self.queue.insert(queue);
        let mut copier = lock(&queue.copier);
        // SAFETY: promised to `Mesh::post`; a mesh that ends waits for this copy.
        self.running = unsafe { copier.start(queue.key, GpuCopy { to, from, len, direction }) }?;
        copier.kick().map(|()| false)
    }
}

impl Drop for OwnBlock {
    fn drop(&mut self) {
        self.abandon();
    }
}
