//! The connections to the other members, as the core's group uses them.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::{ptr, slice};

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::LaneId;
use putlane_core::group::rma::{
    BATCH_BYTES, BufferKey, Effect, GpuWrite, RelayRx, RelayTx, SIGNAL_BYTES, Signal, Update,
    longest_in_batch, word_of,
};
use putlane_core::group::{GroupMessage, GroupNetwork, MemberLink, Settling};
use putlane_core::memory::region::{MemoryKind, RegionKey, Span};
use putlane_platform::cuda::SharedCopier;
use putlane_platform::host::{CopyRange, HostCopy, Stores};
use putlane_platform::os::poller::Poller;
use putlane_platform::{Error, Result};

use super::local::{BufferRef, LocalMemoryTable};
use crate::connection::UserMessage;
use crate::join::Pair;

/// Batches 0 and 1 leave, and this one arrives.
const ARRIVING: usize = 2;
const NO_BUFFER: CoreError = CoreError::Stale("memory of a transfer");
const NO_GPU_MEMORY: CoreError = CoreError::Protocol("it took host memory for GPU memory");
const UNALIGNED: CoreError = CoreError::Protocol("a signal that is not aligned");

/// Three batches, known only by address because the connections read and write them on their own.
struct Batches(u64);

impl Batches {
    const BYTES: usize = 3 * BATCH_BYTES;

    fn new() -> Self {
        Self(Box::into_raw(vec![0u8; Self::BYTES].into_boxed_slice()).cast::<u8>() as u64)
    }

    fn part(&self, index: usize, part: Range<usize>) -> Span {
        Span { base: self.0 + (index * BATCH_BYTES + part.start) as u64, len: part.len() as u64 }
    }

    /// # Safety
    /// No connection may be using that batch.
    unsafe fn bytes(&mut self, index: usize) -> &mut [u8] {
        // SAFETY: the batch lies in our box, and the caller has promised that nothing else uses it.
        unsafe { slice::from_raw_parts_mut(self.part(index, 0..0).base as *mut u8, BATCH_BYTES) }
    }
}

impl Drop for Batches {
    fn drop(&mut self) {
        // SAFETY: it is the box that `new` leaked, and the connections are gone.
        drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(self.0 as *mut u8, Self::BYTES)) });
    }
}

/// The connections to one member.
///
/// Our group messages leave on the receiving connection, so that they stay in order with our exports and
/// revocations. The peer's therefore arrive on the sending one.
pub struct PeerConnections {
    pub pair: Pair,
    pub lane: LaneId,
    /// Whether the receiving connection's socket has something to read, which is seldom.
    has_receiver_news: bool,
    /// The latest of its updates of our GPU memory, or of the writes that are ordered with those, unless that is known to have been made.
    last_update: Option<(SharedCopier, u32)>,
    /// Whether batches have carried GPU data.
    has_gpu_work: bool,
    /// Dropped after the connections.
    batches: Batches,
}

impl PeerConnections {
    pub fn new(pair: Pair, poller: &Poller) -> Result<Self> {
        // A flush waits for the target's own count of what has landed.
        pair.sending.leave_confirmation_to_user();
        pair.sending.watch(poller, 2 * pair.rank)?;
        pair.receiving.watch(poller, 2 * pair.rank + 1)?;
        Ok(Self {
            lane: pair.sending.lane(),
            pair,
            has_receiver_news: true,
            last_update: None,
            has_gpu_work: false,
            batches: Batches::new(),
        })
    }

    /// The caller has GPU copies to start from now on, and so leaves long batches to the threads.
    fn note_gpu_work(&mut self) {
        if !std::mem::replace(&mut self.has_gpu_work, true) {
            self.pair.sending.note_gpu_work();
            self.pair.receiving.note_gpu_work();
        }
    }

    /// Whether a write by this copier, or else by the CPU, would come after the member's updates. Each copier keeps only its own
    /// in order.
    fn may_follow_on(&mut self, copier: Option<&SharedCopier>) -> Result<bool> {
        if let Some((earlier, id)) = &self.last_update
            && copier != Some(earlier)
        {
            if !earlier.is_updated(*id)? {
                return Ok(false);
            }
            self.last_update = None;
        }
        Ok(true)
    }

