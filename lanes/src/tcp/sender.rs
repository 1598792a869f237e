//! Cuts messages into blocks, stages those in GPU memory, and hands each to the trunk or the streams.

use std::sync::Arc;

use heapless::Deque;
use putlane_core::base::time::Instant;
use putlane_core::put::stream::{
    self, Admission, Block, Frame, Header, Order, Ring, Room, SHORT, StreamSet, Striper,
};
use putlane_platform::cuda::Direction;
use putlane_platform::host::Side;
use putlane_platform::os::clock;
use putlane_platform::os::socket::FrameSocket;
use putlane_platform::{Error, Result};

use super::dialler::Dialler;
use super::fabric::TcpResources;
use super::streams::{BLOCKS, Marks, Streams};
use super::trunk::{Inlet, Outlet, Reading};
use crate::memory::copies::{Copies, LocalBuffer, LocalCopy};

/// Sends that may be waiting for their turn.
const SENDS: usize = 256;

/// A message with blocks still to cut.
struct Outgoing {
    source: LocalBuffer,
    admission: Admission,
    /// The bytes that are in blocks already.
    cut: u64,
}

/// A block on its way.
struct Leaving {
    /// For a message's first block.
    header: Option<Header>,
    may_use_streams: bool,
    ends_message: bool,
    /// Its bytes, in host memory.
    address: u64,
    len: u32,
    /// For one from GPU memory: its place in the staging ring, and the copy that fills it.
    staged: Option<(Room, LocalCopy)>,
    /// Once it has been announced: where it ends on the trunk and on its streams.
    trunk_end: u64,
    marks: Marks,
}

/// Sends finish in order. A broken socket is no error of a call, and shows in [`Self::fault`].
pub struct TcpSender {
    protocol: stream::Sender,
    sends: Deque<Outgoing, SENDS>,
    blocks: Deque<Leaving, BLOCKS>,
    /// How many of the oldest blocks have been announced.
    announced: usize,
    next_id: u32,
    done: u32,
    staging: Ring,
    inlet: Inlet,
    outlet: Outlet,
    streams: Streams,
    striper: Striper,
    dialler: Dialler,
    /// The tick of the clock in which the dialler was last tended.
    tended: Instant,
    fault: Option<Error>,
}

impl TcpSender {
    /// It takes the sizes of the receiver's staging ring and of its own.
    pub fn new(
        resources: Arc<TcpResources>,
        trunk: &mut FrameSocket,
        [theirs, ours]: [u32; 2],
        first_id: u32,
    ) -> Self {
        Self {
            protocol: stream::Sender::new(theirs).with_own_ring(ours),
            sends: Deque::new(),
            blocks: Deque::new(),
            announced: 0,
            next_id: first_id,
            done: first_id,
            staging: Ring::new(ours),
            inlet: Inlet::new(trunk, Side::Sender),
            outlet: Outlet::default(),
            streams: Streams::new(resources, Side::Sender),
            striper: Striper::default(),
            dialler: Dialler::default(),
            tended: Instant::default(),
            fault: None,
        }
    }

    /// Starts a send and returns its id, or makes progress and returns `None` if it has to wait.
    ///
    /// # Safety
    /// The source must stay valid until the send is done, or until [`Self::sever`].
    pub unsafe fn send(
        &mut self,
        trunk: &mut FrameSocket,
        copies: &mut Copies,
        source: LocalBuffer,
        (tag, order): (i32, Order),
    ) -> Result<Option<u32>> {
        if source.len > SHORT.into()
            && let Some(frame) = self.dialler.want(&self.streams, clock::last_tick())
        {
            self.say(trunk, frame);
        }
        let mut admission = self.admit(source.len, tag, order)?;
        if admission.is_none() {
            self.listen(trunk, Reading::Needed)?;
            admission = self.admit(source.len, tag, order)?;
        }
        let Some(admission) = admission else {
            self.progress(trunk, copies)?;
            let is_all_written =
                self.sends.is_empty() && self.announced == self.blocks.len() && self.outlet.is_empty();
            if is_all_written && self.protocol.ask() {
                self.say(trunk, Frame::Ask);
            }
            return Ok(None);
        };
        let _ = self.sends.push_back(Outgoing { source, admission, cut: 0 });
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        self.start_blocks(trunk, copies)?;
        Ok(Some(id))
    }

    /// Advances every open send.
    pub fn progress(&mut self, trunk: &mut FrameSocket, copies: &mut Copies) -> Result<()> {
        self.tend_dialler(trunk);
        self.finish_blocks(trunk);
        if self.start_blocks(trunk, copies)? {
            self.streams.assist(copies);
        }
        self.finish_blocks(trunk);
        Ok(())
    }

    /// Reads what the receiver has said.
    pub fn listen(&mut self, trunk: &mut FrameSocket, reading: Reading) -> Result<()> {
        self.inlet.begin(reading);
        while let Some(frame) = self.inlet.next_frame(trunk)? {
            match frame {
                Frame::Offer { .. } | Frame::Joined { .. } => {
                    self.dialler.hear(frame, trunk, &mut self.streams)
                }
                _ => self.protocol.hear(frame)?,
            }
        }
        // A payload that is half written keeps control messages waiting.
        self.flush(trunk);
        self.tend_dialler(trunk);
        Ok(())
    }

    /// Whether the send's source is free, and the receiver needs nothing more from this process for it.
    pub fn is_done(&self, id: u32) -> bool {
        id.wrapping_sub(self.done) >= self.next_id.wrapping_sub(self.done)
    }

