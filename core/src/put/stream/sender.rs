//! Cuts messages into blocks, stages those in GPU memory, and hands each to the control socket or the data sockets.

use heapless::{Deque, Vec};

use super::block::{BLOCKS, SHORT, SocketSet, StreamBlock};
use super::control_socket::{Inlet, Outlet};
use super::data_sockets::{SocketMarks, SocketWatch};
use super::dialler::Dialler;
use super::frame::{Frame, Header, Matching};
use super::leave::{Admission, Leave};
use super::machine::{Buffer, End, Machine, Reading};
use super::questions::Questions;
use super::ring::next_fit;
use crate::Error;
use crate::link::silence::{Patience, Waiting};
use crate::memory::region::Span;

/// Sends that may be waiting for their turn.
const SENDS: usize = 256;
/// A long early message is stuck until its buffer is posted, so such messages leave a quarter of the blocks and of the
/// staging ring to those with other tags.
const BLOCKS_FOR_EARLY: usize = BLOCKS / 4 * 3;

/// Which sockets carry a block.
#[derive(Clone, Copy)]
enum Route {
    ControlSocket,
    /// The data sockets that are usable when its turn comes, and the control socket if there are none.
    Any,
    /// A long early message cannot do without data sockets, so it has been given them with its leave.
    Chosen(StreamBlock),
}

/// A message with blocks still to cut.
struct Outgoing<B> {
    source: B,
    header: Header,
    route: Route,
    /// The bytes that are in blocks already.
    cut: u64,
}

/// A block on its way.
struct Leaving<B, C> {
    send: u32,
    source: B,
    /// Only a message's first block has one.
    header: Option<Header>,
    route: Route,
    /// Its bytes, in host memory.
    bytes: Span,
    /// For a block from GPU memory: its place in the staging ring, and the copy that fills it, until that is done.
    staged_at: Option<u32>,
    copy: Option<C>,
    /// Once it has been announced: the offset at which it ends on the control socket, and its end on the data sockets.
    control_socket_end: u64,
    marks: SocketMarks,
}

impl<B, C> Leaving<B, C> {
    fn new(send: u32, source: B, bytes: Span) -> Self {
        let (header, staged_at, copy, control_socket_end, marks) = Default::default();
        Self {
            send,
            source,
            header,
            route: Route::ControlSocket,
            bytes,
            staged_at,
            copy,
            control_socket_end,
            marks,
        }
    }
}

/// The sending end. A broken socket is no error of the call that meets it, but its [ending](End::ending). After an error,
/// only [`End::sever`] may be called.
pub struct Sender<M: Machine> {
    leave: Leave,
    questions: Questions,
    /// The newest sends. Their ids follow each other.
    sends: Deque<Outgoing<M::Buffer>, SENDS>,
    next_id: u32,
    /// Oldest first. They are announced in order, and end in any.
    blocks: Vec<Leaving<M::Buffer, M::Copy>, BLOCKS>,
    announced: usize,
    staging_bytes: u32,
    inlet: Inlet<M::Error>,
    outlet: Outlet<M::Error>,
    dialler: Dialler,
    watch: SocketWatch,
    /// Whether a send that is done must arrive although this process ends.
    outlives_process: bool,
    /// Whether the latest send was told "not yet".
    is_refused: bool,
    /// The offset behind the latest block.
    blocks_end: u64,
    lost: Option<M::Error>,
}

impl<M: Machine> Sender<M> {
    /// It takes the sizes of the receiver's staging ring and of its own, which may be shorter.
    pub fn new([theirs, ours]: [u32; 2], first_id: u32) -> Self {
        Self {
            leave: Leave::new(theirs, ours),
            questions: Questions::default(),
            sends: Deque::new(),
            next_id: first_id,
            blocks: Vec::new(),
            announced: 0,
            staging_bytes: ours,
            inlet: Inlet::new(),
            outlet: Outlet::new(),
            dialler: Dialler::default(),
            watch: SocketWatch::default(),
            outlives_process: true,
            is_refused: false,
            blocks_end: 0,
            lost: None,
        }
    }

    /// From now on a send is done as soon as it is written. It is for a user that has its peer confirm what has arrived
    /// before it ends, and that would otherwise wait twice.
    pub fn leave_confirmation_to_user(&mut self) {
        self.outlives_process = false;
    }

