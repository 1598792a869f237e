//! The connections to the other members, as the core's group uses them.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::{ptr, slice};

use putlane_core::Error as CoreError;
use putlane_core::base::table::Key;
use putlane_core::group::rma::{BATCH_BYTES, Effect, RelayRx, RelayTx, SIGNAL_BYTES, Signal, Update};
use putlane_core::group::{Link, Message, Network, Settling};
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::cuda::SharedCopier;
use putlane_platform::host::{End, HostCopy, Stores};
use putlane_platform::os::poller::Poller;
use putlane_platform::{Error, Result};

use super::local::{Loan, Local};
use super::streams::Streams;
use crate::connection::UserMessage;
use crate::join::Pair;

/// Batches 0 and 1 leave, and this one arrives.
const ARRIVING: usize = 2;
const NO_LOAN: CoreError = CoreError::Stale("memory of a transfer");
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
    /// The latest of its updates of our GPU memory, unless that is known to have been made.
    last_update: Option<(SharedCopier, u32)>,
    /// Dropped after the connections.
    batches: Batches,
}

impl Peer {
    pub fn new(pair: Pair, poller: &Poller) -> Result<Self> {
        pair.sending.0.watch(poller, 2 * pair.rank)?;
        pair.receiving.0.watch(poller, 2 * pair.rank + 1)?;
        Ok(Self { pair, has_receiver_news: true, last_update: None, batches: Batches::new() })
    }

    /// Waits for those of its updates that have been started.
    pub fn drain_updates(&mut self) {
        if let Some((copier, id)) = self.last_update.take() {
            copier.drain_update(id);
        }
    }

    /// Nothing is read from our memory for it afterwards, and nothing of its lands there.
    pub fn abort(mut self, error: &Error) {
        self.pair.abort(error);
        self.drain_updates();
    }
}

pub struct Links {
    /// By rank. `None` for one that has left, after a failure, and for ourselves until we relay to ourselves.
    pub peers: Vec<Option<Peer>>,
    pub local: Local,
    pub streams: Streams,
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
        let peer = self.peers[rank].as_mut().ok_or(CoreError::Left(rank))?;
        Ok(PeerLink { peer, local: &mut self.local, streams: &mut self.streams })
    }

    fn close(&mut self, rank: usize) {
        if let Some(peer) = self.peers[rank].take() {
            peer.abort(&CoreError::Left(rank).into());
        }
        while let Some(loan) = self.local.loans.find(|loan| loan.rank == rank) {
            self.local.end_loan(loan);
        }
    }
}

pub struct PeerLink<'a> {
    peer: &'a mut Peer,
    local: &'a mut Local,
    streams: &'a mut Streams,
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

    fn drain_copies(&mut self) {
        self.streams.drain();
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
        let Loan { span, gpu, .. } = self.local.loans.get(*source).ok_or(NO_LOAN)?;
        // SAFETY: promised to the put, or when the region was mapped. The loan is kept until it is released, or the connections have failed.
        unsafe { self.peer.pair.sending.send_from(*span, gpu.as_deref(), 0) }
    }

    fn is_sent(&mut self, id: u32) -> Result<bool> {
        self.peer.pair.sending.test(id)
    }

    fn release(&mut self, source: Key) -> Result<()> {
        self.local.end_loan(source);
        Ok(())
    }

    fn lend(&mut self, region: u64, place: Span) -> Result<Option<Key>> {
        let Some((region, span)) = self.local.locate_prepared(region, place)? else { return Ok(None) };
        let loan = Loan { is_reply: true, ..Loan::new(self.peer.pair.rank, span, region.share_gpu_access()) };
        self.local.lend(loan).map(Some)
    }
}

impl PeerLink<'_> {
    /// Starts to change a signal's word, behind the peer's earlier updates. `None` means "not yet".
    fn update(&mut self, region: u64, signal: Signal, effect: Effect) -> Result<Option<u32>> {
        let Some((found, word)) = self.local.locate_prepared(region, signal.place())? else {
            return Ok(None);
        };
        let on_gpu = found.gpu_access().map(|access| access.resolve(word));
        // Each copier keeps only its own updates in order.
        if let Some((earlier, id)) = &self.peer.last_update
            && on_gpu.is_none_or(|(copier, _)| copier != earlier)
        {
            if !earlier.is_updated(*id)? {
                return Ok(None);
            }
            self.peer.last_update = None;
        }
        let Some((copier, address)) = on_gpu else {
            if effect == Effect::Store {
                return Err(CoreError::Protocol("it took host memory for GPU memory").into());
            }
            self.local.doorbell.add(self.host_word(region, signal)?, signal.value);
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
    fn host_word(&self, region: u64, signal: Signal) -> Result<&AtomicU64> {
        let word = self.local.in_host(region, signal.place())?.cast::<u64>();
        if !word.is_aligned() {
            return Err(UNALIGNED.into());
        }
        // SAFETY: the word lies in a region that is registered, and stays so while we hold the group's lock.
        Ok(unsafe { AtomicU64::from_ptr(word) })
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
        let Some((region, span)) = self.local.locate_prepared(region, place)? else { return Ok(None) };
        // SAFETY: promised when it was mapped, and unmapping revokes the region.
        unsafe { self.peer.pair.receiving.receive_into(Some(region), span, 0) }
    }

    fn received(&mut self, id: u32) -> Result<Option<u64>> {
        Ok(self.peer.pair.receiving.test(id)?.map(|sizes| sizes[0]))
    }

    fn write(&self, region: u64, offset: u64, bytes: &[u8]) -> Result<()> {
        let to = self.local.in_host(region, Span { base: offset, len: bytes.len() as u64 })?;
        let stores = Stores::Racing(End::Destination);
        // SAFETY: the range lies in a region that is registered, and stays so while we hold the group's lock.
        unsafe { HostCopy { to, from: bytes.as_ptr(), len: bytes.len(), stores }.run() };
        Ok(())
    }

    fn signal(&self, region: u64, signal: Signal) -> Result<()> {
        self.local.doorbell.signal(self.host_word(region, signal)?, signal.value);
        Ok(())
    }

    fn add(&mut self, region: u64, signal: Signal) -> Result<Option<u32>> {
        // A member that has ended its signals is not waiting for this one. NCCL ends them without a barrier.
        if !self.local.regions.contains_key(&Key::from_bits(region)) {
            return Ok(Some(0));
        }
        self.update(region, signal, Effect::Add)
    }

    fn store_on_gpu(&mut self, region: u64, signal: Signal) -> Result<Option<u32>> {
        self.update(region, signal, Effect::Store)
    }

    fn is_added(&mut self, region: u64, id: u32) -> Result<bool> {
        let Some(region) = self.local.regions.get(&Key::from_bits(region)) else { return Ok(true) };
        let is_added =
            region.gpu_access().map_or(Ok(true), |gpu| gpu.resolve(region.span()).0.is_updated(id))?;
        // Tickets wrap, so one that is done must not be kept.
        self.peer
            .last_update
            .take_if(|(_, last)| is_added && *last == id && region.kind() == MemoryKind::Gpu);
        Ok(is_added)
    }

    fn receive_reply(&mut self, destination: u64) -> Result<Option<u32>> {
        let Loan { span, gpu, .. } = self.local.loans.get(Key::from_bits(destination)).ok_or(NO_LOAN)?;
        // SAFETY: promised to the get. The loan is kept until it has been filled, or the connections have failed.
        unsafe { self.peer.pair.receiving.receive_to(*span, gpu.as_deref()) }
    }

    fn release_destination(&mut self, destination: u64) {
        self.local.end_loan(Key::from_bits(destination));
    }
}