    /// Waits for the member's updates of our GPU memory that have been started.
    pub fn drain_updates(&mut self) {
        if let Some((copier, id)) = self.last_update.take() {
            copier.drain_update(id);
        }
    }

    /// Fails the connections. Nothing is read from our memory for the member afterwards, and nothing of its lands
    /// there.
    pub fn abort(mut self, error: &Error) {
        self.pair.abort(error);
        self.drain_updates();
    }
}

pub struct Links {
    /// By rank. `None` for one that has left, after a failure, and for ourselves until we relay to ourselves.
    pub peers: Vec<Option<PeerConnections>>,
    pub local: LocalMemoryTable,
}

impl Links {
    /// Takes a token from the poller, and returns its member's rank.
    pub fn note_arrival(&mut self, token: usize) -> usize {
        if let Some(peer) = &mut self.peers[token / 2] {
            peer.has_receiver_news |= token % 2 == 1;
        }
        token / 2
    }
}

impl GroupNetwork for Links {
    type Error = Error;
    type Link<'a> = OpenLink<'a>;

    #[inline]
    fn link(&mut self, rank: usize) -> Result<OpenLink<'_>> {
        let peer = self.peers[rank].as_mut().ok_or(CoreError::Left(rank))?;
        Ok(OpenLink { peer, local: &mut self.local })
    }

    fn close(&mut self, rank: usize) {
        if let Some(peer) = self.peers[rank].take() {
            peer.abort(&CoreError::Left(rank).into());
        }
        self.local.bounce.abandon(rank);
        while let Some(buffer) = self.local.buffers.find(|buffer| buffer.rank == rank) {
            self.local.release(buffer);
        }
    }
}

/// The connections to one member, with the memory that they may use.
pub struct OpenLink<'a> {
    peer: &'a mut PeerConnections,
    local: &'a mut LocalMemoryTable,
}

impl MemberLink<Error> for OpenLink<'_> {
    fn tell(&mut self, message: GroupMessage) {
        self.peer.pair.receiving.tell(UserMessage::Group(message));
    }

    fn next_message(&mut self) -> Result<Option<GroupMessage>> {
        let Pair { sending, receiving, .. } = &self.peer.pair;
        let is_misplaced =
            std::mem::take(&mut self.peer.has_receiver_news) && receiving.next_message().is_some();
        match sending.next_message() {
            Some(UserMessage::Group(message)) if !is_misplaced => Ok(Some(message)),
            None if !is_misplaced => Ok(None),
            _ => Err(CoreError::Protocol("a message that no group sends there").into()),
        }
    }

    fn settle(&mut self) -> Result<Settling> {
        match (self.peer.pair.sending.settle()?, self.peer.pair.receiving.settle()?) {
            (Settling::InGrace, _) | (_, Settling::InGrace) => Ok(Settling::InGrace),
            (Settling::Settled, receiving) => Ok(receiving),
            (sending, _) => Ok(sending),
        }
    }

    fn export(&mut self, region: RegionKey) -> Result<()> {
        self.local.regions.get(&region).map_or(Ok(()), |region| self.peer.pair.receiving.export(region))
    }
}

