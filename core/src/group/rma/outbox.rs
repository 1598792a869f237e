//! What one member sends to another: its relayed puts, its gets, and its replies to the other's gets.
//!
//! It has two batches. One fills while the other leaves, followed in order by the messages that it announces. A short put
//! from GPU memory may be *loaded* into the batch instead, which then leaves once the GPU has made those copies.

use core::ops::Range;

use heapless::{Deque, Vec};

use super::command::{Command, HEAD_BYTES, Lull, encode_head_of_copied};
use super::{Addition, BATCH_BYTES, MAX_COPIED, RelayedPut};
use crate::Error;
use crate::memory::region::{MemoryKind, RegionKey, Span};

/// The messages that one batch may announce, and the batch itself.
const MESSAGES: usize = 64;
/// The puts that may be loaded into one batch.
const LOADS: usize = 64;
/// The room in a batch for all but the bytes of loads and of long puts. So most lanes touch few of its pages.
const COMMAND_BYTES: usize = 32 << 10;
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
    /// Whether a buffer is better loaded into a batch than sent. It must then have at most
    /// [`MAX_CARRIED`](super::MAX_CARRIED) bytes.
    fn is_loadable(&self, source: BufferKey) -> bool;
    /// Starts to read such a buffer, and returns the load's id. `None` means "not yet".
    fn load(&mut self, source: BufferKey) -> Result<Option<u32>, Self::Error>;
    /// Whether a load is done. Then its bytes are put in this part of a batch, and its id is stale.
    fn finish_load(&mut self, id: u32, index: usize, part: Range<usize>) -> Result<bool, Self::Error>;
    /// Starts to send the first bytes of a batch, and returns the send's id. `None` means "not yet".
    fn send_batch(&mut self, index: usize, len: usize) -> Result<Option<u32>, Self::Error>;
    /// Starts to send a buffer, and returns the send's id. `None` means "not yet".
    fn send(&mut self, source: BufferKey) -> Result<Option<u32>, Self::Error>;
    /// Whether a send is done.
    fn is_sent(&mut self, id: u32) -> Result<bool, Self::Error>;
    /// Hands back a buffer that has been sent or loaded.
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
    /// Up to [`longest_in_batch`](super::longest_in_batch) bytes for host memory, up to 8 for GPU memory, or none. They are copied
    /// at once.
    Copied(&'a [u8]),
    /// Memory that is read until it is released.
    Buffer(BufferKey),
}

/// A buffer on its way into a part of the filling batch. It has an id once it has started.
struct Load {
    source: BufferKey,
    part: Range<usize>,
    id: Option<u32>,
}

#[derive(Default)]
struct Batch {
    len: usize,
    /// Its last command, if that is an addition.
    last_addition: Option<Addition>,
    /// Its bytes of loads and of long puts.
    carried: usize,
    /// The messages that follow it.
    messages: Vec<BufferKey, { MESSAGES - 1 }>,
}

