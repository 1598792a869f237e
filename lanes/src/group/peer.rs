//! The connections to the other members, and the memory that they reach, as the core's group uses them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{ptr, slice};

use putlane_core::Error as CoreError;
use putlane_core::group::{Link, Message, Network, Settling};
use putlane_core::region::{MemoryKind, Span};
use putlane_core::rma::{BATCH_BYTES, RelayRx, RelayTx, SIGNAL_BYTES, Signal};
use putlane_core::table::Key;
use putlane_platform::os::poller::Poller;
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, ErrorKind, Result};

use super::doorbell::Doorbell;
use super::gates::Gate;
use super::gpu::PinnedWords;
use crate::connection::UserMessage;
use crate::join::Pair;
use crate::memory::{GpuAccess, Region};

/// Batches 0 and 1 leave, and this one arrives.
const ARRIVING: usize = 2;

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
}

impl Drop for Batches {
    fn drop(&mut self) {
        // SAFETY: it is the box that `new` leaked, and the connections are gone.
        drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(self.0 as *mut u8, Self::BYTES)) });
    }
}

/// Our group messages leave on the receiving connection, so that they stay in order with our exports and
/// revocations. The peer's therefore arrive on the sending one.
pub struct Peer {
    pub pair: Pair,
    /// Whether the receiving connection's socket has something to read, which is seldom.
    has_receiver_news: bool,
    /// Dropped after the connections.
    batches: Batches,
}

impl Peer {
    pub fn new(pair: Pair, poller: &Poller) -> Result<Self> {
        pair.sending.0.watch(poller, 2 * pair.rank)?;
        pair.receiving.0.watch(poller, 2 * pair.rank + 1)?;
        Ok(Self { pair, has_receiver_news: true, batches: Batches::new() })
    }
}

/// Memory of the caller's that a relayed put reads.
pub struct Source {
    pub span: Span,
    pub gpu: Option<Arc<GpuAccess>>,
    /// It opens once the memory has been sent.
    pub gate: Option<Gate>,
}

/// What all links share.
pub struct Local {
    /// The windows and maps of this member, by id.
    pub regions: HashMap<Key, Arc<Region>>,
    pub sources: GrowingTable<Source>,
    /// A region that a relayed put is waiting for. Preparing it is slow, and so left to the thread.
    pub unprepared: Option<Arc<Region>>,
    pub words: Option<Arc<PinnedWords>>,
    pub doorbell: Doorbell,
}

pub struct Links {
    /// By rank. `None` for ourselves, for one that has left, and after a failure.
    pub peers: Vec<Option<Peer>>,
    pub local: Local,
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

impl Network for Links {
    type Error = Error;
    type Source = Key;
    type Link<'a> = PeerLink<'a>;

    #[inline]
    fn link(&mut self, rank: usize) -> Result<PeerLink<'_>> {
        Ok(PeerLink { peer: self.peers[rank].as_mut().ok_or(CoreError::Left(rank))?, local: &mut self.local })
    }

    fn close(&mut self, rank: usize) {
        if let Some(peer) = self.peers[rank].take() {
            peer.pair.abort(&CoreError::Left(rank).into());
        }
    }
}

pub struct PeerLink<'a> {
    peer: &'a mut Peer,
    local: &'a mut Local,
}

impl Link<Error, Key> for PeerLink<'_> {
    fn tell(&mut self, message: Message) {
        self.peer.pair.receiving.0.tell(UserMessage::Group(message));
    }

    fn next_message(&mut self) -> Result<Option<Message>> {
        let Pair { sending, receiving, .. } = &self.peer.pair;
        let is_misplaced =
            std::mem::take(&mut self.peer.has_receiver_news) && receiving.0.next_message().is_some();
        match sending.0.next_message() {
            Some(UserMessage::Group(message)) if !is_misplaced => Ok(Some(message)),
            None if !is_misplaced => Ok(None),
            _ => Err(CoreError::Protocol("a message that no group sends there").into()),
        }
    }

    fn settle(&mut self) -> Result<Settling> {
        match (self.peer.pair.sending.0.settle()?, self.peer.pair.receiving.0.settle()?) {
            (Settling::InGrace, _) | (_, Settling::InGrace) => Ok(Settling::InGrace),
            (Settling::Settled, receiving) => Ok(receiving),
            (sending, _) => Ok(sending),
        }
    }

    fn export(&mut self, region: Key) -> Result<()> {
        self.local.regions.get(&region).map_or(Ok(()), |region| self.peer.pair.receiving.export(region))
    }
}