    /// Starts a send and returns its id, or makes progress and returns `None` if it has to wait.
    pub fn send(
        &mut self,
        io: &mut M,
        source: M::Buffer,
        tag: i32,
        order: Matching,
    ) -> Result<Option<u32>, M::Error> {
        // An early message would be done at once, and the loss would never be reported.
        if self.ending().is_some() {
            return Ok(None);
        }
        if source.span().len > SHORT.into()
            && let Some(count) = self.dialler.want(io)
        {
            self.questions.want_data_sockets(count);
        }
        let mut admitted = self.admit(io, source, tag, order)?;
        if admitted.is_none() && self.questions.lets_receiver_speak() {
            self.listen(io, Reading::Needed)?;
            admitted = self.admit(io, source, tag, order)?;
        }
        self.is_refused = admitted.is_none();
        let Some(outgoing) = admitted else { return self.progress(io).map(|()| None) };
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        if source.span().len <= SHORT.into()
            && !source.is_staged()
            && self.is_drained()
            && self.outlet.has_room(io)
        {
            self.send_at_once(io, id, source, outgoing.header);
        } else {
            let _ = self.sends.push_back(outgoing);
            self.start_blocks(io)?;
        }
        Ok(Some(id))
    }

    /// Advances every open send.
    pub fn progress(&mut self, io: &mut M) -> Result<(), M::Error> {
        if self.lost.is_some() {
            return Ok(());
        }
        self.dialler.tend(io, self.is_drained());
        if self.outlives_process
            && self.questions.is_open()
            && self.blocks.iter().any(|block| self.questions.exposes(block.control_socket_end))
        {
            self.listen(io, Reading::Needed)?;
        }
        if !self.sends.is_empty() {
            self.finish_blocks(io);
        }
        if self.start_blocks(io)? {
            io.assist();
        }
        self.finish_blocks(io);
        let fault = self.dialler.sockets.busy(io).iter().find_map(|index| io.fault(index));
        if let Some(fault) = fault.or_else(|| self.outlet.fault.clone()) {
            // The receiver may have said why.
            self.listen(io, Reading::Everything)?;
            self.lost.get_or_insert(fault);
        }
        Ok(())
    }

    /// Whether a send's source is free, and the receiver needs nothing more from this process for it. Sends are done in
    /// order for as long as all have had the same tag, or have gone by [`Matching::Next`].
    pub fn is_done(&self, id: u32) -> bool {
        let age = |id: u32| self.next_id.wrapping_sub(id);
        let holds_up = |send| if self.leave.is_mixed() { send == id } else { age(send) >= age(id) };
        !((1..=self.sends.len() as u32).contains(&age(id))
            || self.blocks.iter().any(|block| holds_up(block.send)))
    }

    /// The sources of all open sends.
    pub fn open_sources(&self) -> impl Iterator<Item = &M::Buffer> {
        self.sends.iter().map(|send| &send.source).chain(self.blocks.iter().map(|block| &block.source))
    }

    fn admit(
        &mut self,
        io: &mut M,
        source: M::Buffer,
        tag: i32,
        order: Matching,
    ) -> Result<Option<Outgoing<M::Buffer>>, M::Error> {
        let len = source.span().len;
        let needs_data_sockets = self.leave.would_leave_long_and_early(len, tag, order);
        let usable = if needs_data_sockets { self.usable_data_sockets(io) } else { SocketSet::default() };
        let has_room_for_early = || {
            let fits_staging = || self.find_staging(len as u32, true).is_some();
            self.sends.is_empty()
                && self.blocks.len() < BLOCKS_FOR_EARLY
                && (!source.is_staged() || fits_staging())
        };
        if self.sends.is_full() || self.ending().is_some() || !(usable.is_empty() || has_room_for_early()) {
            return Ok(None);
        }
        let open = if needs_data_sockets { usable } else { self.dialler.sockets.open() };
        let admission = self.leave.admit(len, tag, order, !open.is_empty(), &mut self.questions)?;
        Ok(admission.map(|Admission { header, may_use_data_sockets }| {
            let route = match may_use_data_sockets {
                true if header.is_early => Route::Chosen(self.dialler.stripe(io, len as u32, usable)),
                true => Route::Any,
                false => Route::ControlSocket,
            };
            Outgoing { source, header, route, cut: 0 }
        }))
    }

