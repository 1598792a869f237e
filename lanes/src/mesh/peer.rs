//! The blocks that go to one other member, and come from it.

use std::collections::BTreeMap;
use std::slice;

use heapless::Deque;
use putlane_core::greeting::Note;
use putlane_core::put::MAX_INLINE;
use putlane_core::region::{MemoryKind, Span};
use putlane_core::table::Key;

use super::{Backlog, Exchange, Memory};
use crate::{Error, ErrorKind, Message, ReceiveConnection, Result, SendConnection};

/// Exchanges that are under way with one peer. Later ones wait their turn.
pub const DEPTH: usize = 32;

/// How often a short block is looked for inline before its receive is posted. It may never come that way.
const PATIENCE: u32 = 32;

/// The registrations on one connection, by mapping and by whether it was used as GPU memory.
#[derive(Default)]
struct Regions(BTreeMap<(u64, bool), Key>);

impl Regions {
    /// `None` for memory without a mapping.
    fn key(&mut self, memory: Memory, register: impl FnOnce(Span) -> Result<Key>) -> Result<Option<Key>> {
        let Some(mapping) = memory.mapping else { return Ok(None) };
        let name = (mapping.id, memory.kind == MemoryKind::Gpu);
        if let Some(&key) = self.0.get(&name) {
            return Ok(Some(key));
        }
        Ok(Some(*self.0.entry(name).or_insert(register(mapping.span)?)))
    }

    fn remove(&mut self, mapping: u64) -> impl Iterator<Item = Key> {
        [false, true].into_iter().filter_map(move |is_gpu| self.0.remove(&(mapping, is_gpu)))
    }
}

struct OpenSend {
    id: u32,
    /// The registration of a source without a mapping.
    temporary: Option<Key>,
}

pub struct Peer {
    pub rank: usize,
    sending: SendConnection,
    sources: Regions,
    /// Exchanges whose send is done. The open sends follow them.
    sent: u64,
    open_sends: Deque<OpenSend, DEPTH>,
    /// The temporary registration of the next send, while that waits for its receive.
    next_temporary: Option<Key>,
    receiving: ReceiveConnection,
    targets: Regions,
    /// Exchanges whose receive is done. The open receives, with their sizes, follow them.
    received: u64,
    open_receives: Deque<(u32, u64), DEPTH>,
    takes_inline: bool,
    /// Looks for the next block that have found nothing.
    misses: u32,
}

impl Peer {
    pub fn new(rank: usize, sending: SendConnection, receiving: ReceiveConnection) -> Self {
        Self {
            rank,
            sending,
            sources: Regions::default(),
            sent: 0,
            open_sends: Deque::new(),
            next_temporary: None,
            takes_inline: receiving.takes_inline(),
            misses: 0,
            receiving,
            targets: Regions::default(),
            received: 0,
            open_receives: Deque::new(),
        }
    }

    pub fn into_connections(self) -> (SendConnection, ReceiveConnection) {
        (self.sending, self.receiving)
    }

    /// The quick steps that the peer may be waiting for: short blocks, and the places for its own.
    pub fn announce(&mut self, backlog: &Backlog) -> Result<()> {
        while let Some(exchange) = backlog.get(self.sent)
            && self.send_inline(exchange)?
        {
            self.sent += 1;
        }
        while !self.open_receives.is_full()
            && let Some(exchange) = backlog.get(self.received + self.open_receives.len() as u64)
            && self.start_receive(exchange)?
        {
            self.misses = 0;
        }
        Ok(())
    }

    /// Moves blocks out, and returns how many exchanges have sent theirs.
    pub fn send(&mut self, backlog: &Backlog) -> Result<u64> {
        while !self.open_sends.is_full()
            && let Some(exchange) = backlog.get(self.sent + self.open_sends.len() as u64)
            && let Some(send) = self.start_send(exchange)?
        {
            let _ = self.open_sends.push_back(send);
        }
        while let Some(send) = self.open_sends.front()
            && self.sending.test(send.id)?
        {
            send.temporary.map(|region| self.sending.deregister(region)).transpose()?;
            self.open_sends.pop_front();
            self.sent += 1;
        }
        Ok(self.sent)
    }

