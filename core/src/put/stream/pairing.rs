//! Pairs messages with posted buffers, and says where each block's bytes go.

use heapless::Deque;

use super::block::{MAX_EARLY, SHORT, StreamBlock, credit, longest_block};
use super::frame::{Frame, Header, Matching, Question};
use super::machine::Buffer;
use super::ring::{Ring, Room};
use crate::Error;
use crate::put::posted::{Posted, Receives, Sizes};

/// Where a block's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockSource {
    /// Next on the control socket.
    ControlSocket,
    /// Next on its data sockets.
    DataSockets,
    /// In the holding ring, until [`Pairing::taken_from_ring`].
    Held(Room),
}

/// A block that has found its buffer, and that fits.
#[derive(Clone, Copy, Debug)]
pub struct Landing<S> {
    pub sink: S,
    pub offset: u64,
    pub block: StreamBlock,
    pub origin: BlockSource,
    receive: u32,
    ends_message: bool,
}

impl<B: Buffer> Landing<B> {
    /// Where the block belongs.
    pub fn address(&self) -> u64 {
        self.sink.span().base + self.offset
    }
}

/// What to do with a block that has been announced.
#[derive(Clone, Copy, Debug)]
pub enum Arrival<S> {
    Land(Landing<S>),
    /// Read so many bytes from the control socket to this offset in the holding ring, then call
    /// [`Pairing::filled_ring`].
    Hold {
        at: u32,
        len: u32,
    },
    /// Nothing, for now.
    Nothing,
}

/// Whether a posted buffer has been given a message, and whether the sender has been told of it.
#[derive(Default)]
struct Progress {
    is_paired: bool,
    is_reported: bool,
}

/// An early message that has no buffer yet. It is one block.
#[derive(Clone, Copy)]
struct Held {
    header: Header,
    block: StreamBlock,
    origin: BlockSource,
}

/// What the receiver gives back for early messages.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Credit {
    absorbed: u32,
    freed: u32,
}

/// Holds up to [`WINDOW`](crate::put::WINDOW) receives. Before it reads a frame, its caller must have started every
/// landing so far, and have found [`Self::next_held`] empty. The data sockets' bytes are then taken in the order in
/// which they were sent.
pub struct Pairing<S> {
    receives: Receives<S, Progress>,
    /// Every buffer of the receives before this one has been paired.
    oldest_unpaired: u32,
    /// Whether the sender is to hear of every buffer, and whether some may be left of which it has not.
    reports_all: bool,
    owes_reports: bool,
    owes_answer: bool,
    /// The latest landing of a message with blocks still to come, and that message's length.
    unfinished: Option<(Landing<S>, u64)>,
    held: Deque<Held, MAX_EARLY>,
    ring: Ring,
    /// Whether the newest held message is still being read.
    is_filling: bool,
    credit: Credit,
    reported: Credit,
    staging_bytes: u32,
}

impl<S: Copy> Pairing<S> {
    /// The holding ring has `staging_bytes`.
    pub fn new(staging_bytes: u32, first_id: u32) -> Self {
        Self {
            receives: Receives::new(first_id),
            oldest_unpaired: first_id,
            reports_all: false,
            owes_reports: false,
            owes_answer: false,
            unfinished: None,
            held: Deque::new(),
            ring: Ring::new(staging_bytes),
            is_filling: false,
            credit: Credit::default(),
            reported: Credit::default(),
            staging_bytes,
        }
    }

    /// Posts a receive of buffers with their tags and sizes, and returns its id. `None` means "not yet".
    pub fn post(
        &mut self,
        buffers: impl ExactSizeIterator<Item = (S, i32, u64)>,
    ) -> Result<Option<u32>, Error> {
        if !self.receives.has_room(buffers.len())? {
            return Ok(None);
        }
        self.owes_reports = self.reports_all;
        Ok(Some(self.receives.post(buffers, false)))
    }

    pub fn hear_question(&mut self, Question { wants_ready, .. }: Question) {
        (self.reports_all, self.owes_reports, self.owes_answer) = (wants_ready, wants_ready, true);
    }

