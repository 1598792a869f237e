//! The origin's side of relayed puts to one member.
//!
//! It has two batches. One fills while the other leaves, followed in order by the messages that it announces.

use core::ops::Range;

use heapless::{Deque, Vec};

use super::command::{ARGUMENT_AT, Command, HEAD_BYTES, Pause};
use super::{BATCH_BYTES, Put, SIGNAL_BYTES};
use crate::Error;
use crate::region::MemoryKind;

/// The messages that one batch may announce, and the batch itself.
const MESSAGES: usize = 64;
/// Kept free in each batch, for a question and an answer.
const RESERVE: usize = 2 * HEAD_BYTES;

/// What an [`Outbox`] needs from a connection. Messages arrive in the order of sending.
pub trait RelayTx {
    /// The connection's errors, and the protocol's.
    type Error: From<Error>;
    /// Memory of the caller's, to send from.
    type Source: Copy;

    /// The [`BATCH_BYTES`] of batch 0 or 1, which is not being sent.
    fn batch(&mut self, index: usize) -> &mut [u8];
    /// Starts to send part of a batch, and returns the send's id. `None` means "not yet".
    fn send_part(&mut self, index: usize, part: Range<usize>) -> Result<Option<u32>, Self::Error>;
    /// The same for the caller's memory.
    fn send(&mut self, source: &Self::Source) -> Result<Option<u32>, Self::Error>;
    /// Whether a send is done.
    fn is_sent(&mut self, id: u32) -> Result<bool, Self::Error>;
    /// Hands back a source that has been sent.
    fn release(&mut self, source: Self::Source) -> Result<(), Self::Error>;
}

/// The data of a put.
#[derive(Clone, Copy)]
pub enum Payload<'a, S> {
    /// Up to [`MAX_COPIED`](super::MAX_COPIED) bytes for host memory, or none. They are copied at once.
    Copied(&'a [u8]),
    /// Memory that is read until it is released.
    Lent(S),
}

enum Message<S> {
    Part(Range<usize>),
    Lent(S),
}

struct Batch<S> {
    len: usize,
    /// They follow the batch itself.
    messages: Vec<Message<S>, { MESSAGES - 1 }>,
}

/// Queues relayed puts, and learns when they have landed.
pub struct Outbox<S> {
    batches: [Batch<S>; 2],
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
    has_question: bool,
    owed_answer: Option<u64>,
}

impl<S: Copy> Default for Outbox<S> {
    fn default() -> Self {
        Self {
            batches: [(); 2].map(|()| Batch { len: 0, messages: Vec::new() }),
            filling: 0,
            started: 0,
            open: Deque::new(),
            queued: 0,
            leaving: 0,
            sent: 0,
            asked: 0,
            landed: 0,
            has_question: false,
            owed_answer: None,
        }
    }
}

impl<S: Copy> Outbox<S> {
    /// Queues a put into a region of this kind, whole or not at all. False means "not yet".
    pub fn push(
        &mut self,
        link: &mut impl RelayTx<Source = S>,
        (region, kind): (u64, MemoryKind),
        put: Put,
        payload: Payload<S>,
    ) -> bool {
        let data = match payload {
            Payload::Copied([]) => None,
            Payload::Copied(bytes) => Some(Command::Copied { region, offset: put.offset, bytes }),
            Payload::Lent(_) => Some(Command::Follows { region, offset: put.offset, len: put.len }),
        };
        let batch = &self.batches[self.filling];
        let longest = data.map_or(0, |data| data.len()) + HEAD_BYTES;
        if batch.len + longest + RESERVE > BATCH_BYTES || batch.messages.len() + 2 >= MESSAGES {
            return false;
        }
        if let Some(data) = data {
            self.append(link, data);
        }
        if let Payload::Lent(source) = payload {
            let _ = self.batches[self.filling].messages.push(Message::Lent(source));
        }
        match (put.signal, kind) {
            (None, _) => {}
            (Some(signal), MemoryKind::Host) => self.append(link, Command::Signal { region, signal }),
            (Some(signal), MemoryKind::Gpu) => {
                let batch = &mut self.batches[self.filling];
                let at = batch.len + ARGUMENT_AT;
                let _ = batch.messages.push(Message::Part(at..at + SIGNAL_BYTES as usize));
                self.append(link, Command::SignalFollows { region, signal });
            }
        }
        self.queued += u64::from(data.is_some()) + u64::from(put.signal.is_some());
        true
    }

    /// Asks the target about all that is queued, and returns the mark to give to [`Self::has_landed`].
    pub fn mark(&mut self) -> u64 {
        self.has_question |= self.asked < self.queued;
        self.asked = self.queued;
        self.queued
    }

    /// Whether every put before the mark has landed, and has had its source released.
    pub fn has_landed(&self, mark: u64) -> bool {
        self.landed.min(self.sent) >= mark
    }

    /// Takes the target's word that this many writes have landed.
    pub fn note_landed(&mut self, count: u64) -> Result<(), Error> {
        if count > self.queued {
            return Err(Error::Protocol("it confirmed more puts than were made"));
        }
        self.landed = self.landed.max(count);
        Ok(())
    }

    /// Whether the target has confirmed every put.
    pub fn is_confirmed(&self) -> bool {
        self.landed == self.queued
    }

    /// Tells the other side, with the next batch, that this many of its writes have landed here.
    pub fn answer(&mut self, count: u64) {
        self.owed_answer = Some(count);
    }

    /// Whether anything is left to send, or a question is unanswered.
    pub fn is_busy(&self) -> bool {
        self.batches.iter().any(|batch| batch.len > 0) || self.landed < self.asked
    }

    /// Whether anything waits for the next batch to leave.
    pub(crate) fn has_news(&self) -> bool {
        self.batches[self.filling].len > 0 || self.has_question || self.owed_answer.is_some()
    }

    /// Whether [`Self::mark`] may have returned this.
    pub(crate) fn has_marked(&self, mark: u64) -> bool {
        mark <= self.asked
    }

    /// Ends a burst. Both batches must be empty.
    pub(super) fn pause(&mut self, link: &mut impl RelayTx, pause: Pause) {
        self.append(link, Command::Pause(pause));
    }

    /// Sends what can be sent. True if a message was started or finished.
    pub fn progress<C: RelayTx<Source = S>>(&mut self, link: &mut C) -> Result<bool, C::Error> {
        let mut has_moved = self.move_messages(link)?;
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

    fn move_messages<C: RelayTx<Source = S>>(&mut self, link: &mut C) -> Result<bool, C::Error> {
        let index = self.filling ^ 1;
        let (batch, before) = (&mut self.batches[index], (self.started, self.open.len()));
        while batch.len > 0 && self.started <= batch.messages.len() {
            let id = match self.started.checked_sub(1).map(|number| &batch.messages[number]) {
                None => link.send_part(index, 0..batch.len)?,
                Some(Message::Part(part)) => link.send_part(index, part.clone())?,
                Some(Message::Lent(source)) => link.send(source)?,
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
            if let Some(&Message::Lent(source)) = number.map(|number| &batch.messages[number]) {
                link.release(source)?;
            }
        }
        let has_moved = before != (self.started, self.open.len());
        if self.started > batch.messages.len() && self.open.is_empty() {
            batch.messages.clear();
            (batch.len, self.started, self.sent) = (0, 0, self.leaving);
        }
        Ok(has_moved)
    }

    fn append(&mut self, link: &mut impl RelayTx, command: Command) {
        let batch = &mut self.batches[self.filling];
        command.encode(&mut link.batch(self.filling)[batch.len..]);
        batch.len += command.len();
    }
}
