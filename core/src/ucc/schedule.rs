//! The order in which the blocks of exchanges travel between one pair of members.
//!
//! Every member posts the same exchanges in the same order, and they finish in that order.

use core::marker::PhantomData;

use heapless::Deque;

use crate::Error;
use crate::base::fifo::Fifo;
use crate::memory::region::{MemoryKind, Span};
use crate::put::ring::MAX_INLINE;
use crate::ucc::exchange::BlockLayout;

/// Exchanges that are under way with one peer. Later ones wait their turn.
const DEPTH: usize = 32;
/// How often a short block is looked for inline before its receive is posted. It may never come that way.
const INLINE_LOOKS: u32 = 32;
/// How often it is looked for before its exchange is queued. These looks follow each other directly, and together take
/// about as long as queueing it and coming back would.
const LOOKS_AT_ONCE: u32 = 64;

/// Memory that is registered at its first use and stays so.
#[derive(Clone, Copy, Debug, Default)]
pub struct MappedRange {
    /// The caller's name for it, which no other mapping of any member may have.
    pub id: u64,
    /// Its addresses.
    pub span: Span,
}

/// What is known about one buffer of an exchange.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExchangeMemory {
    /// Where it lives.
    pub kind: MemoryKind,
    /// The mapping around it. A target must have one.
    pub mapping: Option<MappedRange>,
}

/// One member's part in an exchange.
#[derive(Clone, Copy, Debug, Default)]
pub struct Exchange {
    /// Tells it from other exchanges. Every member has the same, so that posts in different orders are noticed.
    pub tag: i32,
    /// The blocks.
    pub layout: BlockLayout,
    /// The memory that is read.
    pub source: ExchangeMemory,
    /// The memory that is written.
    pub target: ExchangeMemory,
}

impl Exchange {
    /// Whether it reads or writes the mapping with this id.
    pub fn uses(&self, mapping: u64) -> bool {
        [self.source, self.target]
            .iter()
            .any(|memory| memory.mapping.is_some_and(|around| around.id == mapping))
    }

    /// Whether its blocks are in host memory, and short enough to travel inline.
    #[inline]
    pub fn is_short_on_host(&self) -> bool {
        self.layout.block <= MAX_INLINE as u64
            && (self.source.kind, self.target.kind) == (MemoryKind::Host, MemoryKind::Host)
    }
}

/// The exchanges that have not finished, numbered from the first that was ever posted.
pub struct Backlog<T, Q> {
    finished: u64,
    open: Q,
    items: PhantomData<T>,
}

impl<T, Q: Default> Default for Backlog<T, Q> {
    fn default() -> Self {
        Self { finished: 0, open: Q::default(), items: PhantomData }
    }
}

impl<T, Q: Fifo<T>> Backlog<T, Q> {
    pub fn push(&mut self, item: T) -> Result<(), Error> {
        self.open.push(item).map_err(|_| Error::Full("queue of exchanges"))
    }

    #[inline]
    pub fn get(&self, number: u64) -> Option<&T> {
        self.open.get(number.checked_sub(self.finished)? as usize)
    }

    pub fn finished(&self) -> u64 {
        self.finished
    }

    pub fn posted(&self) -> u64 {
        self.finished + self.open.count() as u64
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open.count() == 0
    }

    /// Counts an exchange that has finished without being queued. The backlog must be empty.
    #[inline]
    pub fn skip(&mut self) {
        self.finished += 1;
    }

    pub fn finish_up_to(&mut self, count: u64) {
        while self.finished < count && self.open.pop().is_some() {
            self.finished += 1;
        }
    }
}

/// What a [`PeerSchedule`] needs from the connections to its peer. `None` and false mean "not yet".
pub trait BlockLink<T> {
    type Error: From<Error>;

    /// Sends the peer's block inside a record.
    fn send_inline(&mut self, exchange: &T) -> Result<bool, Self::Error>;
    /// Starts to send the peer's block, and returns the send's id.
    fn send(&mut self, exchange: &T) -> Result<Option<u32>, Self::Error>;
    fn is_sent(&mut self, id: u32) -> Result<bool, Self::Error>;
    /// Lands the peer's block if it comes inline within so many looks, and returns its length.
    fn receive_inline(&mut self, exchange: &T, looks: u32) -> Result<Option<u64>, Self::Error>;
    /// Posts the receive of the peer's block, and returns its id.
    fn receive(&mut self, exchange: &T) -> Result<Option<u32>, Self::Error>;
    /// The length of a block that has landed.
    fn received(&mut self, id: u32) -> Result<Option<u64>, Self::Error>;
}

/// How far the exchanges have come with one peer.
pub struct PeerSchedule {
    /// Exchanges whose send is done. The open sends follow them.
    sent: u64,
    open_sends: Deque<u32, DEPTH>,
    /// Exchanges whose receive is done. The open receives, with their sizes, follow them.
    received: u64,
    open_receives: Deque<(u32, u64), DEPTH>,
    takes_inline: bool,
    /// Looks for the next block that have found nothing.
    misses: u32,
}

