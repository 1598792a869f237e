//! What one member sends to another: its relayed puts, its gets, and its replies to the other's gets.
//!
//! It has two batches. One fills while the other leaves, followed in order by the messages that it announces.

use core::ops::Range;

use heapless::{Deque, Vec};

use super::command::{ARGUMENT_AT, Command, HEAD_BYTES, Lull};
use super::{Addition, BATCH_BYTES, RelayedPut};
use crate::Error;
use crate::memory::region::{MemoryKind, RegionKey, Span};

/// The messages that one batch may announce, and the batch itself.
const MESSAGES: usize = 64;
/// Kept free in each batch, for a question and an answer.
const RESERVE: usize = 2 * HEAD_BYTES;
/// The gets that may be open at once. The other side has room for as many, so its inbox never waits for its outbox.
const GETS: usize = 32;

crate::key! {
    /// Names memory that a link may use for one message: a put's source, a get's destination, or the data of a reply.
    pub struct BufferKey;
}

/// What an [`Outbox`] needs from a connection. Messages arrive in the order of sending.
pub trait RelayTx {
    type Error: From<Error>;

    /// The [`BATCH_BYTES`] of batch 0 or 1, which is not being sent.
    fn batch(&mut self, index: usize) -> &mut [u8];
    /// Starts to send part of a batch, and returns the send's id. `None` means "not yet".
    fn send_part(&mut self, index: usize, part: Range<usize>) -> Result<Option<u32>, Self::Error>;
    /// Starts to send a buffer, and returns the send's id. `None` means "not yet".
    fn send(&mut self, source: BufferKey) -> Result<Option<u32>, Self::Error>;
    /// Whether a send is done.
    fn is_sent(&mut self, id: u32) -> Result<bool, Self::Error>;
    /// Hands back a buffer that has been sent.
    fn release(&mut self, source: BufferKey);
    /// Makes these offsets of one of our regions the buffer of a reply, after a check. `None` means "not yet".
    fn reply_from(&mut self, region: RegionKey, place: Span) -> Result<Option<BufferKey>, Self::Error>;
}

/// Tells when an operation that an [`Outbox`] has taken is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receipt {
    /// It needed nothing of the outbox.
    Done,
    /// When so many writes have left, and their sources are free.
    Sent(u64),
    /// When so many writes have also landed. The number comes from [`Outbox::mark`].
    Landed(u64),
    /// When the data of so many gets has come.
    Fetched(u64),
}

/// The data of a put.
#[derive(Clone, Copy)]
pub enum Payload<'a> {
    /// Up to [`MAX_COPIED`](super::MAX_COPIED) bytes for host memory, up to 8 for GPU memory, or none. They are copied
    /// at once.
    Copied(&'a [u8]),
    /// Memory that is read until it is released.
    Buffer(BufferKey),
}

/// A message that follows a batch.
enum Follower {
    Part(Range<usize>),
    Buffer(BufferKey),
}

#[derive(Default)]
struct Batch {
    len: usize,
    messages: Vec<Follower, { MESSAGES - 1 }>,
}

/// Queues relayed puts, and learns when they have landed.
#[derive(Default)]
pub struct Outbox {
    batches: [Batch; 2],
    filling: usize,
    /// The messages of the leaving batch that have been started. The last of them are `open`.
    started: usize,
    open: Deque<u32, MESSAGES>,
    /// Counts of writes, where data and its signal are two.
    queued: u64,
    leaving: u64,
    sent: u64,
    asked: u64,
    landed: u64,
    /// The count at the latest write that was not an addition.
    last_put: u64,
    has_question: bool,
    owed_answer: Option<u64>,
    /// Our gets whose reply has not begun: each destination, and its length.
    unanswered: Deque<(BufferKey, u64), GETS>,
    gets: u64,
    fetched: u64,
    /// The other side's gets that no batch answers yet: a region, and offsets in it.
    owed_replies: Deque<(RegionKey, Span), GETS>,
}

