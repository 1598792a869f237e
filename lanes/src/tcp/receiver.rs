//! Reads each block into its buffer, or into host memory from which it is then copied there.

use std::net::IpAddr;
use std::sync::Arc;

use heapless::Deque;
use putlane_core::base::time::Instant;
use putlane_core::put::stream::{self, Arrival, Frame, Landing, Origin, Ring, Room};
use putlane_platform::cuda::Direction;
use putlane_platform::host::{HostCopy, Pages, Side, Stores};
use putlane_platform::os::clock;
use putlane_platform::os::socket::FrameSocket;
use putlane_platform::{Error, Result};

use super::fabric::TcpResources;
use super::offers::Offers;
use super::streams::{BLOCKS, Marks, Streams};
use super::trunk::{Inlet, Reading};
use crate::memory::copies::{Copies, LocalBuffer, LocalCopy};

/// Where the sockets put a block.
#[derive(Clone, Copy)]
enum Place {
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
    Trunk {
        payload: u32,
    },
    Streams(Marks),
    /// Its bytes are in their place, and the copy from there has not begun.
    Read,
    Copy(LocalCopy),
}

struct Arriving {
    landing: Landing<LocalBuffer>,
    place: Place,
    stage: Stage,
}

/// A broken socket is no error of a call, and shows in [`Self::fault`].
pub struct TcpReceiver {
    pub protocol: stream::Receiver<LocalBuffer>,
    /// A block for which there is no room yet. No frame is read past it.
    waiting: Option<Landing<LocalBuffer>>,
    blocks: Deque<Arriving, BLOCKS>,
    inlet: Inlet,
    streams: Streams,
    offers: Offers,
    /// Whether the sender has retired streams on which something may be left to read.
    is_narrowing: bool,
    /// The tick of the clock in which the offers were last tended.
    tended: Instant,
    /// The holding ring, and from `bounce_at` on the bounce ring. It is dropped after the streams.
    pages: Pages,
    bounce_at: u64,
    bounce: Ring,
    staging: Ring,
    polled_up_to: u64,
    fault: Option<Error>,
}

impl TcpReceiver {
    /// Streams are offered at `addresses`. Host buffers of up to `polled_up_to` bytes are written in whole words.
    pub fn new(
        resources: Arc<TcpResources>,
        trunk: &mut FrameSocket,
        (staging_bytes, first_id): (u32, u32),
        addresses: Vec<IpAddr>,
        polled_up_to: u64,
    ) -> Result<Self> {
        let longest_bounced = polled_up_to.min(stream::longest_block(staging_bytes).into()) as u32;
        let bounce_bytes = 4 * longest_bounced.next_power_of_two().max(64);
        Ok(Self {
            protocol: stream::Receiver::new(staging_bytes, first_id),
            waiting: None,
            blocks: Deque::new(),
            inlet: Inlet::new(trunk, Side::Receiver),
            streams: Streams::new(resources, Side::Receiver),
            offers: Offers::new(addresses),
            is_narrowing: false,
            tended: Instant::default(),
            pages: Pages::new((staging_bytes + bounce_bytes) as usize)?,
            bounce_at: staging_bytes.into(),
            bounce: Ring::new(bounce_bytes),
            staging: Ring::new(staging_bytes),
            polled_up_to,
            fault: None,
        })
    }

    /// Advances every open receive.
    ///
    /// # Safety
    /// The buffer of every receive in [`Self::protocol`] must stay writable until it is done, or until [`Self::sever`].
    pub unsafe fn progress(
        &mut self,
        trunk: &mut FrameSocket,
        copies: &mut Copies,
        reading: Reading,
    ) -> Result<()> {
        self.finish_blocks(copies)?;
        self.inlet.begin(reading);
        while self.read_on(trunk, copies)? {}
        let has_work = self.streams.schedule();
        self.report(trunk);
        if has_work {
            self.streams.assist(copies);
        }
        self.finish_blocks(copies)?;
        self.close_drained_streams();
        Ok(())
    }

