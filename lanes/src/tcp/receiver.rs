//! Reads each block into its buffer, or into host memory from which it is then copied there.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use heapless::Deque;
use putlane_core::base::time::Instant;
use putlane_core::memory::region::RegionKey;
use putlane_core::put::Sizes;
use putlane_core::put::stream::{self, Arrival, BlockSource, Frame, Landing, Ring, Room};
use putlane_platform::cuda::Direction;
use putlane_platform::host::{HostCopy, Pages, Side, Stores};
use putlane_platform::os::clock;
use putlane_platform::os::socket::EnvelopeSocket;
use putlane_platform::{Error, Result};

use super::control_socket::{Inlet, Reading};
use super::data_sockets::{BLOCKS, DataSockets, SocketMarks};
use super::offers::SocketOffers;
use super::resources::TcpResources;
use crate::link::control::Until;
use crate::link::path::{Described, Path, ReceivePath};
use crate::link::{FIRST_ID, Link};
use crate::memory::copies::{LocalBuffer, LocalCopy};

/// Where the sockets put a block.
#[derive(Clone, Copy)]
enum BlockDestination {
    /// In its buffer.
    Direct,
    /// In the bounce ring. The kernel's copy could tear a word that NCCL's LL kernels poll.
    Bounced(Room),
    /// In the pinned staging ring, for a buffer in GPU memory.
    Staged(Room),
}

/// What a block waits for.
#[derive(Clone, Copy)]
enum Stage {
    ControlSocket {
        payload: u32,
    },
    DataSockets(SocketMarks),
    /// Its bytes are in their place, and the copy from there has not begun.
    Read,
    Copy(LocalCopy),
}

struct Arriving {
    landing: Landing<LocalBuffer>,
    place: BlockDestination,
    stage: Stage,
}

/// The receiving path on `tcp`. A broken socket is no error of the call that meets it, but the loss of the peer.
pub struct TcpReceiver {
    protocol: stream::Receiver<LocalBuffer>,
    /// A block for which there is no room yet. No frame is read past it.
    waiting: Option<Landing<LocalBuffer>>,
    blocks: Deque<Arriving, BLOCKS>,
    inlet: Inlet,
    data_sockets: DataSockets,
    offers: SocketOffers,
    /// Whether the sender has retired data sockets on which something may be left to read.
    is_closing_sockets: bool,
    /// The tick of the clock in which the offers were last tended.
    tended: Instant,
    /// The holding ring, and from `bounce_at` on the bounce ring. It is dropped after the data sockets.
    pages: Pages,
    bounce_at: u64,
    bounce: Ring,
    staging: Ring,
    /// Why nothing more can be written on the control socket.
    fault: Option<Error>,
    /// Whether a receive was posted since the rings were last trimmed.
    is_used: bool,
    link: Link,
}

impl TcpReceiver {
    /// Data sockets are offered at `addresses`.
    pub fn new(
        mut link: Link,
        resources: Arc<TcpResources>,
        staging_bytes: u32,
        addresses: Vec<IpAddr>,
    ) -> Result<Self> {
        let polled_up_to = link.resources.profile.polled_up_to;
        let longest_bounced = polled_up_to.min(stream::longest_block(staging_bytes).into()) as u32;
        let bounce_bytes = 4 * longest_bounced.next_power_of_two().max(64);
        Ok(Self {
            protocol: stream::Receiver::new(staging_bytes, FIRST_ID),
            waiting: None,
            blocks: Deque::new(),
            inlet: Inlet::new(&mut link.control.socket, Side::Receiver),
            data_sockets: DataSockets::new(resources, Side::Receiver),
            offers: SocketOffers::new(addresses),
            is_closing_sockets: false,
            tended: Instant::default(),
            pages: Pages::new((staging_bytes + bounce_bytes) as usize)
                .map_err(|error| link.control.fail(error))?,
            bounce_at: staging_bytes.into(),
            bounce: Ring::new(bounce_bytes),
            staging: Ring::new(staging_bytes),
            fault: None,
            is_used: false,
            link,
        })
    }

    /// Advances every open receive.
    fn progress(&mut self, reading: Reading) -> Result<()> {
        // A path that has been severed has failed or is being dropped, and must write no buffer.
        self.link.control.failure()?;
        self.finish_blocks()?;
        self.inlet.begin(reading);
        while self.read_on()? {}
        let has_work = self.data_sockets.schedule();
        self.report();
        if has_work {
            self.data_sockets.assist(&self.link.copies);
        }
        self.finish_blocks()?;
        self.close_drained_data_sockets();
        Ok(())
    }

    /// Whether the oldest block can still arrive although the control socket has ended. A sender may close as soon as
    /// the kernel has its bytes, and those on the data sockets may then take long.
    fn is_busy(&self) -> bool {
        match self.blocks.front().map(|block| block.stage) {
            None | Some(Stage::ControlSocket { .. }) => false,
            Some(Stage::DataSockets(_)) => self.data_sockets.fault().is_none(),
            Some(Stage::Read | Stage::Copy(_)) => true,
        }
    }