    /// Whether the sender has asked for ready records.
    pub fn reports_all(&self) -> bool {
        self.reports_all
    }

    /// Takes a [`Frame::Message`] or a [`Frame::More`].
    pub fn hear(&mut self, frame: Frame) -> Result<Arrival<S>, Error> {
        match (frame, self.unfinished) {
            (Frame::Message(header, block), None) => self.begin_message(header, block),
            (Frame::More(block), Some((last, total))) => {
                let (offset, origin) = (last.offset + u64::from(last.block.len), origin_of(block));
                self.land(Landing { offset, block, origin, ..last }, total).map(Arrival::Land)
            }
            _ => Err(Error::Protocol("a frame out of place")),
        }
    }

    /// The bytes of the latest [`Arrival::Hold`] are in the ring.
    pub fn filled_ring(&mut self) {
        self.is_filling = false;
    }

    /// The oldest held message, once it has a buffer.
    pub fn next_held(&mut self) -> Result<Option<Landing<S>>, Error> {
        let is_whole = self.held.len() > usize::from(self.is_filling);
        let Some(&Held { header, block, origin }) = self.held.front().filter(|_| is_whole) else {
            return Ok(None);
        };
        let landing = self.pair(header, block, origin)?;
        if landing.is_some() {
            self.held.pop_front();
        }
        Ok(landing)
    }

    /// A held message has been copied out. They must be in order.
    pub fn taken_from_ring(&mut self, room: Room, len: u32) {
        self.ring.give_back(room);
        self.credit.freed = self.credit.freed.wrapping_add(Ring::cost(len));
    }

    /// A block's bytes are in their buffer. The blocks of a message must be in order.
    pub fn landed(&mut self, landing: &Landing<S>) {
        if landing.ends_message {
            self.receives.fill_one(landing.receive);
        }
    }

    /// The next frame that the sender is owed.
    pub fn next_report(&mut self) -> Option<Frame> {
        if !(self.reports_all || self.owes_answer) {
            return None;
        }
        let unreported =
            if self.owes_reports { self.find_unpaired(|buffer| !buffer.progress.is_reported) } else { None };
        self.owes_reports = unreported.is_some();
        // The sender counts its early messages off against the buffers that it hears of, so it must first hear of those that
        // need none.
        let Credit { absorbed, freed } = self.credit;
        let is_due = unreported.is_some()
            || absorbed.wrapping_sub(self.reported.absorbed) as usize >= MAX_EARLY / 4
            || freed.wrapping_sub(self.reported.freed) >= credit(self.staging_bytes) / 4;
        let is_answer = core::mem::take(&mut self.owes_answer);
        if is_answer || (is_due && self.credit != self.reported) {
            self.reported = self.credit;
            return Some(Frame::Credit { absorbed, freed, is_answer });
        }
        let (receive, index) = unreported?;
        let buffer = &mut self.receives.buffers_mut(receive)[index];
        buffer.progress.is_reported = true;
        Some(Frame::Ready { receive, tag: buffer.tag, len: buffer.size })
    }

    /// The sizes of a receive once it is done. That ends it: its id is stale afterwards.
    pub fn take(&mut self, id: u32) -> Result<Option<Sizes>, Error> {
        self.receives.take(id, true)
    }

    /// Whether no receive is open.
    pub fn is_idle(&self) -> bool {
        self.receives.is_idle()
    }

    /// Whether a posted buffer has a block that has not been announced.
    pub fn awaits_frames(&self) -> bool {
        self.oldest_unpaired != self.receives.next_id || self.unfinished.is_some()
    }

    /// Whether any early message waits for its buffer.
    pub fn holds_messages(&self) -> bool {
        !self.held.is_empty()
    }

    /// The sinks of all open receives.
    pub fn open_sinks(&self) -> impl Iterator<Item = &S> {
        self.receives.open_sinks()
    }