    pub fn is_idle(&self) -> bool {
        self.done == self.next_id
    }

    /// Whether it has streams, or has asked for them.
    pub fn is_wide(&self) -> bool {
        self.dialler.is_in_round() || self.streams.has_retired()
    }

    /// Why nothing more can be written, if that is so.
    pub fn fault(&self) -> Option<&Error> {
        self.fault.as_ref().or_else(|| self.streams.fault())
    }

    /// No source is read afterwards, and the sender is unusable.
    pub fn sever(&mut self, copies: &mut Copies) {
        self.streams.close();
        (self.dialler, self.outlet, self.announced) = (Dialler::default(), Outlet::default(), 0);
        self.sends.clear();
        copies
            .drain(std::iter::from_fn(|| self.blocks.pop_front()).filter_map(|block| Some(block.staged?.1)));
    }

    fn admit(&mut self, len: u64, tag: i32, order: Order) -> Result<Option<Admission>> {
        if self.sends.is_full() {
            return Ok(None);
        }
        Ok(self.protocol.admit(len, tag, order, !self.streams.set().is_empty())?)
    }

    /// True if the streams have work.
    fn start_blocks(&mut self, trunk: &mut FrameSocket, copies: &mut Copies) -> Result<bool> {
        while self.cut_block(copies)? {}
        loop {
            while self.outlet.has_room() && self.announce_block(copies)? {}
            // The threads start on the streams while this one writes the frames.
            let (has_work, was_full) = (self.streams.schedule(), !self.outlet.has_room());
            self.flush(trunk);
            if !was_full || !self.outlet.is_empty() || self.announced == self.blocks.len() {
                return Ok(has_work);
            }
        }
    }

    fn cut_block(&mut self, copies: &mut Copies) -> Result<bool> {
        let Some(Outgoing { source, admission, cut }) =
            self.sends.front_mut().filter(|_| !self.blocks.is_full())
        else {
            return Ok(false);
        };
        let len = (source.len - *cut).min(self.protocol.longest_block().into()) as u32;
        let (mut address, mut staged) = (source.address + *cut, None);
        if source.queue.is_some() {
            let Some(room) = self.staging.peek(len) else { return Ok(false) };
            address = copies.staged_address(room.at, len)?;
            // SAFETY: promised to `send`.
            let Some(copy) = (unsafe { copies.stage(Direction::Out, source, *cut, room.at, len.into()) })?
            else {
                return Ok(false);
            };
            staged = self.staging.take(len).map(|room| (room, copy));
        }
        let (header, may_use_streams) = ((*cut == 0).then_some(admission.header), admission.may_use_streams);
        *cut += u64::from(len);
        let (ends_message, marks) = (*cut == source.len, Marks::default());
        let _ = self.blocks.push_back(Leaving {
            header,
            may_use_streams,
            ends_message,
            address,
            len,
            staged,
            trunk_end: 0,
            marks,
        });
        if ends_message {
            self.sends.pop_front();
        }
        Ok(true)
    }

    fn announce_block(&mut self, copies: &Copies) -> Result<bool> {
        let Some(leaving) = self.blocks.get_mut(self.announced) else { return Ok(false) };
        if let Some((_, copy)) = &mut leaving.staged {
            if !copies.is_done(*copy)? {
                return Ok(false);
            }
            *copy = LocalCopy::Finished;
        }
        let open = if leaving.may_use_streams { self.streams.set() } else { StreamSet::default() };
        let block: Block = self.striper.stripe(leaving.len, open, self.streams.resources.shortest_piece());
        let frame = leaving.header.map_or(Frame::More(block), |header| Frame::Message(header, block));
        let on_trunk = if block.streams.is_empty() { block.len } else { 0 };
        // SAFETY: promised to `send`, and a block keeps its room in the staging ring until both are done with it.
        unsafe {
            leaving.marks = self.streams.queue(block, leaving.address)?;
            leaving.trunk_end = self.outlet.push(frame, leaving.address, on_trunk);
        }
        self.announced += 1;
        Ok(true)
    }

    fn finish_blocks(&mut self, trunk: &FrameSocket) {
        while let Some(block) = self.blocks.front().filter(|_| self.announced > 0)
            && self.streams.has_passed(&block.marks)
            && self.outlet.has_sent(trunk, block.trunk_end)
        {
            if let Some((room, _)) = block.staged {
                self.staging.give_back(room);
            }
            self.done = self.done.wrapping_add(block.ends_message.into());
            self.blocks.pop_front();
            self.announced -= 1;
        }
    }

    fn tend_dialler(&mut self, trunk: &mut FrameSocket) {
        if !self.is_wide() {
            return;
        }
        let (now, is_idle) = (clock::last_tick(), self.is_idle());
        if std::mem::replace(&mut self.tended, now) != now
            && let Some(frame) = self.dialler.tend(&mut self.streams, is_idle, now)
        {
            self.say(trunk, frame);
        }
    }

    fn flush(&mut self, trunk: &mut FrameSocket) {
        if self.fault.is_none() {
            self.fault = self.outlet.flush(trunk).err();
        }
    }

    /// Sends a frame that has no payload, as a control message is sent.
    fn say(&mut self, trunk: &mut FrameSocket, frame: Frame) {
        if self.fault.is_none() {
            self.fault = trunk.send(&frame.encode(), None).err();
        }
    }
}