    /// Checks, for a call that is about to answer "not yet", that the peer may still help.
    fn wait_for_peer(&mut self) -> Result<()> {
        self.link.control.check_shared_socket(self.fault.as_ref().or_else(|| self.data_sockets.fault()));
        if self.is_busy() { Ok(()) } else { self.link.control.check_peer() }
    }

    /// Reads all that has come, for a caller that has nobody to return an error to.
    fn read_everything(&mut self) {
        if let Err(error) = self.progress(Reading::Everything) {
            self.fail(error);
        }
    }

    /// Whether no block is on its way into a buffer, or held for one.
    fn is_drained(&self) -> bool {
        self.blocks.is_empty() && self.waiting.is_none() && !self.protocol.holds_messages()
    }

    /// Takes one step towards the next block. False if there is none to take now.
    fn read_on(&mut self) -> Result<bool> {
        let is_between_frames = self.inlet.finish_payload(&mut self.link.control.socket);
        if is_between_frames {
            self.protocol.filled_ring();
        }
        if self.waiting.is_none() {
            self.waiting = self.protocol.next_held()?;
        }
        if let Some(landing) = self.waiting {
            let has_started = self.start_block(landing)?;
            self.waiting.take_if(|_| has_started);
            return Ok(has_started);
        }
        if !is_between_frames || !(self.protocol.awaits_frames() || self.inlet.has_more()) {
            return Ok(false);
        }
        let Some(frame) = self.inlet.next_frame(&mut self.link.control.socket)? else { return Ok(false) };
        match frame {
            Frame::OpenSockets { round, data_sockets } => {
                self.close_drained_data_sockets();
                if self.data_sockets.set().is_empty() {
                    let say = &mut |frame: Frame| {
                        say(&mut self.link.control.socket, &mut self.fault, &frame.encode())
                    };
                    self.offers.make(round, data_sockets, &self.data_sockets, clock::last_tick(), say);
                }
            }
            Frame::CloseSockets => {
                self.offers.withdraw();
                self.is_closing_sockets = !self.data_sockets.set().is_empty();
            }
            _ => match self.protocol.hear(frame)? {
                Arrival::Land(landing) => self.waiting = Some(landing),
                Arrival::Hold { at, len } => {
                    // SAFETY: the room lies in the holding ring, which lives as long as the inlet.
                    unsafe { self.inlet.expect(self.pages.address() + u64::from(at), len) };
                }
                Arrival::Nothing => {}
            },
        }
        Ok(true)
    }

    /// False if there is no room for it yet.
    fn start_block(&mut self, landing: Landing<LocalBuffer>) -> Result<bool> {
        let Some(place) = self.find_place(&landing) else { return Ok(false) };
        let (to, len) = match place {
            BlockDestination::Direct => (landing.sink.address + landing.offset, landing.block.len),
            BlockDestination::Bounced(room) => (self.bounced(room), landing.block.len),
            BlockDestination::Staged(room) => {
                (self.link.copies.staged_address(room.at, landing.block.len)?, landing.block.len)
            }
        };
        // SAFETY: `ReceivePath::post` is promised that the buffer stays writable until the receive is done or severed.
        // The protocol has checked that the block fits it, and the block keeps its room in a ring until it has landed.
        let stage = unsafe {
            match landing.origin {
                BlockSource::ControlSocket => Stage::ControlSocket { payload: self.inlet.expect(to, len) },
                BlockSource::DataSockets => Stage::DataSockets(self.data_sockets.queue(landing.block, to)?),
                BlockSource::Held(room) => {
                    copy_words(to, self.pages.address() + u64::from(room.at), len);
                    self.protocol.taken_from_ring(room, len);
                    Stage::Read
                }
            }
        };
        let _ = self.blocks.push_back(Arriving { landing, place, stage });
        Ok(true)
    }

    fn find_place(
        &mut self,
        Landing { sink, block, origin, .. }: &Landing<LocalBuffer>,
    ) -> Option<BlockDestination> {
        let is_polled =
            sink.len <= self.link.resources.profile.polled_up_to && !matches!(origin, BlockSource::Held(_));
        match sink.queue {
            _ if self.blocks.is_full() => None,
            _ if block.len == 0 => Some(BlockDestination::Direct),
            Some(_) => self.staging.take(block.len).map(BlockDestination::Staged),
            None if is_polled => self.bounce.take(block.len).map(BlockDestination::Bounced),
            None => Some(BlockDestination::Direct),
        }
    }