/// Queues relayed puts, and learns when they have landed.
#[derive(Default)]
pub struct Outbox {
    batches: [Batch; 2],
    filling: usize,
    loads: Deque<Load, LOADS>,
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
        let (place, signal_bytes) = (Span { base: put.offset, len: put.len }, HEAD_BYTES);
        match payload {
            Payload::Copied([]) => self.has_room(signal_bytes, 0).then_some(())?,
            Payload::Copied(bytes) => {
                let data = Command::Copied { region, kind, offset: put.offset, bytes };
                let carried = if put.len > MAX_COPIED { bytes.len() } else { 0 };
                self.has_room(data.len() - carried + signal_bytes, carried)
                    .then(|| self.append(link, data))?;
                self.batches[self.filling].carried += carried;
            }
            Payload::Buffer(source) if link.is_loadable(source) => {
                let has_room =
                    !self.loads.is_full() && self.has_room(HEAD_BYTES + signal_bytes, put.len as usize);
                has_room.then(|| self.append_load(link, source, region, kind, place))?;
            }
            Payload::Buffer(source) => {
                let data = Command::Follows { region, offset: put.offset, len: put.len };
                self.has_room(data.len() + signal_bytes, 0).then(|| self.append(link, data))?;
                let _ = self.batches[self.filling].messages.push(source);
            }
        }
        let has_data = !matches!(payload, Payload::Copied([]));
        match (put.signal, kind) {
            (None, _) => {}
            (Some(signal), MemoryKind::Host) => self.append(link, Command::Signal { region, signal }),
            (Some(signal), MemoryKind::Gpu) => self.append(link, Command::GpuSignal { region, signal }),
        }
        if has_data || put.signal.is_some() {
            self.queued += u64::from(has_data) + u64::from(put.signal.is_some());
            self.last_put = self.queued;
        }
        if let Some(addition) = addition {
            self.append_addition(link, addition);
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
        if self.gets - self.fetched == GETS as u64 || !self.has_room(HEAD_BYTES, 0) {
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
        let mut has_moved = self.move_loads(link)? | self.move_messages(link)?;
        self.append_replies(link)?;
        if self.batches[self.filling ^ 1].len == 0 && self.loads.is_empty() {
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

    fn move_loads<C: RelayTx>(&mut self, link: &mut C) -> Result<bool, C::Error> {
        for load in self.loads.iter_mut().filter(|load| load.id.is_none()) {
            load.id = link.load(load.source)?;
            if load.id.is_none() {
                break;
            }
        }
        let before = self.loads.len();
        while let Some(&Load { source, ref part, id: Some(id) }) = self.loads.front()
            && link.finish_load(id, self.filling, part.clone())?
        {
            link.release(source);
            self.loads.pop_front();
        }
        Ok(self.loads.len() < before)
    }

    fn move_messages<C: RelayTx>(&mut self, link: &mut C) -> Result<bool, C::Error> {
        let index = self.filling ^ 1;
        let (batch, before) = (&mut self.batches[index], (self.started, self.open.len()));
        while batch.len > 0 && self.started <= batch.messages.len() {
            let id = match self.started.checked_sub(1).map(|number| &batch.messages[number]) {
                None => link.send_batch(index, batch.len)?,
                Some(&source) => link.send(source)?,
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
            if let Some(&source) = number.map(|number| &batch.messages[number]) {
                link.release(source);
            }
        }
        let has_moved = before != (self.started, self.open.len());
        if self.started > batch.messages.len() && self.open.is_empty() {
            (*batch, self.started, self.sent) = (Batch::default(), 0, self.leaving);
        }
        Ok(has_moved)
    }

    fn append_replies<C: RelayTx>(&mut self, link: &mut C) -> Result<(), C::Error> {
        while let Some(&(region, place)) = self.owed_replies.front()
            && self.has_room(HEAD_BYTES, 0)
            && let Some(source) = link.reply_from(region, place)?
        {
            self.owed_replies.pop_front();
            self.append(link, Command::Reply);
            let _ = self.batches[self.filling].messages.push(source);
        }
        Ok(())
    }

    /// Whether the filling batch takes so many bytes of commands and of carried data, and one more message.
    fn has_room(&self, commands: usize, carried: usize) -> bool {
        let batch = &self.batches[self.filling];
        let len = batch.len + commands + RESERVE;
        len - batch.carried <= COMMAND_BYTES && len + carried <= BATCH_BYTES && !batch.messages.is_full()
    }

    /// Additions to one word that follow each other become one.
    fn append_addition(&mut self, link: &mut impl RelayTx, Addition { region, mut signal }: Addition) {
        let batch = &mut self.batches[self.filling];
        match batch.last_addition {
            Some(last) if (last.region, last.signal.offset) == (region, signal.offset) => {
                (batch.len, signal.value) =
                    (batch.len - HEAD_BYTES, signal.value.wrapping_add(last.signal.value));
            }
            _ => self.queued += 1,
        }
        self.append(link, Command::Add { region, signal });
        self.batches[self.filling].last_addition = Some(Addition { region, signal });
    }

    fn append_load(
        &mut self,
        link: &mut impl RelayTx,
        source: BufferKey,
        region: RegionKey,
        kind: MemoryKind,
        place: Span,
    ) {
        let batch = &mut self.batches[self.filling];
        encode_head_of_copied(&mut link.batch(self.filling)[batch.len..], region, kind, place);
        let part = batch.len + HEAD_BYTES..batch.len + HEAD_BYTES + place.len as usize;
        (batch.len, batch.carried, batch.last_addition) = (part.end, batch.carried + part.len(), None);
        let _ = self.loads.push_back(Load { source, part, id: None });
    }

    fn append(&mut self, link: &mut impl RelayTx, command: Command) {
        let batch = &mut self.batches[self.filling];
        command.encode(&mut link.batch(self.filling)[batch.len..]);
        (batch.len, batch.last_addition) = (batch.len + command.len(), None);
    }
}
