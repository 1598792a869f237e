//! The receiving end: posts ready records, and copies staged pieces out.

use heapless::Deque;

use super::record::{Delivery, Inline, Placement, Ready};
use super::staging::{Cursor, PULLS_REFUSED};
use super::{PIECE_ALIGN, PostedBuffer, RingTerms, Transport};
use crate::Error;
use crate::put::posted::{Posted, Receives, Sizes, WINDOW};
use crate::put::ring::channel::{Channel, Record, advance};

/// Once one call has pulled this many bytes, it leaves the rest to the next.
const PULLED_AT_ONCE: u64 = 2 << 20;

/// What a [`Receiver`] needs from a lane.
pub trait ReceiveLane: Transport {
    /// A local buffer.
    type Sink: Copy;

    /// Starts to copy `len` bytes from `staged_at` in the staging ring to `offset` in the sink.
    /// `None` means "not yet".
    fn start(
        &mut self,
        staged_at: u32,
        len: u32,
        sink: &Self::Sink,
        offset: u64,
    ) -> Result<Option<Self::Ticket>, Self::Error>;

    /// Whether a copy has finished. A ticket is not polled again once it has.
    fn poll(&mut self, ticket: &mut Self::Ticket) -> Result<bool, Self::Error>;

    /// Whether a message that the sender has put straight into this sink counts only after [`Self::start_flush`].
    fn needs_flush(_sink: &Self::Sink) -> bool {
        false
    }

    /// Starts to make a message that was put straight into the sink visible to its reader. `None` means "not yet".
    fn start_flush(&mut self, _sink: &Self::Sink) -> Result<Option<Self::Ticket>, Self::Error> {
        Err(Error::Protocol("a message to flush on a lane that cannot").into())
    }

    /// Copies a message that came inline to the start of the sink, and waits for that.
    fn fill(&mut self, sink: &Self::Sink, message: &[u8]) -> Result<(), Self::Error>;

    /// Copies the next part of the `len` bytes at `address` in the sender, of which `done` are in the sink, and returns
    /// the part's length. A lane that keeps its parts short keeps every call of the receiver short.
    ///
    /// Zero means that the system has refused. The sender then stages this message, and nothing is pulled again.
    fn pull(&mut self, sink: &Self::Sink, address: u64, done: u64, len: u64) -> Result<u64, Self::Error>;
}

/// The bytes of a buffer that delivery records have covered, once there has been one.
type Delivered = Option<u64>;

/// A staged piece to copy out, or with no length a direct put to flush.
struct Unload<S> {
    receive: u32,
    sink: S,
    offset: u64,
    staged_at: u32,
    len: u32,
    /// The staging position that is free once it has been copied.
    frees: u32,
    ends_message: bool,
}

/// A message to copy out of the sender.
struct Pull<S> {
    receive: u32,
    index: usize,
    sink: S,
    address: u64,
    done: u64,
    len: u64,
}

/// Whether messages are still pulled.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pulls {
    Allowed,
    /// One has been refused. The credit that says so must cover all that came before it, so it waits for their copies.
    Draining,
    /// The next record must give this credit, with the mark.
    RefusedAt(u32),
    Refused,
}

/// Holds up to [`WINDOW`] receives and keeps up to `PIECES` copies in flight.
pub struct Receiver<L: ReceiveLane, const PIECES: usize> {
    channel: Channel,
    receives: Receives<L::Sink, Delivered>,
    retired_by_sender: u32,
    /// Set while a record that the sender needs may still be waiting on this side.
    unflushed: bool,
    /// A piece that the lane could not start yet. No record is read past it.
    waiting: Option<Unload<L::Sink>>,
    /// A message whose receive has not been posted yet. No record is read past it either.
    early: Option<Inline>,
    /// A message that is being pulled. No record is read past it either.
    pulling: Option<Pull<L::Sink>>,
    copying: Deque<(Unload<L::Sink>, L::Ticket), PIECES>,
    staged: Cursor,
    freed: u32,
    freed_reported: u32,
    /// The staging position after the latest pull, until the sender has been told of it.
    pulled: Option<u32>,
    pulls: Pulls,
}

