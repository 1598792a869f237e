//! The connections to one other member, as the core's schedule uses them.

use std::slice;
use std::sync::Arc;

use putlane_core::ucc::schedule::{self, BlockLink, Exchange, PeerSchedule};
use putlane_platform::storage::{GrowingFifo, GrowingTable};
use putlane_platform::{Error, Result};

use crate::join::Pair;
use crate::memory::{GpuAccess, Region};

putlane_core::key! {
    /// Names a region that a mesh receives into.
    pub struct TargetKey;
}

/// An exchange whose memory is ready for every connection.
pub struct Prepared {
    pub exchange: Exchange,
    /// The region around its target.
    pub target: TargetKey,
    /// `None` for a source in host memory.
    pub gpu_source: Option<Arc<GpuAccess>>,
}

impl AsRef<Exchange> for Prepared {
    #[inline]
    fn as_ref(&self) -> &Exchange {
        &self.exchange
    }
}

pub type MeshBacklog = schedule::Backlog<Prepared, GrowingFifo<Prepared>>;

pub struct Peer {
    pub pair: Pair,
    pub schedule: PeerSchedule,
}

impl Peer {
    pub fn new(pair: Pair) -> Self {
        Self { schedule: PeerSchedule::new(pair.receiving.takes_inline()), pair }
    }

    /// Takes one step of the schedule. An error names the peer.
    #[inline]
    pub fn step<T>(
        &mut self,
        regions: &GrowingTable<TargetKey, Region>,
        step: impl FnOnce(&mut PeerSchedule, &mut PeerLink) -> Result<T>,
    ) -> Result<T> {
        let outcome = step(&mut self.schedule, &mut PeerLink { pair: &self.pair, regions });
        outcome.map_err(|error| error.during(format_args!("exchanging with rank {}", self.pair.rank)))
    }
}

pub struct PeerLink<'a> {
    pair: &'a Pair,
    regions: &'a GrowingTable<TargetKey, Region>,
}

impl PeerLink<'_> {
    #[inline]
    fn target(&self, prepared: &Prepared) -> Result<&Region> {
        Ok(self.regions.get(prepared.target).ok_or(putlane_core::Error::Stale("mapping"))?)
    }
}

impl BlockLink<Prepared> for PeerLink<'_> {
    type Error = Error;

    #[inline]
    fn send_inline(&mut self, Prepared { exchange, .. }: &Prepared) -> Result<bool> {
        let span = exchange.layout.source_for(self.pair.rank);
        // SAFETY: promised to `Mesh::post`, and the schedule sends only host memory inline.
        let block = unsafe { slice::from_raw_parts(span.base as *const u8, span.len as usize) };
        self.pair.sending.send_inline(block, exchange.tag)
    }

    fn send(&mut self, Prepared { exchange, gpu_source, .. }: &Prepared) -> Result<Option<u32>> {
        let span = exchange.layout.source_for(self.pair.rank);
        // SAFETY: promised to `Mesh::post`. The backlog keeps the rest until then, and a mesh that ends fails its connections.
        unsafe { self.pair.sending.send_from(span, gpu_source.as_deref(), exchange.tag) }
    }

    fn is_sent(&mut self, id: u32) -> Result<bool> {
        self.pair.sending.test(id)
    }

    #[inline]
    fn receive_inline(&mut self, prepared: &Prepared, looks: u32) -> Result<Option<u64>> {
        let (span, tag) = (prepared.exchange.layout.target_for(self.pair.rank), prepared.exchange.tag);
        // SAFETY: promised to `Mesh::post`.
        unsafe { self.pair.receiving.receive_inline_into(self.target(prepared)?, span, tag, looks) }
    }

    fn receive(&mut self, prepared: &Prepared) -> Result<Option<u32>> {
        let (span, tag) = (prepared.exchange.layout.target_for(self.pair.rank), prepared.exchange.tag);
        // SAFETY: `Mesh::post` was promised the target until the exchange has ended, and a mesh that ends fails its
        // connections.
        unsafe { self.pair.receiving.receive_into(Some(self.target(prepared)?), span, tag) }
    }

    fn received(&mut self, id: u32) -> Result<Option<u64>> {
        Ok(self.pair.receiving.test(id)?.map(|sizes| sizes[0]))
    }
}
