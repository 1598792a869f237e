//! The core's protocol on a member's links. Both fronts relay their puts and gets through it.

use std::slice;
use std::sync::Arc;

use putlane_core::group::rma::{BufferKey, Need, Payload, PeerRelay, Receipt, RelayedPut, longest_in_batch};
use putlane_core::group::{GroupProtocol, PeerState};
use putlane_core::memory::region::{MemoryKind, RegionKey, Span};
use putlane_platform::{Error, ErrorKind, Result};

use super::local::BufferRef;
use super::peer::{Links, PeerConnections};
use crate::memory::{ImportedRegion, Region};

/// An operation that it has taken leaves at the next progress. `None` in place of a receipt means "not yet".
pub struct Relay {
    pub protocol: GroupProtocol<Vec<PeerState<Box<PeerRelay>>>>,
    pub links: Links,
    /// When progress is next due.
    pub need: Need,
}

impl Relay {
    pub fn new(rank: usize, links: Links) -> Self {
        let peers = links.peers.iter().map(|_| PeerState::new(Box::default())).collect();
        Self { protocol: GroupProtocol::new(rank, peers), links, need: Need::Now }
    }

    /// Takes a put whose data is at hand, or is in the table of buffers already.
    pub fn put(&mut self, rank: usize, put: &RelayedPut, payload: Payload) -> Result<Option<Receipt>> {
        self.need = Need::Now;
        self.protocol.put(&mut self.links, rank, put, payload)
    }

    /// Takes a put to the source's rank. A short one between host memories is read at once.
    ///
    /// # Safety
    /// The source must stay readable until the put has been sent, or the group has failed.
    pub unsafe fn put_from(&mut self, put: &RelayedPut, source: &BufferRef) -> Result<Option<Receipt>> {
        let &BufferRef { rank, span, .. } = source;
        let longest =
            self.links.peers[rank].as_ref().map_or(0, |peer| longest_in_batch(peer.lane, MemoryKind::Host));
        if span.len == 0 {
            self.put(rank, put, Payload::Copied(&[]))
        } else if put.kind == MemoryKind::Host && source.gpu.is_none() && span.len <= longest {
            // SAFETY: the caller keeps the source readable, and it is host memory.
            let bytes = unsafe { slice::from_raw_parts(span.base as *const u8, span.len as usize) };
            self.put(rank, put, Payload::Copied(bytes))
        } else {
            self.with_buffer(source, |relay, key| relay.put(rank, put, Payload::Buffer(key)))
        }
    }

    /// Takes a get from an offset in a region of the destination's rank.
    ///
    /// # Safety
    /// The destination must stay writable until the get is over, or the group has failed.
    pub unsafe fn get(
        &mut self,
        region: RegionKey,
        offset: u64,
        destination: &BufferRef,
    ) -> Result<Option<Receipt>> {
        self.need = Need::Now;
        let offsets = Span { base: offset, len: destination.span.len };
        self.with_buffer(destination, |Self { protocol, links, .. }, key| {
            protocol.get(links, destination.rank, region, offsets, key)
        })
    }

    /// Enters a buffer in the table, where it stays only if `start` has taken an operation.
    fn with_buffer(
        &mut self,
        buffer: &BufferRef,
        start: impl FnOnce(&mut Self, BufferKey) -> Result<Option<Receipt>>,
    ) -> Result<Option<Receipt>> {
        let key = self.links.local.add_buffer(buffer.clone())?;
        let receipt = start(self, key);
        if !matches!(receipt, Ok(Some(_))) {
            self.links.local.release(key);
        }
        receipt
    }

    /// A region that a member has exported to us, and not revoked.
    pub fn import(&self, rank: usize, region: RegionKey) -> Option<Arc<ImportedRegion>> {
        self.links.peers[rank].as_ref()?.pair.sending.import(region)
    }

    /// Ends a region of ours, tells its importers, and calls `after_telling` with the rank of each. It is an error if
    /// relayed data is on its way into the memory or out of it.
    pub fn revoke(
        &mut self,
        region: &Region,
        after_telling: impl Fn(&mut Self, usize) -> Result<()>,
    ) -> Result<()> {
        let local = &mut self.links.local;
        local.regions.remove(&region.id);
        // As the last reference, it would free the memory under the member's lock.
        local.unprepared.take_if(|waiting| waiting.id == region.id);
        let is_mapped = |span| local.regions.values().any(|other| other.span().contains(span));
        if local.buffers.iter().any(|(_, used)| region.span().contains(used.span) && !is_mapped(used.span)) {
            let reason = "memory was deregistered while a put or a get was using it";
            return Err(Error::new(ErrorKind::Usage, reason));
        }
        local.bounce.drain();
        self.links.peers.iter_mut().flatten().for_each(PeerConnections::drain_updates);
        for rank in 0..self.links.peers.len() {
            let Some(PeerConnections { pair, .. }) = &self.links.peers[rank] else { continue };
            if !pair.receiving.revoke(region.id)? {
                continue;
            }
            if pair.receiving.send_queued() > 0 {
                self.protocol.note_sent(rank);
                self.need = Need::Now;
            }
            after_telling(self, rank)?;
        }
        Ok(())
    }
}
