//! The target's side of relayed puts from one member.
//!
//! Messages of data may land side by side. Everything else waits for all that came before it, which is what keeps
//! a signal from overtaking its data.

use heapless::Deque;

use super::command::{Command, Pause};
use super::{Outbox, SIGNAL_BYTES, Signal};
use crate::Error;
use crate::region::Span;

/// Receives of data that may be open at once.
const OPEN: usize = 32;

/// What an [`Inbox`] needs from a connection and from the regions. Each write must be checked against its region.
pub trait RelayRx {
    /// The connection's errors, and the protocol's.
    type Error: From<Error>;

    /// Posts the receive of the next batch, and returns its id. `None` means "not yet".
    fn receive_batch(&mut self) -> Result<Option<u32>, Self::Error>;
    /// The batch's buffer, while no receive is open in it.
    fn batch(&self) -> &[u8];
    /// Posts a receive into these offsets of a region.
    fn receive(&mut self, region: u64, place: Span) -> Result<Option<u32>, Self::Error>;
    /// The length of a receive's message, once it has landed.
    fn received(&mut self, id: u32) -> Result<Option<u64>, Self::Error>;
    /// Copies bytes into a region in host memory.
    fn write(&self, region: u64, offset: u64, bytes: &[u8]) -> Result<(), Self::Error>;
    /// Stores a signal in a region in host memory, after all earlier writes.
    fn signal(&self, region: u64, signal: Signal) -> Result<(), Self::Error>;
}

/// Lands relayed puts.
#[derive(Default)]
pub struct Inbox {
    /// The receive of the next batch.
    listening: Option<u32>,
    /// The commands of the latest batch that are still to do.
    at: usize,
    len: usize,
    /// Receives of data, with their lengths.
    open: Deque<(u32, u64), OPEN>,
    landed: u64,
    /// Wake-ups less pauses. They come by different ways, so a pause may be first.
    bursts: i64,
    /// Whether the origin has asked for no receive to stay open between its bursts.
    is_closed: bool,
}

impl Inbox {
    /// An inbox that posts no receive before its first wake-up.
    pub(super) fn closed() -> Self {
        Self { is_closed: true, ..Self::default() }
    }

    /// The origin has begun a burst.
    pub(crate) fn wake(&mut self) {
        self.bursts += 1;
    }

    pub(super) fn is_in_burst(&self) -> bool {
        self.bursts > 0
    }

    /// How many writes have landed.
    pub fn landed(&self) -> u64 {
        self.landed
    }

    /// Whether a batch has begun and not ended.
    pub fn is_busy(&self) -> bool {
        self.at < self.len || !self.open.is_empty()
    }

    /// Lands what has come. `outbox` leads to the same member. True if anything moved.
    pub fn progress<P: RelayRx, S: Copy>(
        &mut self,
        link: &mut P,
        outbox: &mut Outbox<S>,
    ) -> Result<bool, P::Error> {
        let mut has_moved = self.finish_receives(link)?;
        if let Some(id) = self.listening
            && let Some(len) = link.received(id)?
        {
            (self.listening, self.at, self.len) = (None, 0, len as usize);
            // Its first command may be waiting for data that came just before it.
            self.finish_receives(link)?;
        }
        while self.at < self.len && self.take_command(link, outbox)? {
            has_moved = true;
        }
        // Messages match receives in order, so this one must be posted after all that the batch announced.
        if self.at == self.len && self.listening.is_none() && (!self.is_closed || self.is_in_burst()) {
            self.listening = link.receive_batch()?;
            has_moved = true;
        }
        Ok(has_moved)
    }

    fn finish_receives<P: RelayRx>(&mut self, link: &mut P) -> Result<bool, P::Error> {
        let before = self.landed;
        while let Some(&(id, expected)) = self.open.front()
            && let Some(len) = link.received(id)?
        {
            if len != expected {
                return Err(Error::Protocol("a put of another length than it announced").into());
            }
            self.open.pop_front();
            self.landed += 1;
        }
        Ok(self.landed != before)
    }

    /// False means "not yet".
    fn take_command<P: RelayRx, S: Copy>(
        &mut self,
        link: &mut P,
        outbox: &mut Outbox<S>,
    ) -> Result<bool, P::Error> {
        let rest = link.batch().get(self.at..self.len).ok_or(Error::Protocol("a batch that is too long"))?;
        let command = Command::decode(rest)?;
        let (command_len, mut follows) = (command.len(), None);
        match command {
            Command::Answer(count) => outbox.note_landed(count)?,
            Command::Follows { .. } if self.open.is_full() => return Ok(false),
            Command::Follows { region, offset, len } => follows = Some((region, Span { base: offset, len })),
            _ if !self.open.is_empty() => return Ok(false),
            Command::SignalFollows { region, signal } => {
                follows = Some((region, Span { base: signal.offset, len: SIGNAL_BYTES }));
            }
            Command::Copied { region, offset, bytes } => {
                link.write(region, offset, bytes)?;
                self.landed += 1;
            }
            Command::Signal { region, signal } => {
                link.signal(region, signal)?;
                self.landed += 1;
            }
            Command::Question => outbox.answer(self.landed),
            Command::Pause(pause) => {
                self.bursts -= 1;
                self.is_closed = pause == Pause::Long;
            }
        }
        if let Some((region, place)) = follows {
            let Some(id) = link.receive(region, place)? else { return Ok(false) };
            let _ = self.open.push_back((id, place.len));
        }
        self.at += command_len;
        Ok(true)
    }
}