    fn finish_blocks(&mut self) -> Result<()> {
        let bounce_ring = self.pages.address() + self.bounce_at;
        for Arriving { landing: Landing { sink, offset, block, .. }, place, stage } in &mut self.blocks {
            match stage {
                Stage::Copy(_) => continue,
                Stage::ControlSocket { payload } if !self.inlet.has_read(*payload) => break,
                Stage::DataSockets(marks) if !self.data_sockets.has_passed(marks) => break,
                _ => *stage = Stage::Read,
            }
            // SAFETY: the receive is still open, the block fits its buffer, and it has its room in the ring until it
            // has landed.
            let copy = unsafe {
                match *place {
                    BlockDestination::Direct => Some(LocalCopy::Finished),
                    BlockDestination::Bounced(room) => {
                        copy_words(sink.address + *offset, bounce_ring + u64::from(room.at), block.len);
                        Some(LocalCopy::Finished)
                    }
                    BlockDestination::Staged(room) => {
                        self.link.copies.stage(Direction::In, sink, *offset, room.at, block.len.into())?
                    }
                }
            };
            let Some(copy) = copy else { break };
            *stage = Stage::Copy(copy);
        }
        while let Some(&Arriving { ref landing, place, stage: Stage::Copy(copy) }) = self.blocks.front()
            && self.link.copies.is_done(copy)?
        {
            self.protocol.landed(landing);
            match place {
                BlockDestination::Direct => {}
                BlockDestination::Bounced(room) => self.bounce.give_back(room),
                BlockDestination::Staged(room) => self.staging.give_back(room),
            }
            self.blocks.pop_front();
        }
        Ok(())
    }

    /// Sends the sender all that it is owed, in as few writes as will do.
    fn report(&mut self) {
        let mut bytes = heapless::Vec::<u8, 1024>::new();
        let mut add = |frame: Frame| {
            if bytes.len() + Frame::MAX_BYTES > bytes.capacity() {
                say(&mut self.link.control.socket, &mut self.fault, &bytes);
                bytes.clear();
            }
            let _ = bytes.extend_from_slice(&frame.encode());
        };
        std::iter::from_fn(|| self.protocol.next_report()).for_each(&mut add);
        if !self.offers.is_empty() {
            let now = clock::last_tick();
            if std::mem::replace(&mut self.tended, now) != now {
                self.offers.tend(&mut self.data_sockets, now, &mut add);
            }
        }
        say(&mut self.link.control.socket, &mut self.fault, &bytes);
    }

    fn close_drained_data_sockets(&mut self) {
        if self.is_closing_sockets && self.is_drained() {
            self.is_closing_sockets = false;
            self.data_sockets.close();
        }
    }

    fn bounced(&self, room: Room) -> u64 {
        self.pages.address() + self.bounce_at + u64::from(room.at)
    }
}

impl Path for TcpReceiver {
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }

    fn read_control(&mut self, until: Until) {
        self.read_everything();
        self.link.control.read(until, |_, _| Ok(None));
    }

    fn sever(&mut self) {
        self.data_sockets.close();
        self.offers.withdraw();
        let stages = std::iter::from_fn(|| self.blocks.pop_front()).map(|block| block.stage);
        self.link
            .copies
            .drain(stages.filter_map(|stage| if let Stage::Copy(copy) = stage { Some(copy) } else { None }));
    }

    fn tend(&mut self) -> Option<Duration> {
        if self.link.is_idle() {
            // With a receive open, reading would write the program's memory while it makes no call.
            if self.protocol.is_idle() && !(self.data_sockets.set().is_empty() && self.offers.is_empty()) {
                self.read_everything();
            }
            if self.is_used && self.is_drained() {
                self.is_used = false;
                self.pages.trim();
            }
        }
        None
    }
}

impl ReceivePath for TcpReceiver {
    fn post(&mut self, buffers: &[Described], _: bool) -> Result<Option<u32>> {
        self.link.control.failure()?;
        self.is_used = true;
        let id = self.protocol.post(buffers.iter().map(|&(sink, target)| (sink, target.tag, sink.len)))?;
        if id.is_none() {
            self.progress(Reading::Needed)?;
            self.wait_for_peer()?;
        }
        Ok(id)
    }

    fn test(&mut self, id: u32) -> Result<Option<Sizes>> {
        self.progress(Reading::Needed)?;
        let sizes = self.protocol.take(id)?;
        if sizes.is_none() {
            self.wait_for_peer()?;
        }
        Ok(sizes)
    }

    fn uses(&self, region: RegionKey) -> bool {
        self.protocol.open_sinks().any(|buffer| buffer.region == region)
    }
}

/// Sends frames as a control message is sent, behind any that wait.
fn say(control_socket: &mut EnvelopeSocket, fault: &mut Option<Error>, frames: &[u8]) {
    if fault.is_none() {
        *fault =
            if frames.is_empty() { control_socket.flush() } else { control_socket.send(frames, None) }.err();
    }
}

/// # Safety
/// `from` must be readable and `to` writable for `len` bytes, and the two must not overlap.
unsafe fn copy_words(to: u64, from: u64, len: u32) {
    let copy = HostCopy {
        to: to as *mut u8,
        from: from as *const u8,
        len: len as usize,
        stores: Stores::WholeWords,
    };
    // SAFETY: the caller vouches for both ranges.
    unsafe { copy.run() }
}