    /// The oldest buffer without a message that is wanted.
    fn find_unpaired(&self, is_wanted: impl Fn(&Posted<S, Progress>) -> bool) -> Option<(u32, usize)> {
        let count = self.receives.next_id.wrapping_sub(self.oldest_unpaired);
        (0..count).map(|step| self.oldest_unpaired.wrapping_add(step)).find_map(|id| {
            let buffers = self.receives.buffers(id);
            Some((id, buffers.iter().position(|buffer| !buffer.progress.is_paired && is_wanted(buffer))?))
        })
    }

    fn begin_message(&mut self, header: Header, block: StreamBlock) -> Result<Arrival<S>, Error> {
        let mut origin = origin_of(block);
        let can_be_held =
            header.total == block.len.into() && (origin == BlockSource::DataSockets || block.len <= SHORT);
        if header.is_early && !can_be_held {
            return Err(Error::Protocol("an early message that is too long"));
        }
        if (!header.is_early || self.held.is_empty())
            && let Some(landing) = self.pair(header, block, origin)?
        {
            if header.is_early && origin == BlockSource::ControlSocket {
                self.credit.freed = self.credit.freed.wrapping_add(Ring::cost(block.len));
            }
            return Ok(Arrival::Land(landing));
        }
        if !header.is_early {
            return Err(Error::Protocol("a message for a buffer that is not posted"));
        }
        const NO_CREDIT: Error = Error::Protocol("an early message without credit");
        let mut arrival = Arrival::Nothing;
        if origin == BlockSource::ControlSocket {
            let room = self.ring.take(block.len).ok_or(NO_CREDIT)?;
            (origin, arrival, self.is_filling) =
                (BlockSource::Held(room), Arrival::Hold { at: room.at, len: block.len }, true);
        }
        self.held.push_back(Held { header, block, origin }).map_err(|_| NO_CREDIT)?;
        Ok(arrival)
    }

    /// Gives a message its buffer, if that has been posted.
    fn pair(
        &mut self,
        header: Header,
        block: StreamBlock,
        origin: BlockSource,
    ) -> Result<Option<Landing<S>>, Error> {
        let suits = |buffer: &Posted<S, Progress>| header.order == Matching::Next || buffer.tag == header.tag;
        let Some((id, index)) = self.find_unpaired(suits) else { return Ok(None) };
        let buffer = &mut self.receives.buffers_mut(id)[index];
        if buffer.tag != header.tag {
            return Err(Error::OutOfOrder);
        }
        if header.total > buffer.size {
            return Err(Error::SendTooLarge { send: header.total, receive: buffer.size });
        }
        (buffer.size, buffer.progress.is_paired) = (header.total, true);
        let landing =
            Landing { sink: buffer.sink, offset: 0, block, origin, receive: id, ends_message: true };
        if !buffer.progress.is_reported {
            self.credit.absorbed = self.credit.absorbed.wrapping_add(1);
        }
        self.oldest_unpaired = self.find_unpaired(|_| true).map_or(self.receives.next_id, |(id, _)| id);
        // A held message is whole, and may find its buffer between the blocks of a message with another tag.
        let unfinished = self.unfinished;
        let landing = self.land(landing, header.total)?;
        self.unfinished = self.unfinished.or(unfinished);
        Ok(Some(landing))
    }

    /// Checks a block against its message of `total` bytes.
    fn land(&mut self, mut landing: Landing<S>, total: u64) -> Result<Landing<S>, Error> {
        let (len, left) = (landing.block.len, total - landing.offset);
        if len > longest_block(self.staging_bytes) || u64::from(len) > left || (len == 0 && left > 0) {
            return Err(Error::Protocol("a block that does not fit its message"));
        }
        landing.ends_message = u64::from(len) == left;
        self.unfinished = (!landing.ends_message).then_some((landing, total));
        Ok(landing)
    }
}

fn origin_of(block: StreamBlock) -> BlockSource {
    if block.data_sockets.is_empty() { BlockSource::ControlSocket } else { BlockSource::DataSockets }
}
