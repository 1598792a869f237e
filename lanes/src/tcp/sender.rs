//! Cuts messages into blocks, stages those in GPU memory, and hands each to the control socket or the data sockets.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use heapless::Deque;
use putlane_core::base::lanes::LaneId;
use putlane_core::base::time::Instant;
use putlane_core::put::stream::{
    self, Admission, Frame, Header, Matching, Ring, Room, SHORT, SocketChooser, SocketSet, StreamBlock,
};
use putlane_platform::cuda::Direction;
use putlane_platform::host::Side;
use putlane_platform::os::wait::Waiter;
use putlane_platform::os::{clock, tcp};
use putlane_platform::{Error, Result};

use super::control_socket::{Inlet, Outlet, Reading};
use super::data_sockets::{BLOCKS, DataSockets, SocketMarks};
use super::dialler::Dialler;
use super::resources::TcpResources;
use crate::link::control::Until;
use crate::link::path::{Path, SendPath};
use crate::link::{FIRST_ID, Link};
use crate::memory::copies::{LocalBuffer, LocalCopy};

/// Sends that may be waiting for their turn.
const SENDS: usize = 256;
const CLOSE_LIMIT: Duration = Duration::from_secs(1);

/// A message with blocks still to cut.
struct Outgoing {
    source: LocalBuffer,
    admission: Admission,
    /// The bytes that are in blocks already.
    cut: u64,
}

/// A block on its way.
struct Leaving {
    /// Only a message's first block has one.
    header: Option<Header>,
    may_use_data_sockets: bool,
    ends_message: bool,
    /// Its bytes, in host memory.
    address: u64,
    len: u32,
    /// The place of a block from GPU memory in the staging ring, and the copy that fills it.
    staged: Option<(Room, LocalCopy)>,
    /// Once it has been announced: where it ends on the control socket and on its data sockets.
    control_socket_end: u64,
    marks: SocketMarks,
}

/// The sending path on `tcp`. A broken socket is no error of the call that meets it, but the loss of the peer.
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
    data_sockets: DataSockets,
    chooser: SocketChooser,
    dialler: Dialler,
    /// The tick of the clock in which the dialler was last tended.
    tended: Instant,
    /// Why nothing more can be written on the control socket.
    fault: Option<Error>,
    link: Link,
}

impl TcpSender {
    /// It takes the sizes of the receiver's staging ring and of its own.
    pub fn new(mut link: Link, resources: Arc<TcpResources>, [theirs, ours]: [u32; 2]) -> Self {
        Self {
            protocol: stream::Sender::new(theirs).with_own_ring(ours),
            sends: Deque::new(),
            blocks: Deque::new(),
            announced: 0,
            next_id: FIRST_ID,
            done: FIRST_ID,
            staging: Ring::new(ours),
            inlet: Inlet::new(&mut link.control.socket, Side::Sender),
            outlet: Outlet::default(),
            data_sockets: DataSockets::new(resources, Side::Sender),
            chooser: SocketChooser::default(),
            dialler: Dialler::default(),
            tended: Instant::default(),
            fault: None,
            link,
        }
    }

    /// Starts a send and returns its id, or makes progress and returns `None` if it has to wait.
    fn try_send(&mut self, source: LocalBuffer, tag: i32, order: Matching) -> Result<Option<u32>> {
        if source.len > SHORT.into()
            && let Some(frame) = self.dialler.want(&self.data_sockets, clock::last_tick())
        {
            self.say(frame);
        }
        let mut admission = self.admit(source.len, tag, order)?;
        if admission.is_none() {
            self.listen(Reading::Needed)?;
            admission = self.admit(source.len, tag, order)?;
        }
        let Some(admission) = admission else {
            self.progress()?;
            let is_all_written =
                self.sends.is_empty() && self.announced == self.blocks.len() && self.outlet.is_empty();
            if is_all_written && self.protocol.ask() {
                self.say(Frame::Ask);
            }
            return Ok(None);
        };
        let _ = self.sends.push_back(Outgoing { source, admission, cut: 0 });
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        self.start_blocks()?;
        Ok(Some(id))
    }