impl RelayTx for OpenLink<'_> {
    type Error = Error;

    fn batch(&mut self, index: usize) -> &mut [u8] {
        // SAFETY: the outbox asks only for the batch that is not being sent, and only under the group's lock.
        unsafe { self.peer.batches.bytes(index) }
    }

    fn is_loadable(&self, source: BufferKey) -> bool {
        let longest = longest_in_batch(self.peer.lane, MemoryKind::Gpu);
        self.local
            .buffers
            .get(source)
            .is_some_and(|buffer| buffer.gpu.is_some() && buffer.span.len <= longest)
    }

    fn load(&mut self, source: BufferKey) -> Result<Option<u32>> {
        let Some(BufferRef { rank, span, gpu: Some(gpu), .. }) = self.local.buffers.get(source) else {
            return Err(NO_BUFFER.into());
        };
        self.peer.note_gpu_work();
        // SAFETY: `Relay::put_from` is promised the source until it has been released, or the group has failed and drained the
        // slots.
        unsafe { self.local.bounce.start(*rank, (*span, gpu), None) }
    }

    fn finish_load(&mut self, id: u32, index: usize, part: Range<usize>) -> Result<bool> {
        // SAFETY: the outbox loads only into the batch that is not being sent, and only under the group's lock.
        self.local.bounce.finish(id, &mut unsafe { self.peer.batches.bytes(index) }[part])
    }

    fn send_batch(&mut self, index: usize, len: usize) -> Result<Option<u32>> {
        // SAFETY: the batches outlive the connections.
        unsafe { self.peer.pair.sending.send_from(self.peer.batches.part(index, 0..len), None, 0) }
    }

    fn send(&mut self, source: BufferKey) -> Result<Option<u32>> {
        let BufferRef { span, gpu, .. } = self.local.buffers.get(source).ok_or(NO_BUFFER)?;
        // SAFETY: `Relay::put_from` is promised a put's source, and `windows::register` a reply's, until it has been
        // sent or the connections have failed. The table keeps `gpu` as long.
        unsafe { self.peer.pair.sending.send_from(*span, gpu.as_deref(), 0) }
    }

    fn is_sent(&mut self, id: u32) -> Result<bool> {
        self.peer.pair.sending.test(id)
    }

    fn release(&mut self, source: BufferKey) {
        self.local.release(source);
    }

    fn reply_from(&mut self, region: RegionKey, place: Span) -> Result<Option<BufferKey>> {
        let Some((region, span)) = self.local.locate_prepared(region, place)? else { return Ok(None) };
        let buffer = BufferRef {
            is_reply: true,
            ..BufferRef::new(self.peer.pair.rank, span, region.share_gpu_access())
        };
        self.local.add_buffer(buffer).map(Some)
    }
}

impl OpenLink<'_> {
    /// Starts to change a signal's word, behind the peer's earlier updates. `None` means "not yet".
    fn update(&mut self, region: RegionKey, signal: Signal, effect: Effect) -> Result<Option<u32>> {
        let Some((found, word)) = self.local.locate_prepared(region, word_of(signal))? else {
            return Ok(None);
        };
        let on_gpu = found.gpu_access().map(|access| access.resolve(word));
        if !self.peer.may_follow_on(on_gpu.map(|(copier, _)| copier))? {
            return Ok(None);
        }
        let Some((copier, address)) = on_gpu else {
            if effect == Effect::Store {
                return Err(NO_GPU_MEMORY.into());
            }
            self.local.doorbell.signal(self.host_word(region, signal)?, signal.value, effect);
            return Ok(Some(0));
        };
        if !address.is_multiple_of(SIGNAL_BYTES) {
            return Err(UNALIGNED.into());
        }
        // SAFETY: the word lies in a region, whose end waits for each peer's last update, as the link's end does.
        let id = unsafe { copier.update(Update { word: address, value: signal.value, effect }) }?;
        if let Some(id) = id {
            self.peer.last_update = Some((copier.clone(), id));
        }
        Ok(id)
    }

    /// The signal must lie in host memory.
    fn host_word(&self, region: RegionKey, signal: Signal) -> Result<&AtomicU64> {
        let word = self.local.in_host(region, word_of(signal))?.cast::<u64>();
        if !word.is_aligned() {
            return Err(UNALIGNED.into());
        }
        // SAFETY: the word lies in a region that is registered, and stays so while we hold the group's lock.
        Ok(unsafe { AtomicU64::from_ptr(word) })
    }
}

