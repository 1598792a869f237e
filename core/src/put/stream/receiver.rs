//! Reads each block into its buffer, or into host memory from which it is then copied there.

use heapless::{Deque, Vec};

use super::acknowledge::Unacknowledged;
use super::block::{BLOCKS, SocketSet, longest_block};
use super::control_socket::{Harvest, Inlet, Outlet};
use super::data_sockets::{SocketMarks, SocketWatch};
use super::frame::Frame;
use super::machine::{Buffer, End, Machine, Reading};
use super::offers::Offers;
use super::pairing::{Arrival, BlockSource, Landing, Pairing};
use super::ring::{Ring, Room};
use crate::Error;
use crate::link::silence::{Patience, Waiting};
use crate::memory::region::Span;
use crate::put::Sizes;

/// The sizes of a receiver's rings. The holding ring and the bounce ring share a range of host memory.
#[derive(Clone, Copy)]
pub struct ReceiverRings {
    /// The size of the holding ring, and of the staging ring.
    pub staging_bytes: u32,
    /// The program may poll a buffer of up to this length, which is therefore written in whole words.
    pub polled_up_to: u64,
}

impl ReceiverRings {
    /// The length of that range.
    pub fn host_bytes(self) -> usize {
        self.staging_bytes as usize + self.bounce_bytes() as usize
    }

    fn bounce_bytes(self) -> u32 {
        let longest = self.polled_up_to.min(longest_block(self.staging_bytes).into()) as u32;
        4 * longest.next_power_of_two().max(64)
    }
}

/// Where the sockets put a block.
#[derive(Clone, Copy)]
enum Destination {
    /// In its buffer.
    Direct,
    /// In the bounce ring. The kernel's copy could tear a word that NCCL's LL kernels poll.
    Bounced(Room),
    /// In the pinned staging ring, for a buffer in GPU memory.
    Staged(Room),
}

/// What a block waits for.
#[derive(Clone, Copy)]
enum Stage<C> {
    ControlSocket {
        payload: u32,
    },
    DataSockets(SocketMarks),
    /// Its bytes are in their place, and the copy from there has not begun.
    Read,
    Copy(C),
    Landed,
}

struct Arriving<B, C> {
    landing: Landing<B>,
    place: Destination,
    stage: Stage<C>,
}

/// The receiving end. A broken socket is no error of the call that meets it, but the [loss](Self::loss) of the peer. After
/// an error, only [`End::sever`] may be called.
pub struct Receiver<M: Machine> {
    pairing: Pairing<M::Buffer>,
    /// A block for which there is no room yet. No frame is read past it.
    waiting: Option<Landing<M::Buffer>>,
    blocks: Deque<Arriving<M::Buffer, M::Copy>, BLOCKS>,
    inlet: Inlet<M::Error>,
    outlet: Outlet<M::Error>,
    unacknowledged: Unacknowledged,
    offers: Offers,
    watch: SocketWatch,
    rings: ReceiverRings,
    /// The address of the holding ring, which the bounce ring follows.
    holding_at: u64,
    bounce: Ring,
    staging: Ring,
    lost: Option<M::Error>,
}

impl<M: Machine> Receiver<M> {
    /// It is given [`ReceiverRings::host_bytes`] at `holding_at`.
    pub fn new(rings: ReceiverRings, holding_at: u64, first_id: u32) -> Self {
        Self {
            pairing: Pairing::new(rings.staging_bytes, first_id),
            waiting: None,
            blocks: Deque::new(),
            inlet: Inlet::new(),
            outlet: Outlet::new(),
            unacknowledged: Unacknowledged::default(),
            offers: Offers::default(),
            watch: SocketWatch::default(),
            rings,
            holding_at,
            bounce: Ring::new(rings.bounce_bytes()),
            staging: Ring::new(rings.staging_bytes),
            lost: None,
        }
    }

    /// Posts a receive of buffers with their tags, and returns its id. `None` means "not yet".
    pub fn post(
        &mut self,
        buffers: impl ExactSizeIterator<Item = (M::Buffer, i32)>,
    ) -> Result<Option<u32>, Error> {
        self.pairing.post(buffers.map(|(sink, tag)| (sink, tag, sink.span().len)))
    }

    /// The sizes of a receive once it is done. That ends it: its id is stale afterwards.
    pub fn take(&mut self, id: u32) -> Result<Option<Sizes>, Error> {
        self.pairing.take(id)
    }

    /// Whether a block is on its way that needs nothing more from the control socket. A sender may close as soon as the
    /// kernel has its bytes, and those on the data sockets may then take long.
    pub fn is_landing(&self) -> bool {
        match self.blocks.front().map(|block| block.stage) {
            None => self.waiting.is_some(),
            Some(Stage::ControlSocket { .. }) => false,
            Some(_) => true,
        }
    }