    /// Advances every open send.
    fn progress(&mut self) -> Result<()> {
        self.tend_dialler();
        self.finish_blocks();
        if self.start_blocks()? {
            self.data_sockets.assist(&self.link.copies);
        }
        self.finish_blocks();
        Ok(())
    }

    /// Reads what the receiver has said.
    fn listen(&mut self, reading: Reading) -> Result<()> {
        self.inlet.begin(reading);
        while let Some(frame) = self.inlet.next_frame(&mut self.link.control.socket)? {
            match frame {
                Frame::Offer { .. } | Frame::Joined { .. } => {
                    self.dialler.hear(frame, &self.link.control.socket, &mut self.data_sockets)
                }
                _ => self.protocol.hear(frame)?,
            }
        }
        // A payload that is half written keeps control messages waiting.
        self.flush();
        self.tend_dialler();
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.done == self.next_id
    }

    /// Whether it has data sockets, or has asked for them.
    fn uses_data_sockets(&self) -> bool {
        self.dialler.is_in_round() || self.data_sockets.has_retired()
    }

    /// Checks, for a call that is about to answer "not yet", that the peer may still help.
    fn wait_for_peer(&mut self) -> Result<()> {
        self.link.control.check_shared_socket(self.fault.as_ref().or_else(|| self.data_sockets.fault()));
        self.link.control.check_peer()
    }

    fn admit(&mut self, len: u64, tag: i32, order: Matching) -> Result<Option<Admission>> {
        if self.sends.is_full() {
            return Ok(None);
        }
        Ok(self.protocol.admit(len, tag, order, !self.data_sockets.set().is_empty())?)
    }

    /// True if the data sockets have work.
    fn start_blocks(&mut self) -> Result<bool> {
        while self.cut_block()? {}
        loop {
            while self.outlet.has_room() && self.announce_block()? {}
            // The threads start on the data sockets while this one writes the frames.
            let (has_work, was_full) = (self.data_sockets.schedule(), !self.outlet.has_room());
            self.flush();
            if !was_full || !self.outlet.is_empty() || self.announced == self.blocks.len() {
                return Ok(has_work);
            }
        }
    }

    fn cut_block(&mut self) -> Result<bool> {
        let Some(Outgoing { source, admission, cut }) =
            self.sends.front_mut().filter(|_| !self.blocks.is_full())
        else {
            return Ok(false);
        };
        let len = (source.len - *cut).min(self.protocol.longest_block().into()) as u32;
        let (mut address, mut staged) = (source.address + *cut, None);
        if source.queue.is_some() {
            let Some(room) = self.staging.peek(len) else { return Ok(false) };
            address = self.link.copies.staged_address(room.at, len)?;
            // SAFETY: `SendPath::send` is promised that the source stays valid until the send is done or severed.
            let Some(copy) =
                (unsafe { self.link.copies.stage(Direction::Out, source, *cut, room.at, len.into()) })?
            else {
                return Ok(false);
            };
            staged = self.staging.take(len).map(|room| (room, copy));
        }
        let (header, may_use_data_sockets) =
            ((*cut == 0).then_some(admission.header), admission.may_use_data_sockets);
        *cut += u64::from(len);
        let (ends_message, marks) = (*cut == source.len, SocketMarks::default());
        let _ = self.blocks.push_back(Leaving {
            header,
            may_use_data_sockets,
            ends_message,
            address,
            len,
            staged,
            control_socket_end: 0,
            marks,
        });
        if ends_message {
            self.sends.pop_front();
        }
        Ok(true)
    }

    fn announce_block(&mut self) -> Result<bool> {
        let Some(leaving) = self.blocks.get_mut(self.announced) else { return Ok(false) };
        if let Some((_, copy)) = &mut leaving.staged {
            if !self.link.copies.is_done(*copy)? {
                return Ok(false);
            }
            *copy = LocalCopy::Finished;
        }
        let open = if leaving.may_use_data_sockets { self.data_sockets.set() } else { SocketSet::default() };
        let block: StreamBlock =
            self.chooser.stripe(leaving.len, open, self.data_sockets.resources.shortest_piece());
        let frame = leaving.header.map_or(Frame::More(block), |header| Frame::Message(header, block));
        let on_control_socket = if block.data_sockets.is_empty() { block.len } else { 0 };
        // SAFETY: `SendPath::send` is promised that the source stays valid until the send is done or severed. A block
        // keeps its room in the staging ring until both are done with it.
        unsafe {
            leaving.marks = self.data_sockets.queue(block, leaving.address)?;
            leaving.control_socket_end = self.outlet.push(frame, leaving.address, on_control_socket);
        }
        self.announced += 1;
        Ok(true)
    }

