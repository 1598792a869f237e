//! One connection's local copies, by the CPU or by a GPU copier.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use putlane_core::memory::import_cache::AllocationId;
use putlane_core::memory::region::{MemoryKind, RegionKey, Span};
use putlane_core::put::ring::route::SHARED_PIECE;
use putlane_platform::Result;
use putlane_platform::cuda::{
    self, Attachment, Context, CopyQueue, Direction, GpuCopy, SharedCopier, SharedMemory, pair,
};
use putlane_platform::host::{CopyRange, HostCopy, Jobs, Segment, Stores};
use putlane_platform::os::random;

use crate::memory::{GpuAccess, Region};
use crate::runtime::resources::{Consumer, Resources};

/// The segment's flag once it must keep its pages. Trimming a pinned one would part the GPU's pages from the CPU's.
const PINNED: u64 = 1;
const NO_SEGMENT: putlane_core::Error = putlane_core::Error::Stale("staging ring");

/// Indexes a connection's queues, of which it has two at most on each GPU. It is short since an end holds hundreds of
/// buffers.
pub type QueueIndex = u16;

/// A local buffer, resolved for copying.
#[derive(Clone, Copy, Debug)]
pub struct LocalBuffer {
    /// The region around it, or [`RegionKey::NONE`].
    pub region: RegionKey,
    pub kind: MemoryKind,
    /// Its first address in this process.
    pub base: u64,
    /// Its first address as its queue's copier sees it.
    pub address: u64,
    pub len: u64,
    /// `None` for host memory, and for GPU memory that is never copied.
    pub queue: Option<QueueIndex>,
    /// Whether a receive into it is done only once an adapter's writes there have been flushed.
    pub is_flushed: bool,
}

struct GpuQueue {
    queue: CopyQueue,
    /// Our context on its GPU. The queue itself may be the helper's.
    context: Arc<Context>,
    /// The segment, pinned when the first piece is staged.
    segment: Option<Attachment>,
}

/// A local copy in progress.
#[derive(Clone, Copy)]
pub enum LocalCopy {
    Finished,
    Host(usize),
    Gpu(QueueIndex, cuda::CopyTicket),
}

pub struct Copies {
    queues: Vec<GpuQueue>,
    jobs: Jobs,
    /// On `tcp` there is none until GPU memory is used.
    segment: Option<Arc<Segment>>,
    staging_bytes: u32,
    resources: Arc<Resources>,
}

impl Copies {
    pub fn new(resources: Arc<Resources>, segment: Option<Arc<Segment>>, staging_bytes: u32) -> Self {
        Self { queues: Vec::new(), jobs: Jobs::default(), segment, staging_bytes, resources }
    }

    /// Readies addresses that need lie in no region.
    #[inline]
    pub fn resolve(&mut self, span: Span, gpu: Option<&GpuAccess>) -> Result<LocalBuffer> {
        let Span { base, len } = span;
        let mut buffer = LocalBuffer {
            region: RegionKey::NONE,
            kind: MemoryKind::Host,
            base,
            address: base,
            len,
            queue: None,
            is_flushed: false,
        };
        if let Some(gpu) = gpu.filter(|_| span.len > 0) {
            // The home queue is the first, so it must be opened before any in the helper.
            self.open_queue(&gpu.home, &gpu.context)?;
            let (copier, address) = gpu.resolve(span);
            (buffer.queue, buffer.address) = (Some(self.open_queue(copier, &gpu.context)?), address);
            buffer.kind = MemoryKind::Gpu;
        }
        Ok(buffer)
    }

    /// Checks addresses against a prepared region, and readies them.
    #[inline]
    pub fn resolve_in(&mut self, region: &Region, span: Span) -> Result<LocalBuffer> {
        region.span().offset_of(span)?;
        Ok(LocalBuffer { region: region.id, kind: region.kind(), ..self.resolve(span, region.gpu_access())? })
    }

    /// The queue that can read host memory: the first, if any GPU memory was ever used.
    pub fn home_queue(&self) -> Option<QueueIndex> {
        (!self.queues.is_empty()).then_some(0)
    }

    pub fn copier(&self, queue: QueueIndex) -> &SharedCopier {
        self.queues[usize::from(queue)].queue.copier()
    }

    /// It is an error if a queue must not write the peer's memory that its copier has mapped.
    pub fn admit(&self, queue: QueueIndex, mapped: &Attachment) -> Result<()> {
        let context = &self.queues[usize::from(queue)].context;
        pair::admit(context, mapped, self.resources.gpu_rules(context))
    }