    /// Why no open receive will be done, if that is so, just after [`End::listen`].
    pub fn loss(&self, io: &M) -> Option<M::Error> {
        match self.blocks.front().map(|block| block.stage) {
            _ if self.lost.is_some() => self.lost.clone(),
            // The fault is read first, since a thread may finish this piece and fail on the next in between.
            Some(Stage::DataSockets(marks)) => {
                let behind = || self.offers.sockets.behind(io, &marks);
                behind().iter().find_map(|index| io.fault(index).filter(|_| behind().has(index)))
            }
            _ => self.inlet.ending.clone().filter(|_| !self.is_landing()),
        }
    }

    /// The sinks of all open receives.
    pub fn open_sinks(&self) -> impl Iterator<Item = &M::Buffer> {
        self.pairing.open_sinks()
    }

    /// Takes one step towards the next block. False if there is none to take now.
    fn read_on(&mut self, io: &mut M) -> Result<bool, M::Error> {
        let is_between_frames = self.inlet.finish_payload(io);
        if is_between_frames {
            self.pairing.filled_ring();
        }
        if self.waiting.is_none() {
            self.waiting = self.pairing.next_held()?;
        }
        if let Some(landing) = self.waiting {
            let has_started = self.start_block(io, landing)?;
            self.waiting.take_if(|_| has_started);
            return Ok(has_started);
        }
        if !is_between_frames || !(self.pairing.awaits_frames() || self.inlet.has_more(io)) {
            return Ok(false);
        }
        match self.inlet.next_frame(io)? {
            None => return Ok(false),
            Some(Frame::Ask(question)) => {
                self.offers.hear_wish(io, question.data_sockets, self.is_drained());
                self.pairing.hear_question(question);
            }
            Some(frame) => match self.pairing.hear(frame)? {
                Arrival::Land(landing) => self.waiting = Some(landing),
                Arrival::Hold { at, len } => _ = self.inlet.expect(io, self.in_host_rings(at, len)),
                Arrival::Nothing => {}
            },
        }
        Ok(true)
    }

    /// False if there is no room for it yet.
    fn start_block(&mut self, io: &mut M, landing: Landing<M::Buffer>) -> Result<bool, M::Error> {
        if !self.offers.sockets.can_carry(landing.block) {
            // The blocks before it may belong to sends that are done.
            if self.blocks.is_empty() {
                self.lost.get_or_insert(Error::DataSocketReset.into());
            }
            return Ok(false);
        }
        let Some(place) = self.find_place(&landing) else { return Ok(false) };
        let len = landing.block.len;
        let to = match place {
            Destination::Direct => landing.address(),
            Destination::Bounced(room) => self.in_host_rings(self.rings.staging_bytes + room.at, len).base,
            Destination::Staged(room) => io.staged(room.at, len)?,
        };
        let stage = match landing.origin {
            BlockSource::ControlSocket => {
                Stage::ControlSocket { payload: self.inlet.expect(io, Span { base: to, len: len.into() }) }
            }
            BlockSource::DataSockets => Stage::DataSockets(self.offers.sockets.queue(io, landing.block, to)),
            BlockSource::Held(room) => {
                io.copy_words(to, self.in_host_rings(room.at, len));
                self.pairing.taken_from_ring(room, len);
                Stage::Read
            }
        };
        let _ = self.blocks.push_back(Arriving { landing, place, stage });
        Ok(true)
    }

    fn find_place(
        &mut self,
        Landing { sink, block, origin, .. }: &Landing<M::Buffer>,
    ) -> Option<Destination> {
        let is_polled = sink.span().len <= self.rings.polled_up_to && !matches!(origin, BlockSource::Held(_));
        match block.len {
            _ if self.blocks.is_full() => None,
            0 => Some(Destination::Direct),
            len if sink.is_staged() => self.staging.take(len).map(Destination::Staged),
            len if is_polled => self.bounce.take(len).map(Destination::Bounced),
            _ => Some(Destination::Direct),
        }
    }