impl<L: ReceiveLane, const PIECES: usize> Receiver<L, PIECES> {
    /// A receiver with nothing posted.
    pub fn new(terms: RingTerms) -> Self {
        let staged = Cursor::new(terms);
        Self {
            channel: Channel::new(terms.first_id),
            receives: Receives::new(terms.first_id),
            retired_by_sender: terms.first_id,
            unflushed: false,
            waiting: None,
            early: None,
            pulling: None,
            copying: Deque::new(),
            staged,
            freed: staged.position,
            freed_reported: staged.position,
            pulled: None,
            pulls: Pulls::Allowed,
        }
    }

    /// Posts a receive and returns its id, or drives progress and returns `None` if there is no room yet.
    ///
    /// A `silent` receive is done as soon as its ready record has left, and reports the posted sizes. It is
    /// only for buffers that the sender is known to write directly.
    pub fn post(
        &mut self,
        lane: &mut L,
        buffers: &[(L::Sink, PostedBuffer)],
        silent: bool,
    ) -> Result<Option<u32>, L::Error> {
        let id = self.receives.next_id;
        let has_room = self.receives.has_room(buffers.len())?
            && (id.wrapping_sub(self.retired_by_sender) as usize) < WINDOW;
        let ready = Ready { id, silent, targets: buffers.iter().map(|&(_, target)| target).collect() };
        if !has_room || !self.write(lane, ready.encode(&mut [0; Ready::MAX_WORDS])) {
            self.progress(lane)?;
            return Ok(None);
        }
        self.receives.post(buffers.iter().map(|&(sink, target)| (sink, target.tag, target.span.len)), silent);
        self.unflushed |= silent;
        Ok(Some(id))
    }

    /// Stands in for the next receive if its message has come inline, and returns that message's length.
    #[inline]
    pub fn take_inline(
        &mut self,
        lane: &mut L,
        sink: &L::Sink,
        size: u64,
        tag: i32,
    ) -> Result<Option<u64>, L::Error> {
        while self.read_record(lane)? && self.early.is_none() {}
        let Some(inline) = self.early else { return Ok(None) };
        let len = land(lane, inline, self.channel.received(), sink, size, tag)?;
        (self.early, self.receives.next_id) = (None, self.receives.next_id.wrapping_add(1));
        if self.channel.owes_credit(lane) {
            self.write(lane, &[]);
        }
        Ok(Some(len))
    }

    /// Advances every open receive. True if there may be more to do that needs nothing from the peer.
    pub fn progress(&mut self, lane: &mut L) -> Result<bool, L::Error> {
        let (mut advanced, mut pull_budget) = (false, PULLED_AT_ONCE);
        // Bounded, so that a peer which keeps the ring full cannot keep the caller here.
        for _ in 0..PIECES {
            advanced = self.read_record(lane)? | self.start_unload(lane)?;
            advanced |= self.pull(lane, &mut pull_budget)?;
            self.finish_unloads(lane)?;
            if self.freed.wrapping_sub(self.freed_reported) >= self.staged.quarter()
                || self.channel.owes_credit(lane)
                || self.pulled.is_some_and(|at| self.staged.has_passed(self.freed, at))
                || matches!(self.pulls, Pulls::RefusedAt(_))
            {
                self.write(lane, &[]);
            }
            if !advanced {
                break;
            }
        }
        self.unflushed &= !lane.flush()?;
        Ok(advanced || self.waiting.is_some() || self.pulling.is_some() || !self.copying.is_empty())
    }

    /// The sizes of a receive once it is done. That ends it: its id is stale afterwards.
    pub fn take(&mut self, id: u32) -> Result<Option<Sizes>, Error> {
        self.receives.take(id, !self.unflushed && self.pulled.is_none())
    }