    /// Moves blocks in, and returns how many exchanges have theirs.
    pub fn receive(&mut self) -> Result<u64> {
        while let Some(&(id, expected)) = self.open_receives.front()
            && let Some(sizes) = self.receiving.test(id)?
        {
            self.open_receives.pop_front();
            self.count_received(sizes[0], expected)?;
        }
        Ok(self.received)
    }

    fn count_received(&mut self, len: u64, expected: u64) -> Result<()> {
        if len != expected {
            let reason = format!("it sent {len} bytes where this rank expects {expected}");
            return Err(Error::new(ErrorKind::Usage, reason));
        }
        self.received += 1;
        Ok(())
    }

    /// True if the mapping had been registered.
    pub fn unmap(&mut self, mapping: u64) -> bool {
        let sources = self.sources.remove(mapping).map(|region| self.sending.deregister(region));
        let targets = self.targets.remove(mapping).map(|region| self.receiving.deregister(region));
        sources.chain(targets).flatten().count() > 0
    }

    pub fn tell(&self, note: Note) {
        self.sending.tell(note);
    }

    pub fn next_note(&self) -> Option<Note> {
        self.receiving.next_note()
    }

    pub fn close_revoked_imports(&self) {
        // A member that has left matters only to an exchange, which finds that out by itself.
        let _ = self.sending.check_peer();
    }

    pub fn abort(self, error: &Error) {
        self.sending.abort(error);
        self.receiving.abort(error);
    }

    pub fn blame(&self, error: Error) -> Error {
        error.during(format_args!("exchanging with rank {}", self.rank))
    }

    fn send_inline(&mut self, exchange: &Exchange) -> Result<bool> {
        let Span { base, len } = exchange.layout.to(self.rank);
        let is_next = self.open_sends.is_empty() && self.next_temporary.is_none();
        if !is_next || len > MAX_INLINE as u64 || exchange.source.kind != MemoryKind::Host {
            return Ok(false);
        }
        // SAFETY: promised to `Mesh::post`.
        let block = unsafe { slice::from_raw_parts(base as *const u8, len as usize) };
        self.sending.send_inline(block, exchange.tag)
    }

    fn start_send(&mut self, exchange: &Exchange) -> Result<Option<OpenSend>> {
        let span = exchange.layout.to(self.rank);
        // SAFETY: promised to `Mesh::post`. Only the exchange's own blocks of a mapping are ever touched.
        let register = |span| unsafe { self.sending.register(span, exchange.source.kind) };
        let region = match self.sources.key(exchange.source, register)?.or(self.next_temporary) {
            Some(region) => region,
            None => *self.next_temporary.insert(register(span)?),
        };
        let id = self.sending.send_in_order(&Message { span, region, tag: exchange.tag })?;
        Ok(id.map(|id| OpenSend { id, temporary: self.next_temporary.take() }))
    }

    /// Takes the next block, or posts its receive. False means "not yet".
    fn start_receive(&mut self, exchange: &Exchange) -> Result<bool> {
        // SAFETY: as in `start_send`.
        let register = |span| unsafe { self.receiving.register(span, exchange.target.kind) };
        let region = self.targets.key(exchange.target, register)?;
        let region = region.ok_or(putlane_core::Error::Invalid("the destination is not mapped"))?;
        let message = Message { span: exchange.layout.from(self.rank), region, tag: exchange.tag };
        let block = message.span.len;
        if self.takes_inline && block <= MAX_INLINE as u64 && self.open_receives.is_empty() {
            if let Some(len) = self.receiving.receive_inline(&message)? {
                return self.count_received(len, block).map(|()| true);
            }
            // A rank with GPU buffers most likely has peers with such sources, which do not send inline.
            if self.misses < PATIENCE && exchange.target.kind == MemoryKind::Host {
                self.misses += 1;
                return Ok(false);
            }
        }
        let id = self.receiving.receive(&[message], false)?;
        Ok(id.is_some_and(|id| self.open_receives.push_back((id, block)).is_ok()))
    }
}
