//! The memory of this member's that its links read and write.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use putlane_core::Error as CoreError;
use putlane_core::group::rma::BufferKey;
use putlane_core::memory::region::{MemoryKind, RegionKey, Span};
use putlane_platform::cuda::ordered::{PinnedWords, Words};
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, ErrorKind, Result};

use super::bounce::BounceSlots;
use super::doorbell::Doorbell;
use crate::memory::{GpuAccess, Region};

/// One use of a word that holds a CUDA stream until its relayed put has read the source.
#[derive(Clone)]
pub struct Gate {
    pub words: Arc<PinnedWords<Words>>,
    pub index: usize,
    pub turn: u64,
}

impl Gate {
    pub fn open(&self) {
        self.words.opened[self.index].store(self.turn, Release);
    }
}

/// Memory that a link may use for one message: a put's source, a get's destination, or the data of a reply.
#[derive(Clone)]
pub struct BufferRef {
    /// The member at the link's other end.
    pub rank: usize,
    pub span: Span,
    pub gpu: Option<Arc<GpuAccess>>,
    /// It opens once the memory has been sent.
    pub gate: Option<Gate>,
    /// Whether the other member has asked for it, and not our caller.
    pub is_reply: bool,
}

impl BufferRef {
    pub fn new(rank: usize, span: Span, gpu: Option<Arc<GpuAccess>>) -> Self {
        Self { rank, span, gpu, gate: None, is_reply: false }
    }
}

/// The memory that all of a member's links share.
pub struct LocalMemoryTable {
    /// The windows and maps of this member, by id.
    pub regions: HashMap<RegionKey, Arc<Region>>,
    pub buffers: GrowingTable<BufferKey, BufferRef>,
    /// A region that a relayed operation is waiting for. Preparing it is slow, and so left to the thread.
    pub unprepared: Option<Arc<Region>>,
    pub doorbell: Doorbell,
    pub bounce: BounceSlots,
}

impl LocalMemoryTable {
    pub fn new(doorbell: Doorbell, bounce: BounceSlots) -> Self {
        Self { regions: HashMap::new(), buffers: GrowingTable::default(), unprepared: None, doorbell, bounce }
    }

    pub fn add_buffer(&mut self, buffer: BufferRef) -> Result<BufferKey> {
        Ok(self.buffers.insert(buffer).map_err(|_| CoreError::Full("table of open transfers"))?)
    }

    /// Forgets a buffer that no link uses any more, and opens its gate.
    pub fn release(&mut self, buffer: BufferKey) {
        if let Some(BufferRef { gate: Some(gate), .. }) = self.buffers.remove(buffer) {
            gate.open();
        }
    }

    /// A region, and the addresses of these offsets in it.
    fn locate(&self, region: RegionKey, offsets: Span) -> Result<(&Arc<Region>, Span)> {
        let unmapped = || Error::new(ErrorKind::Usage, "it used memory that has been unmapped");
        let region = self.regions.get(&region).ok_or_else(unmapped)?;
        Span { base: 0, len: region.span().len }.offset_of(offsets)?;
        Ok((region, Span { base: region.span().base + offsets.base, len: offsets.len }))
    }

    /// Locates offsets for a copy by a connection. `None` until the thread has prepared the region.
    pub fn locate_prepared(
        &mut self,
        region: RegionKey,
        offsets: Span,
    ) -> Result<Option<(&Arc<Region>, Span)>> {
        let (found, _) = self.locate(region, offsets)?;
        if !found.is_prepared() {
            self.unprepared = Some(found.clone());
            return Ok(None);
        }
        self.locate(region, offsets).map(Some)
    }

    /// The address of these offsets in a region, which must be host memory.
    pub fn in_host(&self, region: RegionKey, offsets: Span) -> Result<*mut u8> {
        match self.locate(region, offsets)? {
            (region, span) if region.kind() == MemoryKind::Host => Ok(span.base as *mut u8),
            _ => Err(CoreError::Protocol("it took GPU memory for host memory").into()),
        }
    }
}