    /// Whether no receive is open, so that the sender has no right to the staging ring.
    pub fn is_idle(&self) -> bool {
        self.receives.is_idle()
    }

    /// The sinks of all open receives.
    pub fn open_sinks(&self) -> impl Iterator<Item = &L::Sink> {
        self.receives.open_sinks()
    }

    /// Gives up every copy in flight, for the lane to wait for. The receiver is unusable afterwards.
    pub fn abandon(&mut self) -> impl Iterator<Item = L::Ticket> {
        core::iter::from_fn(|| self.copying.pop_front()).map(|(_, ticket)| ticket)
    }

    #[inline]
    fn read_record(&mut self, lane: &mut L) -> Result<bool, L::Error> {
        if self.waiting.is_some() || self.pulling.is_some() {
            return Ok(false);
        }
        if let Some(inline) = self.early.take_if(|inline| inline.receive != self.receives.next_id) {
            return self.accept_inline(lane, inline).map(|()| true);
        }
        if self.early.is_some() {
            return Ok(false);
        }
        let Some(record) = self.channel.receive(lane)? else { return Ok(false) };
        advance(&mut self.retired_by_sender, record.progress(), self.receives.next_id)?;
        match Inline::decode(record.body())? {
            Some(inline) if inline.receive == self.receives.next_id => self.early = Some(inline),
            Some(inline) => self.accept_inline(lane, inline)?,
            None if record.body().is_empty() => {}
            None => Delivery::decode(record.body()).and_then(|delivery| self.accept(delivery))?,
        }
        Ok(true)
    }

    fn accept_inline(&mut self, lane: &mut L, inline: Inline) -> Result<(), L::Error> {
        let [buffer @ Posted { progress: None, .. }] = self.receives.buffers_mut(inline.receive) else {
            return Err(Error::Protocol("an inline message for a buffer that is not posted").into());
        };
        let len = land(lane, inline, self.channel.received(), &buffer.sink, buffer.size, buffer.tag)?;
        (buffer.size, buffer.progress) = (len, Some(len));
        self.receives.fill_one(inline.receive);
        Ok(())
    }

    fn accept(&mut self, delivery: Delivery) -> Result<(), Error> {
        let Delivery { receive, index, total, len, placement } = delivery;
        let staged = placement == Placement::Staged;
        let longest_piece = u64::from(self.staged.quarter());
        let buffer = self
            .receives
            .buffers_mut(receive)
            .get_mut(index as usize)
            .ok_or(Error::Protocol("a delivery for a buffer that is not posted"))?;
        let (size_agrees, offset) = match buffer.progress {
            None => (total <= buffer.size, 0),
            Some(offset) => (total == buffer.size && offset < total, offset),
        };
        let fits = size_agrees
            && if staged {
                (1..=longest_piece.min(total - offset)).contains(&len)
            } else {
                (offset, len) == (0, total)
            };
        if !fits {
            return Err(Error::Protocol("a delivery that does not fit its buffer"));
        }
        buffer.size = total;
        buffer.progress = Some(offset + len);
        if staged {
            let (sink, len, ends_message) = (buffer.sink, len as u32, offset + len == total);
            let staged_at;
            (staged_at, self.staged) = self.staged.place(len);
            let frees = self.staged.position;
            self.waiting = Some(Unload { receive, sink, offset, staged_at, len, frees, ends_message });
            return Ok(());
        }
        match placement {
            Placement::Source(address) => {
                let (index, sink) = (index as usize, buffer.sink);
                self.pulling = Some(Pull { receive, index, sink, address, done: 0, len })
            }
            _ if total > 0 && L::needs_flush(&buffer.sink) => {
                let (sink, frees) = (buffer.sink, self.staged.position);
                self.waiting =
                    Some(Unload { receive, sink, offset, staged_at: 0, len: 0, frees, ends_message: true });
            }
            _ => self.receives.fill_one(receive),
        }
        Ok(())
    }