impl Outbox {
    /// Queues a put, whole or not at all, and returns the receipt for its sending. `None` means "not yet".
    pub fn push(&mut self, link: &mut impl RelayTx, put: &RelayedPut, payload: Payload) -> Option<Receipt> {
        let &RelayedPut { region, kind, put, addition } = put;
        debug_assert!(put.signal.is_none() || addition.is_none(), "a batch keeps room for only one of them");
        let data = match payload {
            Payload::Copied([]) => None,
            Payload::Copied(bytes) if kind == MemoryKind::Gpu => {
                let value =
                    u64::from_le_bytes(core::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)));
                let place = Span { base: put.offset, len: bytes.len() as u64 };
                Some(Command::ValueFollows { region, place, value })
            }
            Payload::Copied(bytes) => Some(Command::Copied { region, offset: put.offset, bytes }),
            Payload::Buffer(_) => Some(Command::Follows { region, offset: put.offset, len: put.len }),
        };
        if !self.has_room(data.map_or(0, |data| data.len()) + HEAD_BYTES) {
            return None;
        }
        match data {
            Some(data @ Command::ValueFollows { place, .. }) => {
                self.append_with_argument(link, data, place.len)
            }
            Some(data) => self.append(link, data),
            None => {}
        }
        if let Payload::Buffer(source) = payload {
            let _ = self.batches[self.filling].messages.push(Follower::Buffer(source));
        }
        match (put.signal, kind) {
            (None, _) => {}
            (Some(signal), MemoryKind::Host) => self.append(link, Command::Signal { region, signal }),
            (Some(signal), MemoryKind::Gpu) => self.append(link, Command::GpuSignal { region, signal }),
        }
        if data.is_some() || put.signal.is_some() {
            self.queued += u64::from(data.is_some()) + u64::from(put.signal.is_some());
            self.last_put = self.queued;
        }
        if let Some(Addition { region, signal }) = addition {
            self.append(link, Command::Add { region, signal });
            self.queued += 1;
        }
        Some(Receipt::Sent(self.queued))
    }

    /// Asks for these offsets of a region. `None` means "not yet".
    pub(crate) fn get(
        &mut self,
        link: &mut impl RelayTx,
        region: RegionKey,
        place: Span,
        destination: BufferKey,
    ) -> Option<Receipt> {
        if self.gets - self.fetched == GETS as u64 || !self.has_room(HEAD_BYTES) {
            return None;
        }
        let _ = self.unanswered.push_back((destination, place.len));
        self.append(link, Command::Get { region, place });
        self.gets += 1;
        Some(self.receipt_for_gets())
    }

    /// The receipt for every get that has been made.
    pub(crate) fn receipt_for_gets(&self) -> Receipt {
        Receipt::Fetched(self.gets)
    }

    /// Whether the operation is over. It is an error if this outbox gave no such receipt.
    pub(crate) fn is_over(&self, receipt: Receipt) -> Result<bool, Error> {
        match receipt {
            Receipt::Done => Ok(true),
            Receipt::Sent(count) if count <= self.queued => Ok(self.sent >= count),
            Receipt::Landed(mark) if mark <= self.asked => Ok(self.landed.min(self.sent) >= mark),
            Receipt::Fetched(count) if count <= self.gets => Ok(self.fetched >= count),
            _ => Err(Error::Stale("ticket")),
        }
    }

    /// The destination and the length of the reply that comes next.
    pub(super) fn next_reply(&self) -> Result<(BufferKey, u64), Error> {
        self.unanswered.front().copied().ok_or(Error::Protocol("a reply to no get"))
    }

    /// The receive of the reply that comes next has been posted.
    pub(super) fn note_reply_begun(&mut self) {
        self.unanswered.pop_front();
    }

    pub(super) fn note_fetched(&mut self) {
        self.fetched += 1;
    }

    /// Takes a get of the other side's.
    pub(super) fn owe_reply(&mut self, region: RegionKey, place: Span) -> Result<(), Error> {
        self.owed_replies.push_back((region, place)).map_err(|_| Error::Protocol("too many gets at once"))
    }

    /// Asks the target about all that is queued, and returns the mark for [`Receipt::Landed`].
    pub fn mark(&mut self) -> u64 {
        self.has_question |= self.asked < self.queued;
        self.asked = self.queued;
        self.queued
    }

    /// Takes the target's word that this many writes have landed.
    pub fn note_landed(&mut self, count: u64) -> Result<(), Error> {
        if count > self.queued {
            return Err(Error::Protocol("it confirmed more puts than were made"));
        }
        self.landed = self.landed.max(count);
        Ok(())
    }

    /// Whether the target has confirmed every put, and answered every get. Additions behind the last put do not count,
    /// since a member that leaves without them was not waiting for them.
    pub fn is_confirmed(&self) -> bool {
        self.landed >= self.last_put && self.fetched == self.gets
    }

    /// Tells the other side, with the next batch, that this many of its writes have landed here.
    pub fn answer(&mut self, count: u64) {
        self.owed_answer = Some(count);
    }

    /// Whether anything is left to send, or a question or a get is unanswered.
    pub fn is_busy(&self) -> bool {
        self.batches.iter().any(|batch| batch.len > 0) || self.landed < self.asked || self.fetched < self.gets
    }

    /// Whether anything waits for the next batch to leave.
    pub(crate) fn has_news(&self) -> bool {
        let owes = self.owed_answer.is_some() || !self.owed_replies.is_empty();
        self.batches[self.filling].len > 0 || self.has_question || owes
    }

    /// Ends a burst. Both batches must be empty.
    pub(super) fn pause(&mut self, link: &mut impl RelayTx, silence: Lull) {
        self.append(link, Command::Pause(silence));
    }

    /// Sends what can be sent. True if a message was started or finished.
    pub fn progress<C: RelayTx>(&mut self, link: &mut C) -> Result<bool, C::Error> {
        let mut has_moved = self.move_messages(link)?;
        self.append_replies(link)?;
        if self.batches[self.filling ^ 1].len == 0 {
            if core::mem::take(&mut self.has_question) {
                self.append(link, Command::Question);
            }
            if let Some(count) = self.owed_answer.take() {
                self.append(link, Command::Answer(count));
            }
            (self.filling, self.leaving) = (self.filling ^ 1, self.queued);
            has_moved |= self.move_messages(link)?;
        }
        Ok(has_moved)
    }

    fn move_messages<C: RelayTx>(&mut self, link: &mut C) -> Result<bool, C::Error> {
        let index = self.filling ^ 1;
        let (batch, before) = (&mut self.batches[index], (self.started, self.open.len()));
        while batch.len > 0 && self.started <= batch.messages.len() {
            let id = match self.started.checked_sub(1).map(|number| &batch.messages[number]) {
                None => link.send_part(index, 0..batch.len)?,
                Some(Follower::Part(part)) => link.send_part(index, part.clone())?,
                Some(Follower::Buffer(source)) => link.send(*source)?,
            };
            let Some(id) = id else { break };
            let _ = self.open.push_back(id);
            self.started += 1;
        }
        while let Some(&id) = self.open.front()
            && link.is_sent(id)?
        {
            let number = (self.started - self.open.len()).checked_sub(1);
            self.open.pop_front();
            if let Some(&Follower::Buffer(source)) = number.map(|number| &batch.messages[number]) {
                link.release(source);
            }
        }
        let has_moved = before != (self.started, self.open.len());
        if self.started > batch.messages.len() && self.open.is_empty() {
            batch.messages.clear();
            (batch.len, self.started, self.sent) = (0, 0, self.leaving);
        }
        Ok(has_moved)
    }

    fn append_replies<C: RelayTx>(&mut self, link: &mut C) -> Result<(), C::Error> {
        while let Some(&(region, place)) = self.owed_replies.front()
            && self.has_room(HEAD_BYTES)
            && let Some(source) = link.reply_from(region, place)?
        {
            self.owed_replies.pop_front();
            self.append(link, Command::Reply);
            let _ = self.batches[self.filling].messages.push(Follower::Buffer(source));
        }
        Ok(())
    }

    /// Whether the filling batch takes commands of this length, and two more messages.
    fn has_room(&self, len: usize) -> bool {
        let batch = &self.batches[self.filling];
        batch.len + len + RESERVE <= BATCH_BYTES && batch.messages.len() + 2 < MESSAGES
    }

    /// Appends a command, and the first `len` bytes of its argument as a message.
    fn append_with_argument(&mut self, link: &mut impl RelayTx, command: Command, len: u64) {
        let batch = &mut self.batches[self.filling];
        let at = batch.len + ARGUMENT_AT;
        let _ = batch.messages.push(Follower::Part(at..at + len as usize));
        self.append(link, command);
    }

    fn append(&mut self, link: &mut impl RelayTx, command: Command) {
        let batch = &mut self.batches[self.filling];
        command.encode(&mut link.batch(self.filling)[batch.len..]);
        batch.len += command.len();
    }
}