    /// Whether the oldest block can still arrive although the trunk has ended. A sender may close as soon as the kernel has
    /// its bytes, and those on the streams may then take long.
    pub fn is_busy(&self) -> bool {
        match self.blocks.front().map(|block| block.stage) {
            None | Some(Stage::Trunk { .. }) => false,
            Some(Stage::Streams(_)) => self.streams.fault().is_none(),
            Some(Stage::Read | Stage::Copy(_)) => true,
        }
    }

    /// Whether it has streams, or has offered them.
    pub fn is_wide(&self) -> bool {
        !self.streams.set().is_empty() || !self.offers.is_empty()
    }

    /// Why the sender can no longer be reached, if that is so.
    pub fn fault(&self) -> Option<&Error> {
        self.fault.as_ref().or_else(|| self.streams.fault())
    }

    /// Gives back the pages of the rings, unless they hold something. True if it has.
    pub fn trim(&mut self) -> bool {
        let is_empty = self.blocks.is_empty() && self.waiting.is_none() && !self.protocol.holds_messages();
        if is_empty {
            self.pages.trim();
        }
        is_empty
    }

    /// No buffer is written afterwards, provided that [`Self::progress`] is not called again.
    pub fn sever(&mut self, copies: &mut Copies) {
        self.streams.close();
        self.offers.withdraw();
        let stages = std::iter::from_fn(|| self.blocks.pop_front()).map(|block| block.stage);
        copies
            .drain(stages.filter_map(|stage| if let Stage::Copy(copy) = stage { Some(copy) } else { None }));
    }