    /// Starts a copy between `len` bytes at `offset` in a buffer and `staged_at` in the staging ring.
    /// `None` means "not yet".
    ///
    /// # Safety
    /// That part of the buffer must stay valid until the copy is done.
    pub unsafe fn stage(
        &mut self,
        direction: Direction,
        buffer: &LocalBuffer,
        offset: u64,
        staged_at: u32,
        len: u64,
    ) -> Result<Option<LocalCopy>> {
        let staged = match buffer.queue {
            Some(queue) => {
                let Some(segment) = self.pinned_segment(queue)? else { return Ok(None) };
                segment + self.segment()?.staging_offset(staged_at, len)? as u64
            }
            None if buffer.kind == MemoryKind::Gpu => {
                return Err(
                    putlane_core::Error::Protocol("it staged a message that it should have put").into()
                );
            }
            None => self.segment()?.staging(staged_at, len)? as u64,
        };
        let is_inward = direction == Direction::In;
        let (to, from) =
            if is_inward { (buffer.address + offset, staged) } else { (staged, buffer.address + offset) };
        if let Some(queue) = buffer.queue {
            // SAFETY: the caller keeps the buffer valid until the copy is done, and the queue keeps the segment mapped.
            let ticket = unsafe {
                self.queues[usize::from(queue)].queue.start_staged(GpuCopy { to, from, len, direction })
            }?;
            return Ok(ticket.map(|ticket| LocalCopy::Gpu(queue, ticket)));
        }
        let is_shared = len >= SHARED_PIECE.into();
        let stores = match (is_inward, is_shared) {
            (false, _) => Stores::Plain,
            (true, false) => self.resources.stores_into(buffer.len),
            (true, true) => self.resources.bulk_stores_into(buffer.len),
        };
        // A buffer that the CPU reads may be a window, which safe Rust reads and writes at any time.
        let stores = match (stores, self.resources.profile.reader) {
            (Stores::Plain, Consumer::Cpu) => {
                Stores::Racing(if is_inward { CopyRange::Destination } else { CopyRange::Source })
            }
            _ => stores,
        };
        let copy = HostCopy { to: to as *mut u8, from: from as *const u8, len: len as usize, stores };
        // SAFETY: the caller keeps the buffer valid until the copy is done, and the connection waits for its copies
        // before it unmaps the segment.
        let slot = unsafe {
            if is_shared {
                self.resources.pool.start(&mut self.jobs, copy)
            } else {
                copy.run();
                None
            }
        };
        Ok(Some(slot.map_or(LocalCopy::Finished, LocalCopy::Host)))
    }

    /// Starts a copy on one of the connection's GPU queues. `None` means "not yet".
    ///
    /// # Safety
    /// Both ranges must stay valid until the copy is done.
    pub unsafe fn start_on_gpu(&mut self, index: QueueIndex, copy: GpuCopy) -> Result<Option<LocalCopy>> {
        // SAFETY: the caller keeps both ranges valid until the copy is done.
        let ticket = unsafe { self.queues[usize::from(index)].queue.start(copy) }?;
        Ok(ticket.map(|ticket| LocalCopy::Gpu(index, ticket)))
    }

    pub fn is_done(&self, copy: LocalCopy) -> Result<bool> {
        match copy {
            LocalCopy::Finished => Ok(true),
            LocalCopy::Host(slot) => Ok(self.resources.pool.is_done(&self.jobs, slot)),
            LocalCopy::Gpu(index, ticket) => self.queues[usize::from(index)].queue.is_done(ticket),
        }
    }

    /// A copy's ticket among its copier's updates, if all later ones wait for it.
    pub fn ticket_among_updates(&self, copy: LocalCopy) -> Option<u32> {
        let LocalCopy::Gpu(index, ticket) = copy else { return None };
        self.copier(index).ticket_among_updates(ticket)
    }

    /// Waits for copies, which depend on no peer. A GPU that has stopped is given up on.
    pub fn drain(&mut self, copies: impl IntoIterator<Item = LocalCopy>) {
        let (began, mut is_gpu_running) = (Instant::now(), true);
        for copy in copies {
            match copy {
                LocalCopy::Gpu(index, ticket) => {
                    is_gpu_running =
                        is_gpu_running && self.queues[usize::from(index)].queue.drain(ticket, began);
                }
                _ => {
                    while matches!(self.is_done(copy), Ok(false)) {
                        std::thread::yield_now();
                    }
                }
            }
        }
    }

    /// Takes the staging ring's pages now and for good, so that no message waits for them.
    pub fn keep_warm(&self) {
        if let Some(segment) = &self.segment {
            segment.flag().store(PINNED, Ordering::Release);
            segment.populate();
        }
    }

    /// Gives the staging ring's pages back. No piece may be staged.
    pub fn trim(&self) {
        if let Some(segment) =
            self.segment.as_ref().filter(|segment| segment.flag().load(Ordering::Acquire) != PINNED)
        {
            segment.trim();
        }
    }

    /// Where the CPU finds `len` bytes at `staged_at` in the staging ring.
    pub fn staged_address(&self, staged_at: u32, len: u32) -> Result<u64> {
        Ok(self.segment()?.staging(staged_at, len.into())? as u64)
    }

    #[inline]
    pub fn segment(&self) -> Result<&Arc<Segment>> {
        Ok(self.segment.as_ref().ok_or(NO_SEGMENT)?)
    }

    fn open_queue(&mut self, copier: &SharedCopier, context: &Arc<Context>) -> Result<QueueIndex> {
        if let Some(index) = self.queues.iter().position(|gpu| gpu.queue.copier() == copier) {
            return Ok(index as QueueIndex);
        }
        if self.segment.is_none() {
            self.segment = Some(Arc::new(Segment::create(self.staging_bytes)?));
        }
        self.queues.push(GpuQueue { queue: copier.open_queue()?, context: context.clone(), segment: None });
        Ok(self.queues.len() as QueueIndex - 1)
    }

    /// The segment's address for a queue's copier. `None` means "not yet".
    fn pinned_segment(&mut self, index: QueueIndex) -> Result<Option<u64>> {
        let (gpu, segment) =
            (&mut self.queues[usize::from(index)], self.segment.as_deref().ok_or(NO_SEGMENT)?);
        let attachment = match &mut gpu.segment {
            Some(attachment) => attachment,
            None => {
                // The receiver trims only with no receive open, and this runs only with one open.
                segment.flag().store(PINNED, Ordering::Release);
                gpu.segment.insert(gpu.queue.copier().attach(&SharedMemory {
                    origin: AllocationId { owner: u64::from_ne_bytes(random()?), base: 0, buffer_id: 0 },
                    len: segment.size() as u64,
                    key: SharedMemory::HOST_KEY,
                    descriptor: Some(segment.file()),
                }))
            }
        };
        attachment.poll().map_err(|error| error.clone().during("pinning the staging ring"))
    }
}