    fn finish_blocks(&mut self) {
        while let Some(block) = self.blocks.front().filter(|_| self.announced > 0)
            && self.data_sockets.has_passed(&block.marks)
            && self.outlet.has_sent(&self.link.control.socket, block.control_socket_end)
        {
            if let Some((room, _)) = block.staged {
                self.staging.give_back(room);
            }
            self.done = self.done.wrapping_add(block.ends_message.into());
            self.blocks.pop_front();
            self.announced -= 1;
        }
    }

    fn tend_dialler(&mut self) {
        if !self.uses_data_sockets() {
            return;
        }
        let (now, is_idle) = (clock::last_tick(), self.is_idle());
        if std::mem::replace(&mut self.tended, now) != now
            && let Some(frame) = self.dialler.tend(&mut self.data_sockets, is_idle, now)
        {
            self.say(frame);
        }
    }

    fn flush(&mut self) {
        if self.fault.is_none() {
            self.fault = self.outlet.flush(&mut self.link.control.socket).err();
        }
    }

    /// Sends a frame that has no payload, as a control message is sent.
    fn say(&mut self, frame: Frame) {
        if self.fault.is_none() {
            self.fault = self.link.control.socket.send(&frame.encode(), None).err();
        }
    }
}

impl Path for TcpSender {
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }

    fn read_control(&mut self, until: Until) {
        if self.link.control.failure().is_ok()
            && let Err(error) = self.listen(Reading::Everything)
        {
            self.fail(error);
        }
        let Link { control, imports, .. } = &mut self.link;
        control.read(until, |message, _| imports.hear(message, None, |_| Ok(())));
        imports.forget_revoked(drop);
    }

    fn sever(&mut self) {
        self.data_sockets.close();
        (self.dialler, self.outlet, self.announced) = (Dialler::default(), Outlet::default(), 0);
        self.sends.clear();
        self.link
            .copies
            .drain(std::iter::from_fn(|| self.blocks.pop_front()).filter_map(|block| Some(block.staged?.1)));
    }

    fn tend(&mut self) -> Option<Duration> {
        if self.uses_data_sockets()
            && self.link.is_idle()
            && let Err(error) = self.listen(Reading::Needed)
        {
            self.fail(error);
        }
        None
    }
}

impl SendPath for TcpSender {
    fn send(&mut self, source: LocalBuffer, tag: i32, order: Matching) -> Result<Option<u32>> {
        self.link.control.failure()?;
        let id = match self.link.control.liveness.loss() {
            // An early message would be done at once, and the loss would never be reported.
            Some(_) => None,
            None => self.try_send(source, tag, order)?,
        };
        match id {
            Some(_) => self.link.count_message(LaneId::Tcp, source.len, None),
            None => self.wait_for_peer()?,
        }
        Ok(id)
    }

    fn test(&mut self, id: u32) -> Result<bool> {
        self.link.control.failure()?;
        self.progress()?;
        let is_done = self.is_done(id);
        if !is_done {
            self.wait_for_peer()?;
        }
        Ok(is_done)
    }

    fn is_done(&self, id: u32) -> bool {
        id.wrapping_sub(self.done) >= self.next_id.wrapping_sub(self.done)
    }

    /// A frame that reaches a closed socket resets it, and a segment that was lost would then never be sent again.
    fn linger(&mut self) {
        let mut waiter = Waiter::new(CLOSE_LIMIT);
        while self.is_idle() && tcp::unconfirmed(self.link.control.socket.as_fd()) > 0 {
            self.read_control(Until::Drained);
            let control = &self.link.control;
            if control.failure().and_then(|()| control.require_peer()).is_err() || !waiter.pause() {
                break;
            }
        }
    }
}
