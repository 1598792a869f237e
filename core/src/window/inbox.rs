//! The target's side of relayed puts from one member.
//!
//! Messages of data may land side by side. Everything else waits for all that came before it, which is what keeps
//! a signal behind its data.

use heapless::Deque;

use super::record::Record;
use super::{Outbox, SIGNAL_BYTES, Signal};
use crate::Error;
use crate::region::Span;

/// Receives of data that may be open at once.
const OPEN: usize = 32;

/// What an [`Inbox`] needs from a connection and from the regions. Each write must be checked against its region.
pub trait Porter {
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
    /// Stores a signal in a region in host memory, behind all earlier writes.
    fn signal(&self, region: u64, signal: Signal) -> Result<(), Self::Error>;
}

/// Lands relayed puts.
#[derive(Default)]
pub struct Inbox {
    /// The receive of the next batch.
    listening: Option<u32>,
    /// The records of the latest batch that are still to do.
    at: usize,
    len: usize,
    /// Receives of data, with their lengths.
    open: Deque<(u32, u64), OPEN>,
    landed: u64,
}

impl Inbox {
    /// How many writes have landed.
    pub fn landed(&self) -> u64 {
        self.landed
    }

    /// Whether a batch has begun and not ended.
    pub fn is_busy(&self) -> bool {
        self.at < self.len || !self.open.is_empty()
    }

    /// Lands what has come. `outbox` leads to the same member. True if anything moved.
    pub fn progress<P: Porter, S: Copy>(
        &mut self,
        porter: &mut P,
        outbox: &mut Outbox<S>,
    ) -> Result<bool, P::Error> {
        let mut has_moved = self.finish_receives(porter)?;
        if let Some(id) = self.listening
            && let Some(len) = porter.received(id)?
        {
            (self.listening, self.at, self.len) = (None, 0, len as usize);
            // Its first record may be waiting for data that came just before it.
            self.finish_receives(porter)?;
        }
        while self.at < self.len && self.take_record(porter, outbox)? {
            has_moved = true;
        }
        // Messages match receives in order, so this one must be posted behind all that the batch announced.
        if self.at == self.len && self.listening.is_none() {
            self.listening = porter.receive_batch()?;
            has_moved = true;
        }
        Ok(has_moved)
    }

    fn finish_receives<P: Porter>(&mut self, porter: &mut P) -> Result<bool, P::Error> {
        let before = self.landed;
        while let Some(&(id, expected)) = self.open.front()
            && let Some(len) = porter.received(id)?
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
    fn take_record<P: Porter, S: Copy>(
        &mut self,
        porter: &mut P,
        outbox: &mut Outbox<S>,
    ) -> Result<bool, P::Error> {
        let rest =
            porter.batch().get(self.at..self.len).ok_or(Error::Protocol("a batch that is too long"))?;
        let record = Record::decode(rest)?;
        let (record_len, mut follows) = (record.len(), None);
        match record {
            Record::Answer(count) => outbox.note_landed(count)?,
            Record::Follows { .. } if self.open.is_full() => return Ok(false),
            Record::Follows { region, offset, len } => follows = Some((region, Span { base: offset, len })),
            _ if !self.open.is_empty() => return Ok(false),
            Record::SignalFollows { region, signal } => {
                follows = Some((region, Span { base: signal.offset, len: SIGNAL_BYTES }));
            }
            Record::Copied { region, offset, bytes } => {
                porter.write(region, offset, bytes)?;
                self.landed += 1;
            }
            Record::Signal { region, signal } => {
                porter.signal(region, signal)?;
                self.landed += 1;
            }
            Record::Question => outbox.answer(self.landed),
        }
        if let Some((region, place)) = follows {
            let Some(id) = porter.receive(region, place)? else { return Ok(false) };
            let _ = self.open.push_back((id, place.len));
        }
        self.at += record_len;
        Ok(true)
    }
}