    /// Writes a short message that nothing is ahead of, and only then keeps books on it.
    fn send_at_once(&mut self, io: &mut M, send: u32, source: M::Buffer, header: Header) {
        let block = StreamBlock { len: header.total as u32, data_sockets: SocketSet::default() };
        self.blocks_end = self.outlet.push(Frame::Message(header, block), source.span());
        self.flush(io);
        let _ = self.blocks.push(Leaving {
            control_socket_end: self.blocks_end,
            ..Leaving::new(send, source, source.span())
        });
        self.announced = 1;
    }

    fn usable_data_sockets(&mut self, io: &mut M) -> SocketSet {
        self.dialler.usable(io).map_err(|cause| self.lost = Some(cause.into())).unwrap_or_default()
    }

    /// A free place in the staging ring. Its last quarter holds any block, and is kept from those that may be stuck.
    fn find_staging(&self, len: u32, is_long_and_early: bool) -> Option<u32> {
        let limit = if is_long_and_early { self.staging_bytes / 4 * 3 } else { self.staging_bytes };
        next_fit(
            self.blocks.iter().filter_map(|block| Some((block.staged_at?, block.bytes.len as u32))),
            len,
            limit,
        )
    }

    /// True if the data sockets have work.
    fn start_blocks(&mut self, io: &mut M) -> Result<bool, M::Error> {
        while self.cut_block(io)? {}
        loop {
            while self.outlet.has_room(io) && self.announce_block(io)? {}
            // The threads start on the data sockets while this one writes the frames.
            let has_work = self.dialler.sockets.schedule(io);
            if !self.flush(io) || self.announced == self.blocks.len() {
                return Ok(has_work);
            }
        }
    }

    fn cut_block(&mut self, io: &mut M) -> Result<bool, M::Error> {
        let Some(&Outgoing { source, header, route, cut }) =
            self.sends.front().filter(|_| !self.blocks.is_full())
        else {
            return Ok(false);
        };
        let rest = source.span().after(cut as usize);
        let len = rest.len.min(self.leave.longest_block().into()) as u32;
        let (mut bytes, mut staged_at, mut copy) = (Span { len: len.into(), ..rest }, None, None);
        if source.is_staged() {
            let Some(at) = self.find_staging(len, matches!(route, Route::Chosen(_))) else {
                return Ok(false);
            };
            (bytes.base, staged_at, copy) = (io.staged(at, len)?, Some(at), io.stage(&source, cut, at, len)?);
            if copy.is_none() {
                return Ok(false);
            }
        }
        let (send, header) =
            (self.next_id.wrapping_sub(self.sends.len() as u32), (cut == 0).then_some(header));
        let _ =
            self.blocks.push(Leaving { header, route, staged_at, copy, ..Leaving::new(send, source, bytes) });
        match self.sends.front_mut() {
            Some(outgoing) if bytes.len < rest.len => outgoing.cut += bytes.len,
            _ => _ = self.sends.pop_front(),
        }
        Ok(true)
    }

    fn announce_block(&mut self, io: &mut M) -> Result<bool, M::Error> {
        let Some(&Leaving { header, route, bytes, copy, .. }) = self.blocks.get(self.announced) else {
            return Ok(false);
        };
        if !copy.map_or(Ok(true), |copy| io.is_copied(copy))? {
            return Ok(false);
        }
        let block = match route {
            Route::ControlSocket => StreamBlock { len: bytes.len as u32, data_sockets: SocketSet::default() },
            Route::Chosen(block) => block,
            Route::Any => {
                let usable = self.usable_data_sockets(io);
                self.dialler.stripe(io, bytes.len as u32, usable)
            }
        };
        if !self.dialler.sockets.can_carry(block) {
            self.lost.get_or_insert(Error::DataSocketReset.into());
            return Ok(false);
        }
        let marks = self.dialler.sockets.queue(io, block, bytes.base);
        let frame = header.map_or(Frame::More(block), |header| Frame::Message(header, block));
        self.blocks_end =
            self.outlet.push(frame, if block.data_sockets.is_empty() { bytes } else { Span::default() });
        let leaving = &mut self.blocks[self.announced];
        (leaving.copy, leaving.control_socket_end, leaving.marks) = (None, self.blocks_end, marks);
        self.announced += 1;
        Ok(true)
    }