    fn finish_blocks(&mut self, io: &mut M) -> Result<(), M::Error> {
        let bounce_ring = self.in_host_rings(self.rings.staging_bytes, 0).base;
        for Arriving { landing, place, stage } in &mut self.blocks {
            match stage {
                Stage::Copy(_) | Stage::Landed => continue,
                Stage::ControlSocket { payload } if !self.inlet.has_read(*payload) => break,
                Stage::DataSockets(marks) if !self.offers.sockets.behind(io, marks).is_empty() => break,
                _ => *stage = Stage::Read,
            }
            let len = landing.block.len;
            *stage = match *place {
                Destination::Direct => Stage::Landed,
                Destination::Bounced(room) => {
                    io.copy_words(
                        landing.address(),
                        Span { base: bounce_ring + u64::from(room.at), len: len.into() },
                    );
                    Stage::Landed
                }
                Destination::Staged(room) => match io.stage(&landing.sink, landing.offset, room.at, len)? {
                    Some(copy) => Stage::Copy(copy),
                    None => break,
                },
            };
        }
        while let Some(Arriving { landing, place, stage }) = self.blocks.front() {
            match *stage {
                Stage::Landed => {}
                Stage::Copy(copy) if io.is_copied(copy)? => {}
                _ => break,
            }
            self.pairing.landed(landing);
            match *place {
                Destination::Direct => {}
                Destination::Bounced(room) => self.bounce.give_back(room),
                Destination::Staged(room) => self.staging.give_back(room),
            }
            self.blocks.pop_front();
        }
        Ok(())
    }

    /// Sends the sender all that it is owed, in as few writes as will do. True if anything was written. A write that
    /// fails is no loss, since the sender may have closed with its messages still to be read.
    fn report(&mut self, io: &mut M) -> bool {
        let mut has_spoken = false;
        loop {
            while self.outlet.has_room(io)
                && let Some(frame) = self.offers.next_frame(io).or_else(|| self.pairing.next_report())
            {
                self.outlet.push(frame, Span::default());
            }
            if !self.outlet.flush(io) {
                return has_spoken;
            }
            has_spoken = true;
        }
    }

    fn acknowledge(&mut self, io: &mut M, reading: Reading, has_spoken: bool) {
        let Harvest { has_frames, ends_payload, ends_control_message, was_empty } = self.inlet.harvest;
        // While we send ready records, a send is not done before our acknowledgement, and neither is a control message.
        let is_awaited = ends_control_message || (self.pairing.reports_all() && (has_frames || ends_payload));
        if has_frames || ends_payload {
            self.unacknowledged = Unacknowledged::JustRead;
        }
        let is_due =
            is_awaited || (was_empty && self.unacknowledged.is_due(reading == Reading::Everything, io.now()));
        if is_due && !has_spoken {
            io.acknowledge();
        }
        if is_due || has_spoken {
            self.unacknowledged = Unacknowledged::None;
        }
    }

    fn in_host_rings(&self, at: u32, len: u32) -> Span {
        Span { base: self.holding_at + u64::from(at), len: len.into() }
    }
}

impl<M: Machine> End<M> for Receiver<M> {
    fn listen(&mut self, io: &mut M, reading: Reading) -> Result<(), M::Error> {
        self.finish_blocks(io)?;
        self.inlet.begin(reading);
        while self.read_on(io)? {}
        let has_work = self.offers.sockets.schedule(io);
        self.offers.tend(io);
        let has_spoken = self.report(io);
        self.acknowledge(io, reading, has_spoken);
        if has_work {
            io.assist();
        }
        self.finish_blocks(io)?;
        if self.is_drained() {
            self.offers.close_finished(io, reading);
        }
        Ok(())
    }

    fn send_control_messages(&mut self, io: &mut M) -> u64 {
        self.outlet.flush(io);
        self.outlet.backlog(io)
    }

    #[inline]
    fn watch(&mut self, io: &mut M, patience: Patience) {
        if self.watch.looks.is_due(io.now(), patience) && self.lost.is_none() {
            let waiting = if self.pairing.is_idle() { Waiting::Nothing } else { Waiting::ToReceive };
            self.lost = self
                .watch
                .look(io, patience, waiting, self.offers.sockets.busy(io))
                .err()
                .map(M::Error::from);
        }
    }

    fn ending(&self) -> Option<&M::Error> {
        self.lost.as_ref().or(self.inlet.ending.as_ref())
    }

    /// With a receive open, listening would write the program's memory while it makes no call.
    fn needs_tending(&self) -> bool {
        self.pairing.is_idle() && self.offers.is_in_round()
    }

    fn is_behind(&self) -> bool {
        self.pairing.holds_messages() || self.inlet.ends_within_next_message()
    }

    fn is_drained(&self) -> bool {
        self.blocks.is_empty() && self.waiting.is_none() && !self.pairing.holds_messages()
    }

    fn sever(&mut self, io: &mut M) -> Vec<M::Copy, BLOCKS> {
        self.outlet.say_last_words(io);
        self.offers.sockets.close(io, SocketSet::ALL);
        self.offers = Offers::default();
        let blocks = core::mem::take(&mut self.blocks).into_iter();
        blocks
            .filter_map(|block| if let Stage::Copy(copy) = block.stage { Some(copy) } else { None })
            .collect()
    }
}