    /// Takes one step towards the next block. False if there is none to take now.
    fn read_on(&mut self, trunk: &mut FrameSocket, copies: &mut Copies) -> Result<bool> {
        let is_between_frames = self.inlet.finish_payload(trunk);
        if is_between_frames {
            self.protocol.filled_ring();
        }
        if self.waiting.is_none() {
            self.waiting = self.protocol.next_held()?;
        }
        if let Some(landing) = self.waiting {
            let has_started = self.start_block(landing, copies)?;
            self.waiting.take_if(|_| has_started);
            return Ok(has_started);
        }
        if !is_between_frames || !(self.protocol.awaits_frames() || self.inlet.has_more()) {
            return Ok(false);
        }
        let Some(frame) = self.inlet.next_frame(trunk)? else { return Ok(false) };
        match frame {
            Frame::Widen { round, streams } => {
                self.close_drained_streams();
                if self.streams.set().is_empty() {
                    let say = &mut |frame: Frame| say(trunk, &mut self.fault, &frame.encode());
                    self.offers.make(round, streams, &self.streams, clock::last_tick(), say);
                }
            }
            Frame::Narrow => {
                self.offers.withdraw();
                self.is_narrowing = !self.streams.set().is_empty();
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
    fn start_block(&mut self, landing: Landing<LocalBuffer>, copies: &mut Copies) -> Result<bool> {
        let Some(place) = self.find_place(&landing) else { return Ok(false) };
        let (to, len) = match place {
            Place::Direct => (landing.sink.address + landing.offset, landing.block.len),
            Place::Bounced(room) => (self.bounced(room), landing.block.len),
            Place::Staged(room) => (copies.staged_address(room.at, landing.block.len)?, landing.block.len),
        };
        // SAFETY: promised to `progress`. The protocol has checked that the block fits its buffer, and it keeps its room
        // in a ring until it has landed.
        let stage = unsafe {
            match landing.origin {
                Origin::Trunk => Stage::Trunk { payload: self.inlet.expect(to, len) },
                Origin::Streams => Stage::Streams(self.streams.queue(landing.block, to)?),
                Origin::Held(room) => {
                    copy_words(to, self.pages.address() + u64::from(room.at), len);
                    self.protocol.taken_from_ring(room, len);
                    Stage::Read
                }
            }
        };
        let _ = self.blocks.push_back(Arriving { landing, place, stage });
        Ok(true)
    }

    fn find_place(&mut self, Landing { sink, block, origin, .. }: &Landing<LocalBuffer>) -> Option<Place> {
        let is_polled = sink.len <= self.polled_up_to && !matches!(origin, Origin::Held(_));
        match sink.queue {
            _ if self.blocks.is_full() => None,
            _ if block.len == 0 => Some(Place::Direct),
            Some(_) => self.staging.take(block.len).map(Place::Staged),
            None if is_polled => self.bounce.take(block.len).map(Place::Bounced),
            None => Some(Place::Direct),
        }
    }

    fn finish_blocks(&mut self, copies: &mut Copies) -> Result<()> {
        let bounce_ring = self.pages.address() + self.bounce_at;
        for Arriving { landing: Landing { sink, offset, block, .. }, place, stage } in &mut self.blocks {
            match stage {
                Stage::Copy(_) => continue,
                Stage::Trunk { payload } if !self.inlet.has_read(*payload) => break,
                Stage::Streams(marks) if !self.streams.has_passed(marks) => break,
                _ => *stage = Stage::Read,
            }
            // SAFETY: as in `start_block`.
            let copy = unsafe {
                match *place {
                    Place::Direct => Some(LocalCopy::Finished),
                    Place::Bounced(room) => {
                        copy_words(sink.address + *offset, bounce_ring + u64::from(room.at), block.len);
                        Some(LocalCopy::Finished)
                    }
                    Place::Staged(room) => {
                        copies.stage(Direction::In, sink, *offset, room.at, block.len.into())?
                    }
                }
            };
            let Some(copy) = copy else { break };
            *stage = Stage::Copy(copy);
        }
        while let Some(&Arriving { ref landing, place, stage: Stage::Copy(copy) }) = self.blocks.front()
            && copies.is_done(copy)?
        {
            self.protocol.landed(landing);
            match place {
                Place::Direct => {}
                Place::Bounced(room) => self.bounce.give_back(room),
                Place::Staged(room) => self.staging.give_back(room),
            }
            self.blocks.pop_front();
        }
        Ok(())
    }

    /// Sends the sender all that it is owed, in as few writes as will do.
    fn report(&mut self, trunk: &mut FrameSocket) {
        let mut bytes = heapless::Vec::<u8, 1024>::new();
        let mut add = |frame: Frame| {
            if bytes.len() + Frame::MAX_BYTES > bytes.capacity() {
                say(trunk, &mut self.fault, &bytes);
                bytes.clear();
            }
            let _ = bytes.extend_from_slice(&frame.encode());
        };
        std::iter::from_fn(|| self.protocol.next_report()).for_each(&mut add);
        if !self.offers.is_empty() {
            let now = clock::last_tick();
            if std::mem::replace(&mut self.tended, now) != now {
                self.offers.tend(&mut self.streams, now, &mut add);
            }
        }
        say(trunk, &mut self.fault, &bytes);
    }

    fn close_drained_streams(&mut self) {
        if self.is_narrowing
            && self.blocks.is_empty()
            && self.waiting.is_none()
            && !self.protocol.holds_messages()
        {
            self.is_narrowing = false;
            self.streams.close();
        }
    }

    fn bounced(&self, room: Room) -> u64 {
        self.pages.address() + self.bounce_at + u64::from(room.at)
    }
}

/// Sends frames as a control message is sent, behind any that wait.
fn say(trunk: &mut FrameSocket, fault: &mut Option<Error>, frames: &[u8]) {
    if fault.is_none() {
        *fault = if frames.is_empty() { trunk.flush() } else { trunk.send(frames, None) }.err();
    }
}

/// # Safety
/// As [`HostCopy::run`].
unsafe fn copy_words(to: u64, from: u64, len: u32) {
    let copy = HostCopy {
        to: to as *mut u8,
        from: from as *const u8,
        len: len as usize,
        stores: Stores::WholeWords,
    };
    // SAFETY: the caller's promise.
    unsafe { copy.run() }
}