impl RelayTx for PeerLink<'_> {
    type Error = Error;
    type Source = Key;

    fn batch(&mut self, index: usize) -> &mut [u8] {
        // SAFETY: the outbox asks only for the batch that is not being sent, and only under the group's lock.
        unsafe { slice::from_raw_parts_mut(self.peer.batches.part(index, 0..0).base as *mut u8, BATCH_BYTES) }
    }

    fn send_part(&mut self, index: usize, part: Range<usize>) -> Result<Option<u32>> {
        // SAFETY: the batches outlive the connections.
        unsafe { self.peer.pair.sending.send_from(self.peer.batches.part(index, part), None, 0) }
    }

    fn send(&mut self, source: &Key) -> Result<Option<u32>> {
        let Source { span, gpu, .. } = self.local.sources.get(*source).ok_or(CoreError::Stale("source"))?;
        // SAFETY: promised to the put. The source is kept until it is released, or the connections have failed.
        unsafe { self.peer.pair.sending.send_from(*span, gpu.as_deref(), 0) }
    }

    fn is_sent(&mut self, id: u32) -> Result<bool> {
        self.peer.pair.sending.test(id)
    }

    fn release(&mut self, source: Key) -> Result<()> {
        if let Some(Source { gate: Some(gate), .. }) = self.local.sources.remove(source)
            && let Some(words) = &self.local.words
        {
            gate.open(words);
        }
        Ok(())
    }
}

impl PeerLink<'_> {
    /// A region, and the addresses of these offsets in it.
    fn locate(&self, region: u64, offsets: Span) -> Result<(&Arc<Region>, Span)> {
        let unmapped = || Error::new(ErrorKind::Usage, "it put into memory that has been unmapped");
        let region = self.local.regions.get(&Key::from_bits(region)).ok_or_else(unmapped)?;
        Span { base: 0, len: region.span().len }.offset_of(offsets)?;
        Ok((region, Span { base: region.span().base + offsets.base, len: offsets.len }))
    }

    fn in_host(&self, region: u64, offsets: Span) -> Result<*mut u8> {
        match self.locate(region, offsets)? {
            (region, span) if region.kind() == MemoryKind::Host => Ok(span.base as *mut u8),
            _ => Err(CoreError::Protocol("it took GPU memory for host memory").into()),
        }
    }
}

impl RelayRx for PeerLink<'_> {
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

    fn receive(&mut self, region: u64, place: Span) -> Result<Option<u32>> {
        let (region, span) = self.locate(region, place)?;
        if !region.is_prepared() {
            self.local.unprepared = Some(region.clone());
            return Ok(None);
        }
        // SAFETY: promised when it was mapped, and unmapping revokes the region.
        unsafe { self.peer.pair.receiving.receive_into(Some(region), span, 0) }
    }

    fn received(&mut self, id: u32) -> Result<Option<u64>> {
        Ok(self.peer.pair.receiving.test(id)?.map(|sizes| sizes[0]))
    }

    fn write(&self, region: u64, offset: u64, bytes: &[u8]) -> Result<()> {
        let to = self.in_host(region, Span { base: offset, len: bytes.len() as u64 })?;
        // SAFETY: the range lies in a region that is registered, and stays so while we hold the group's lock.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    fn signal(&self, region: u64, signal: Signal) -> Result<()> {
        let word = self.in_host(region, Span { base: signal.offset, len: SIGNAL_BYTES })?.cast::<u64>();
        if !word.is_aligned() {
            return Err(CoreError::Protocol("a signal that is not aligned").into());
        }
        // SAFETY: as in `write`.
        self.local.doorbell.signal(unsafe { AtomicU64::from_ptr(word) }, signal.value);
        Ok(())
    }
}