    /// Writes what has been announced, and any question behind that. True if the outlet has been emptied.
    fn flush(&mut self, io: &mut M) -> bool {
        let mut is_emptied = false;
        loop {
            if let Some(question) = self.questions.due().filter(|_| self.outlet.has_room(io)) {
                self.questions.note_asked(self.outlet.push(Frame::Ask(question), Span::default()));
            }
            if !self.outlet.flush(io) {
                return is_emptied;
            }
            is_emptied = true;
        }
    }

    fn finish_blocks(&mut self, io: &M) {
        // A receiver that has had everything may close before its acknowledgement gets through. If it has not had
        // everything, a plain socket's send would be done too.
        let awaits_peer = self.outlives_process && self.inlet.ending.is_none() && self.outlet.fault.is_none();
        let newest_striped = self.blocks.iter().rposition(|block| block.marks.uses_data_sockets());
        let (announced, mut index, mut is_acknowledged) = (self.announced, 0, true);
        self.blocks.retain(|block| {
            let end = block.control_socket_end;
            let mut is_done = index < announced
                && end <= self.outlet.written()
                && self.dialler.sockets.behind(io, &block.marks).is_empty();
            if is_done && awaits_peer && self.questions.exposes(end) {
                // The kernel is asked once at most, since later blocks end later.
                is_acknowledged = is_acknowledged && self.outlet.is_acknowledged(io, end);
                is_done = is_acknowledged;
            }
            // Several sockets take more than a plain one, whose sender would have to stay for a late receiver. The kernel
            // drops what they hold some minutes after this process has gone, so the newest block waits for all of it.
            if is_done && awaits_peer && Some(index) == newest_striped {
                is_done = self.dialler.sockets.unacknowledged(io).is_empty();
            }
            (index, self.announced) = (index + 1, self.announced - usize::from(is_done));
            !is_done
        });
    }

    #[cold]
    fn look(&mut self, io: &mut M, patience: Patience) -> Result<(), Error> {
        let awaited = self.dialler.sockets.unacknowledged(io);
        if !awaited.is_empty() {
            self.dialler.close_ended(io)?;
        }
        let is_waiting = self.is_refused
            || !self.is_drained()
            || !awaited.is_empty()
            || !self.outlet.is_acknowledged(io, self.blocks_end);
        self.watch.look(io, patience, if is_waiting { Waiting::ToSend } else { Waiting::Nothing }, awaited)
    }
}

impl<M: Machine> End<M> for Sender<M> {
    fn listen(&mut self, io: &mut M, reading: Reading) -> Result<(), M::Error> {
        self.inlet.begin(reading);
        while let Some(frame) = self.inlet.next_frame(io)? {
            match frame {
                _ if !self.questions.lets_receiver_speak() => Err(Error::Protocol("it spoke unasked")),
                Frame::Offer { data_socket, listen_handle } => {
                    self.dialler.hear_offer(io, data_socket.into(), listen_handle)
                }
                _ => self.leave.hear(frame),
            }?;
            if matches!(frame, Frame::Credit { is_answer: true, .. })
                && self.questions.note_answer()?.data_sockets > 0
            {
                self.dialler.hear_answer(io);
            }
        }
        // Whoever sent a control message waits to learn that it has come.
        if self.inlet.harvest.ends_control_message {
            io.acknowledge();
        }
        self.dialler.tend(io, self.is_drained());
        self.flush(io);
        Ok(())
    }

    fn send_control_messages(&mut self, io: &mut M) -> u64 {
        self.flush(io);
        self.outlet.backlog(io)
    }

    #[inline]
    fn watch(&mut self, io: &mut M, patience: Patience) {
        if self.watch.looks.is_due(io.now(), patience) && self.ending().is_none() {
            self.lost = self.look(io, patience).err().map(M::Error::from);
        }
    }

    fn needs_tending(&self) -> bool {
        self.dialler.is_in_round() && self.ending().is_none()
    }

    fn is_drained(&self) -> bool {
        self.sends.is_empty() && self.blocks.is_empty()
    }

    fn sever(&mut self, io: &mut M) -> Vec<M::Copy, BLOCKS> {
        self.outlet.say_last_words(io);
        self.dialler.sockets.close(io, SocketSet::ALL);
        (self.dialler, self.outlet, self.announced) = (Dialler::default(), Outlet::new(), 0);
        self.sends.clear();
        core::mem::take(&mut self.blocks).into_iter().filter_map(|block| block.copy).collect()
    }

    fn ending(&self) -> Option<&M::Error> {
        self.lost.as_ref().or(self.inlet.ending.as_ref())
    }
}
