//! What one member receives from another: its relayed puts, its gets, and its replies to our gets.
//!
//! Messages of data may land side by side. Everything else waits for all that came before it, which is what keeps
//! a signal from overtaking its data. An addition, or a store in GPU memory, does that waiting in the list of open
//! work, so that the data behind it can already be received.

use core::ops::Range;

use heapless::Deque;

use super::command::{Command, HEAD_BYTES, Lull};
use super::{BufferKey, Effect, Outbox, Signal};
use crate::Error;
use crate::memory::region::{MemoryKind, RegionKey, Span};

/// Receives and signals that may be open at once.
const OPEN: usize = 64;

/// A copy from a batch into GPU memory, which has started.
#[derive(Clone, Copy)]
pub struct GpuWrite {
    pub id: u32,
    /// Whether the additions and stores that start later take effect after it, so that they need not wait for its end.
    pub is_ordered: bool,
}

/// What an [`Inbox`] needs from a connection and from the regions. Each write must be checked against its region.
pub trait RelayRx {
    type Error: From<Error>;

    /// Posts the receive of the next batch, and returns its id. `None` means "not yet".
    fn receive_batch(&mut self) -> Result<Option<u32>, Self::Error>;
    /// The batch's buffer, while no receive is open in it.
    fn batch(&self) -> &[u8];
    /// Posts a receive into these offsets of a region.
    fn receive(&mut self, region: RegionKey, place: Span) -> Result<Option<u32>, Self::Error>;
    /// The length of a receive's message, once it has landed.
    fn received(&mut self, id: u32) -> Result<Option<u64>, Self::Error>;
    /// Copies bytes into a region in host memory.
    fn write(&self, region: RegionKey, offset: u64, bytes: &[u8]) -> Result<(), Self::Error>;
    /// Starts to copy a part of the batch, which it has read when it returns, into a region in GPU memory. `None` means "not
    /// yet".
    fn write_on_gpu(
        &mut self,
        region: RegionKey,
        offset: u64,
        part: Range<usize>,
    ) -> Result<Option<GpuWrite>, Self::Error>;
    /// Whether such a copy is done. Its id is stale once it is.
    fn is_written(&mut self, id: u32) -> Result<bool, Self::Error>;
    /// Stores a signal in a region in host memory, after all earlier writes.
    fn signal(&self, region: RegionKey, signal: Signal) -> Result<(), Self::Error>;
    /// Starts to add to a word of a region, and returns the addition's id. Additions take effect in the order of
    /// starting. `None` means "not yet".
    fn add(&mut self, region: RegionKey, signal: Signal) -> Result<Option<u32>, Self::Error>;
    /// Starts to store a signal in GPU memory, as one word. Its id and its order are as those of an addition.
    fn store_on_gpu(&mut self, region: RegionKey, signal: Signal) -> Result<Option<u32>, Self::Error>;
    /// Whether an addition, or a store in GPU memory, has taken effect.
    fn is_added(&mut self, region: RegionKey, id: u32) -> Result<bool, Self::Error>;
    /// Posts a receive into the destination of one of our gets.
    fn receive_reply(&mut self, destination: BufferKey) -> Result<Option<u32>, Self::Error>;
    /// Hands back a destination that has been filled.
    fn release_destination(&mut self, destination: BufferKey);
}

/// Work that has been taken from a batch, and has not ended.
#[derive(Clone, Copy)]
enum OpenWork {
    Put {
        id: u32,
        len: u64,
    },
    Write(GpuWrite),
    /// A put whose data has come. It counts as landed once all before it has.
    Arrived,
    Reply {
        id: u32,
        len: u64,
        destination: BufferKey,
    },
    /// It has an id once it has started.
    Signal {
        region: RegionKey,
        signal: Signal,
        effect: Effect,
        id: Option<u32>,
    },
}

/// Lands relayed puts.
#[derive(Default)]
pub struct Inbox {
    /// The receive of the next batch.
    listening: Option<u32>,
    /// The commands of the latest batch that are still to do.
    at: usize,
    len: usize,
    open: Deque<OpenWork, OPEN>,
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
    pub fn progress<P: RelayRx>(&mut self, link: &mut P, outbox: &mut Outbox) -> Result<bool, P::Error> {
        let mut has_moved = self.advance_open(link, outbox)?;
        if let Some(id) = self.listening
            && let Some(len) = link.received(id)?
        {
            (self.listening, self.at, self.len) = (None, 0, len as usize);
            // Its first command may be waiting for data that came just before it.
            has_moved |= self.advance_open(link, outbox)?;
        }
        while self.at < self.len && self.take_command(link, outbox)? {
            has_moved = true;
        }
        // Signals that start together cost a GPU one order.
        if has_moved {
            self.advance_open(link, outbox)?;
        }
        // Messages match receives in order, so this one must be posted after all that the batch announced.
        if self.at == self.len && self.listening.is_none() && (!self.is_closed || self.is_in_burst()) {
            self.listening = link.receive_batch()?;
            has_moved = true;
        }
        Ok(has_moved)
    }