    /// Pulls the next part of a message, if the budget allows. True if it has.
    fn pull(&mut self, lane: &mut L, budget: &mut u64) -> Result<bool, L::Error> {
        let Some(pull) = self.pulling.as_mut().filter(|_| *budget > 0) else { return Ok(false) };
        let part = match self.pulls {
            Pulls::Allowed => lane.pull(&pull.sink, pull.address, pull.done, pull.len)?,
            _ => 0,
        };
        if part == 0 {
            return Ok(self.refuse_pull());
        }
        pull.done += part;
        *budget = budget.saturating_sub(part);
        if let Some(pull) = self.pulling.take_if(|pull| pull.done >= pull.len) {
            self.free_room_of_pull();
            self.pulled = Some(self.staged.position);
            self.receives.fill_one(pull.receive);
        }
        Ok(true)
    }

    /// Leaves the message that is being pulled for the sender to stage. False means "not yet".
    #[cold]
    fn refuse_pull(&mut self) -> bool {
        if matches!(self.pulls, Pulls::Allowed | Pulls::Draining) {
            if !self.copying.is_empty() {
                self.pulls = Pulls::Draining;
                return false;
            }
            self.pulls = Pulls::RefusedAt(self.freed);
        }
        if let Some(pull) = self.pulling.take()
            && let Some(buffer) = self.receives.buffers_mut(pull.receive).get_mut(pull.index)
        {
            buffer.progress = None;
        }
        self.free_room_of_pull();
        true
    }

    fn free_room_of_pull(&mut self) {
        self.staged = self.staged.place(PIECE_ALIGN).1;
        // Room is freed in order, so only after any piece that is still being copied.
        let frees = self.copying.back_mut().map_or(&mut self.freed, |(unload, _)| &mut unload.frees);
        *frees = self.staged.position;
    }

    fn start_unload(&mut self, lane: &mut L) -> Result<bool, L::Error> {
        let Some(unload) = self.waiting.as_ref().filter(|_| !self.copying.is_full()) else {
            return Ok(false);
        };
        let started = match unload.len {
            0 => lane.start_flush(&unload.sink)?,
            len => lane.start(unload.staged_at, len, &unload.sink, unload.offset)?,
        };
        let Some(ticket) = started else { return Ok(false) };
        if let Some(unload) = self.waiting.take() {
            let _ = self.copying.push_back((unload, ticket));
        }
        Ok(true)
    }

    fn finish_unloads(&mut self, lane: &mut L) -> Result<(), L::Error> {
        while let Some((unload, ticket)) = self.copying.front_mut() {
            if !lane.poll(ticket)? {
                break;
            }
            self.freed = unload.frees;
            let filled = unload.ends_message.then_some(unload.receive);
            self.copying.pop_front();
            if let Some(id) = filled {
                self.receives.fill_one(id);
            }
        }
        Ok(())
    }

    fn write(&mut self, lane: &mut L, body: &[u64]) -> bool {
        let (freed, mark, pulls) = match self.pulls {
            Pulls::RefusedAt(at) => (at, PULLS_REFUSED, Pulls::Refused),
            pulls => (self.freed, 0, pulls),
        };
        let written = self.channel.send(lane, freed | mark, body);
        if written {
            (self.freed_reported, self.pulls) = (freed, pulls);
            self.unflushed |= self.pulled.take_if(|&mut at| self.staged.has_passed(freed, at)).is_some();
        }
        written
    }
}

/// Copies an inline message into a buffer of `size` bytes, and returns its length.
#[inline]
fn land<L: ReceiveLane>(
    lane: &mut L,
    inline: Inline,
    record: &Record,
    sink: &L::Sink,
    size: u64,
    tag: i32,
) -> Result<u64, L::Error> {
    match inline.len as u64 {
        _ if tag != inline.tag => Err(Error::OutOfOrder.into()),
        len if len > size => Err(Error::SendTooLarge { send: len, receive: size }.into()),
        len => lane.fill(sink, inline.message(record.body())).map(|()| len),
    }
}