impl PeerSchedule {
    pub fn new(takes_inline: bool) -> Self {
        let (open_sends, open_receives) = (Deque::new(), Deque::new());
        Self { sent: 0, open_sends, received: 0, open_receives, takes_inline, misses: 0 }
    }

    /// How many exchanges have sent their block and have the peer's.
    #[inline]
    pub fn finished(&self) -> u64 {
        self.sent.min(self.received)
    }

    /// Tries to send the block of a [short](Exchange::is_short_on_host) exchange that is not in the backlog yet, and
    /// before which all have finished. False leaves that to the other steps.
    #[inline]
    pub fn send_at_once<T, L: BlockLink<T>>(&mut self, link: &mut L, item: &T) -> Result<bool, L::Error> {
        let is_sent = self.takes_inline && link.send_inline(item)?;
        self.sent += u64::from(is_sent);
        Ok(is_sent)
    }

    /// Tries to take the peer's block of an exchange that [`Self::send_at_once`] has sent. False leaves that to the
    /// other steps.
    #[inline]
    pub fn receive_at_once<T: AsRef<Exchange>, L: BlockLink<T>>(
        &mut self,
        link: &mut L,
        item: &T,
    ) -> Result<bool, L::Error> {
        let Some(len) = link.receive_inline(item, LOOKS_AT_ONCE)? else { return Ok(false) };
        self.count_received(len, item.as_ref().layout.block)?;
        Ok(true)
    }

    /// Sends the short blocks that are next, which need nothing from the peer.
    #[inline]
    pub fn send_short<T: AsRef<Exchange>, L: BlockLink<T>>(
        &mut self,
        link: &mut L,
        backlog: &Backlog<T, impl Fifo<T>>,
    ) -> Result<(), L::Error> {
        while self.open_sends.is_empty()
            && let Some(item) = backlog.get(self.sent)
            && self.is_short(item.as_ref())
            && item.as_ref().source.kind == MemoryKind::Host
            && link.send_inline(item)?
        {
            self.sent += 1;
        }
        Ok(())
    }

    /// Takes the blocks that have come inline, and tells the peer where the others go.
    #[inline]
    pub fn post_receives<T: AsRef<Exchange>, L: BlockLink<T>>(
        &mut self,
        link: &mut L,
        backlog: &Backlog<T, impl Fifo<T>>,
    ) -> Result<(), L::Error> {
        while !self.open_receives.is_full()
            && let Some(item) = backlog.get(self.received + self.open_receives.len() as u64)
            && self.start_receive(link, item)?
        {
            self.misses = 0;
        }
        Ok(())
    }

    /// Moves blocks out.
    #[inline]
    pub fn send<T, L: BlockLink<T>>(
        &mut self,
        link: &mut L,
        backlog: &Backlog<T, impl Fifo<T>>,
    ) -> Result<(), L::Error> {
        while !self.open_sends.is_full()
            && let Some(item) = backlog.get(self.sent + self.open_sends.len() as u64)
            && let Some(id) = link.send(item)?
        {
            let _ = self.open_sends.push_back(id);
        }
        while let Some(&id) = self.open_sends.front()
            && link.is_sent(id)?
        {
            self.open_sends.pop_front();
            self.sent += 1;
        }
        Ok(())
    }

    /// Moves blocks in.
    #[inline]
    pub fn receive<T, L: BlockLink<T>>(&mut self, link: &mut L) -> Result<(), L::Error> {
        while let Some(&(id, expected)) = self.open_receives.front()
            && let Some(len) = link.received(id)?
        {
            self.open_receives.pop_front();
            self.count_received(len, expected)?;
        }
        Ok(())
    }

    fn is_short(&self, exchange: &Exchange) -> bool {
        self.takes_inline && exchange.layout.block <= MAX_INLINE as u64
    }

    /// Takes the next block, or posts its receive. False means "not yet".
    #[inline]
    fn start_receive<T: AsRef<Exchange>, L: BlockLink<T>>(
        &mut self,
        link: &mut L,
        item: &T,
    ) -> Result<bool, L::Error> {
        let exchange = item.as_ref();
        if self.is_short(exchange) && self.open_receives.is_empty() {
            if let Some(len) = link.receive_inline(item, 1)? {
                self.count_received(len, exchange.layout.block)?;
                return Ok(true);
            }
            // A rank with GPU buffers most likely has peers with such sources, which do not send inline.
            if self.misses < INLINE_LOOKS && exchange.target.kind == MemoryKind::Host {
                self.misses += 1;
                return Ok(false);
            }
        }
        let id = link.receive(item)?;
        Ok(id.is_some_and(|id| self.open_receives.push_back((id, exchange.layout.block)).is_ok()))
    }

    fn count_received(&mut self, sent: u64, expected: u64) -> Result<(), Error> {
        if sent != expected {
            return Err(Error::UnequalBlocks { sent, expected });
        }
        self.received += 1;
        Ok(())
    }
}