impl RelayRx for OpenLink<'_> {
    type Error = Error;

    fn receive_batch(&mut self) -> Result<Option<u32>> {
        // SAFETY: the batches outlive the connections.
        unsafe {
            self.peer.pair.receiving.receive_into(None, self.peer.batches.part(ARRIVING, 0..BATCH_BYTES), 0)
        }
    }

    fn batch(&self) -> &[u8] {
        // SAFETY: the inbox reads it only while no receive is open in it.
        unsafe {
            slice::from_raw_parts(self.peer.batches.part(ARRIVING, 0..0).base as *const u8, BATCH_BYTES)
        }
    }

    fn receive(&mut self, region: RegionKey, place: Span) -> Result<Option<u32>> {
        let Some((region, span)) = self.local.locate_prepared(region, place)? else { return Ok(None) };
        // SAFETY: `windows::register` is promised the memory until the region is revoked, which ends this receive.
        unsafe { self.peer.pair.receiving.receive_into(Some(region), span, 0) }
    }

    fn received(&mut self, id: u32) -> Result<Option<u64>> {
        Ok(self.peer.pair.receiving.test(id)?.map(|sizes| sizes[0]))
    }

    fn write(&self, region: RegionKey, offset: u64, bytes: &[u8]) -> Result<()> {
        let to = self.local.in_host(region, Span { base: offset, len: bytes.len() as u64 })?;
        let stores = Stores::Racing(CopyRange::Destination);
        // SAFETY: the range lies in a region that is registered, and stays so while we hold the group's lock.
        unsafe { HostCopy { to, from: bytes.as_ptr(), len: bytes.len(), stores }.run() };
        Ok(())
    }

    fn write_on_gpu(
        &mut self,
        region: RegionKey,
        offset: u64,
        part: Range<usize>,
    ) -> Result<Option<GpuWrite>> {
        let place = Span { base: offset, len: part.len() as u64 };
        let Some((found, span)) = self.local.locate_prepared(region, place)? else { return Ok(None) };
        let gpu = found.share_gpu_access().filter(|_| span.len > 0).ok_or(NO_GPU_MEMORY)?;
        let (copier, rank) = (gpu.resolve(span).0, self.peer.pair.rank);
        if !self.peer.may_follow_on(Some(copier))? {
            return Ok(None);
        }
        self.peer.note_gpu_work();
        // SAFETY: the inbox reads its batch only while no receive is open in it. The span lies in a region, whose end drains
        // the slots, as the link's end does.
        let started = unsafe {
            self.local.bounce.start(rank, (span, &gpu), Some(&self.peer.batches.bytes(ARRIVING)[part]))
        };
        let Some(id) = started? else { return Ok(None) };
        let ticket = self.local.bounce.ticket_among_updates(id);
        if let Some(ticket) = ticket {
            self.peer.last_update = Some((copier.clone(), ticket));
        }
        Ok(Some(GpuWrite { id, is_ordered: ticket.is_some() }))
    }

    fn is_written(&mut self, id: u32) -> Result<bool> {
        let ticket = self.local.bounce.ticket_among_updates(id);
        let is_written = self.local.bounce.finish(id, &mut [])?;
        // Tickets wrap, so one that is done must not be kept.
        if let Some((copier, last)) = &self.peer.last_update
            && is_written
            && ticket == Some(*last)
            && copier.is_updated(*last)?
        {
            self.peer.last_update = None;
        }
        Ok(is_written)
    }

    fn signal(&self, region: RegionKey, signal: Signal) -> Result<()> {
        self.local.doorbell.signal(self.host_word(region, signal)?, signal.value, Effect::Store);
        Ok(())
    }

    fn add(&mut self, region: RegionKey, signal: Signal) -> Result<Option<u32>> {
        // A member that has ended its signals is not waiting for this one. NCCL ends them without a barrier.
        if !self.local.regions.contains_key(&region) {
            return Ok(Some(0));
        }
        self.update(region, signal, Effect::Add)
    }

    fn store_on_gpu(&mut self, region: RegionKey, signal: Signal) -> Result<Option<u32>> {
        self.update(region, signal, Effect::Store)
    }

    fn is_added(&mut self, region: RegionKey, id: u32) -> Result<bool> {
        let Some(region) = self.local.regions.get(&region) else { return Ok(true) };
        let is_added =
            region.gpu_access().map_or(Ok(true), |gpu| gpu.resolve(region.span()).0.is_updated(id))?;
        // Tickets wrap, so one that is done must not be kept.
        self.peer
            .last_update
            .take_if(|(_, last)| is_added && *last == id && region.kind() == MemoryKind::Gpu);
        Ok(is_added)
    }

    fn receive_reply(&mut self, destination: BufferKey) -> Result<Option<u32>> {
        let BufferRef { span, gpu, .. } = self.local.buffers.get(destination).ok_or(NO_BUFFER)?;
        // SAFETY: `Relay::get` is promised the destination until it has been filled or the connections have failed.
        unsafe { self.peer.pair.receiving.receive_to(*span, gpu.as_deref()) }
    }

    fn release_destination(&mut self, destination: BufferKey) {
        self.local.release(destination);
    }
}