    /// Ends the oldest open work that is over. True if there was any.
    fn advance_open<P: RelayRx>(&mut self, link: &mut P, outbox: &mut Outbox) -> Result<bool, P::Error> {
        let before = self.open.len();
        self.start_signals(link)?;
        loop {
            match self.open.front().copied() {
                Some(OpenWork::Arrived) => self.landed += 1,
                Some(OpenWork::Signal { region, id: Some(id), .. }) if link.is_added(region, id)? => {
                    self.landed += 1;
                }
                Some(OpenWork::Reply { id, len, destination }) if has_come(link, id, len)? => {
                    link.release_destination(destination);
                    outbox.note_fetched();
                    self.open.pop_front();
                    self.start_signals(link)?;
                    continue;
                }
                _ => return Ok(self.open.len() != before),
            }
            self.open.pop_front();
        }
    }

    /// Starts the signals whose data has all come, or is sure to land first. None waits for an earlier one to take effect, which on a GPU takes
    /// microseconds.
    fn start_signals<P: RelayRx>(&mut self, link: &mut P) -> Result<(), P::Error> {
        let (mut is_held, mut is_writing) = (false, false);
        for open in &mut self.open {
            match open {
                &mut OpenWork::Put { id, len } if !is_held && has_come(link, id, len)? => {
                    *open = OpenWork::Arrived
                }
                // It frees memory that other links need, and so is asked about even behind data that is late.
                OpenWork::Write(write) if !is_writing && link.is_written(write.id)? => {
                    *open = OpenWork::Arrived
                }
                OpenWork::Write(write) => (is_held, is_writing) = (is_held || !write.is_ordered, true),
                OpenWork::Put { .. } | OpenWork::Reply { .. } => is_held = true,
                OpenWork::Signal { region, signal, effect, id: id @ None } if !is_held => {
                    *id = match effect {
                        Effect::Add => link.add(*region, *signal)?,
                        Effect::Store => link.store_on_gpu(*region, *signal)?,
                    };
                    is_held = id.is_none();
                }
                OpenWork::Signal { .. } | OpenWork::Arrived => {}
            }
        }
        Ok(())
    }

    /// False means "not yet".
    fn take_command<P: RelayRx>(&mut self, link: &mut P, outbox: &mut Outbox) -> Result<bool, P::Error> {
        let rest = link.batch().get(self.at..self.len).ok_or(Error::Protocol("a batch that is too long"))?;
        let command = Command::decode(rest)?;
        let (command_len, mut follows) = (command.len(), None);
        match command {
            Command::Answer(count) => outbox.note_landed(count)?,
            _ if self.open.is_full() => return Ok(false),
            Command::Follows { region, offset, len } => follows = Some((region, Span { base: offset, len })),
            Command::Copied { region, kind: MemoryKind::Gpu, offset, .. } => {
                let part = self.at + HEAD_BYTES..self.at + command_len;
                let Some(write) = link.write_on_gpu(region, offset, part)? else { return Ok(false) };
                let _ = self.open.push_back(OpenWork::Write(write));
            }
            Command::Add { region, signal } | Command::GpuSignal { region, signal } => {
                let effect = if matches!(command, Command::Add { .. }) { Effect::Add } else { Effect::Store };
                let _ = self.open.push_back(OpenWork::Signal { region, signal, effect, id: None });
            }
            Command::Reply => {
                let (destination, len) = outbox.next_reply()?;
                let Some(id) = link.receive_reply(destination)? else { return Ok(false) };
                outbox.note_reply_begun();
                let _ = self.open.push_back(OpenWork::Reply { id, len, destination });
            }
            _ if !self.open.is_empty() => return Ok(false),
            Command::Copied { region, offset, bytes, .. } => {
                link.write(region, offset, bytes)?;
                self.landed += 1;
            }
            Command::Signal { region, signal } => {
                link.signal(region, signal)?;
                self.landed += 1;
            }
            Command::Get { region, place } => outbox.owe_reply(region, place)?,
            Command::Question => outbox.answer(self.landed),
            Command::Pause(pause) => {
                self.bursts -= 1;
                self.is_closed = pause == Lull::Long;
            }
        }
        if let Some((region, place)) = follows {
            let Some(id) = link.receive(region, place)? else { return Ok(false) };
            let _ = self.open.push_back(OpenWork::Put { id, len: place.len });
        }
        self.at += command_len;
        Ok(true)
    }
}

/// Whether a receive's message has landed. It is an error if that has another length.
fn has_come<P: RelayRx>(link: &mut P, id: u32, expected: u64) -> Result<bool, P::Error> {
    match link.received(id)? {
        Some(len) if len != expected => {
            Err(Error::Protocol("data of another length than was announced").into())
        }
        len => Ok(len.is_some()),
    }
}
