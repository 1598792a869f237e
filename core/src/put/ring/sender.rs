//! The sending end: matches sends to ready records, cuts them into pieces and acknowledges each.

use heapless::Deque;

use super::record::{Delivery, Inline, Placement, Ready};
use super::staging::{Cursor, PULLS_REFUSED};
use super::{PIECE_ALIGN, PostedBuffer, RingTerms, Transport, WINDOW};
use crate::Error;
use crate::put::ring::channel::{Channel, advance};

/// The piece size of a message that is staged because pulls have been refused.
const FALLBACK_PIECE: u32 = 128 << 10;

/// How one message travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route<P> {
    /// One put, to a place that the lane has resolved.
    Direct(P),
    /// Through the staging ring.
    Staged {
        /// The piece size that suits the lane. The ring's size may lower it.
        piece: u32,
    },
    /// The receiver copies it from this address.
    Pulled(u64),
}

/// Where one piece goes.
#[derive(Clone, Copy, Debug)]
pub enum Destination<P> {
    /// The place named by [`Route::Direct`].
    Direct(P),
    /// This offset in the receiver's staging ring.
    Staging(u32),
}

/// How far a put has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PutState {
    /// A record written now could overtake it.
    Pending,
    /// It still needs its source, but will land before any record written from now on.
    Ordered,
    /// It will land before any record written from now on, and its source is free.
    Done,
}

/// What a [`Sender`] needs from a lane.
pub trait SendLane: Transport {
    /// A local buffer.
    type Source: Copy;
    /// A buffer in the peer, resolved for a direct put.
    type Place: Copy;

    /// Chooses the route of a message that is not empty. `None` means "ask again later".
    fn route(
        &mut self,
        source: &Self::Source,
        target: &PostedBuffer,
        len: u64,
    ) -> Result<Option<Route<Self::Place>>, Self::Error>;

    /// Starts to copy `len` bytes from `offset` in the source. `None` means "not yet".
    fn start(
        &mut self,
        source: &Self::Source,
        offset: u64,
        len: u64,
        to: Destination<Self::Place>,
    ) -> Result<Option<Self::Ticket>, Self::Error>;

    /// Checks on a copy. A ticket is not polled again once it is done.
    fn poll(&mut self, ticket: &mut Self::Ticket) -> Result<PutState, Self::Error>;

    /// Hears that the receiver pulls nothing more. A message that is routed so all the same is staged.
    fn end_pulls(&mut self) {}
}

struct Send<L: SendLane> {
    source: L::Source,
    /// `None` for an empty message.
    route: Option<Route<L::Place>>,
    /// Describes the whole message; `len` counts the bytes not yet started.
    rest: Delivery,
    silent: bool,
}

impl<L: SendLane> Send<L> {
    /// A message that was to be pulled.
    fn staged_instead(source: L::Source, whole: Delivery) -> Self {
        let rest = Delivery { placement: Placement::Staged, ..whole };
        Self { source, route: Some(Route::Staged { piece: FALLBACK_PIECE }), rest, silent: false }
    }
}

/// A message that is left for the receiver to pull.
#[derive(Clone, Copy)]
struct Pull<S> {
    source: S,
    /// The staging position whose credit frees the source.
    freed_at: u32,
    is_refused: bool,
}

struct PieceInFlight<L: SendLane> {
    /// `None` once the source is free.
    ticket: Option<L::Ticket>,
    pull: Option<Pull<L::Source>>,
    /// `None` if the receiver wants none.
    delivery: Option<Delivery>,
    ends_send: bool,
}

/// Holds up to `SENDS` unfinished sends and keeps up to `PIECES` copies in flight. Sends finish in order.
pub struct Sender<L: SendLane, const SENDS: usize, const PIECES: usize> {
    channel: Channel,
    ready: Deque<Ready, WINDOW>,
    /// One bit for each buffer of the oldest ready record that has found its send.
    matched: u8,
    /// The id of the oldest ready record with a buffer left to match.
    retired: u32,
    retired_reported: u32,
    sends: Deque<Send<L>, SENDS>,
    /// The oldest pieces that have not yet been acknowledged.
    unacknowledged: Deque<PieceInFlight<L>, PIECES>,
    /// Acknowledged pieces whose source is still in use.
    lingering: Deque<PieceInFlight<L>, PIECES>,
    staged: Cursor,
    freed: u32,
    are_pulls_refused: bool,
    next_id: u32,
    /// Counts, from the first id on, the sends whose last piece has ended.
    ended: u32,
    /// A refused pull is queued again behind later sends. They are back in order once `ended` has reached this.
    in_order_at: Option<u32>,
    /// Sends before this id lack only their records' departure.
    acknowledged: u32,
    done: u32,
}

impl<L: SendLane, const SENDS: usize, const PIECES: usize> Sender<L, SENDS, PIECES> {
    /// A sender with nothing to do yet.
    pub fn new(terms: RingTerms) -> Self {
        let (id, staged) = (terms.first_id, Cursor::new(terms));
        Self {
            channel: Channel::new(id),
            ready: Deque::new(),
            matched: 0,
            retired: id,
            retired_reported: id,
            sends: Deque::new(),
            unacknowledged: Deque::new(),
            lingering: Deque::new(),
            staged,
            freed: staged.position,
            are_pulls_refused: false,
            next_id: id,
            ended: id,
            in_order_at: None,
            acknowledged: id,
            done: id,
        }
    }

    /// Starts a send and returns its id, or drives progress and returns `None` if it has no receive yet.
    pub fn send(
        &mut self,
        lane: &mut L,
        source: L::Source,
        len: u64,
        tag: i32,
    ) -> Result<Option<u32>, L::Error> {
        self.read_records(lane)?;
        let id = self.try_match(lane, source, len, tag)?;
        match id {
            // The flush is left to the next call, so that sends which come in a burst share it.
            Some(_) => self.move_pieces(lane)?,
            None => self.progress(lane)?,
        }
        Ok(id)
    }

    /// Sends a message of up to [`super::MAX_INLINE`] bytes to the next receive, posted or not, which must have one
    /// buffer with this tag. `None` means that it has to take the usual way.
    #[inline]
    pub fn send_inline(&mut self, lane: &mut L, message: &[u8], tag: i32) -> Result<Option<u32>, L::Error> {
        let is_next = self.acknowledged == self.next_id && self.matched == 0;
        let Some(len) = Inline::words_for(message).filter(|_| is_next) else { return Ok(None) };
        let receive = self.retired;
        // Credit is looked for only once it has run out, which keeps that cache miss off most sends.
        if !self.channel.send_with(lane, receive, len, |body| Inline::encode(receive, tag, message, body)) {
            return self.progress(lane).map(|()| None);
        }
        self.retired_reported = receive;
        self.ready.pop_front();
        self.retired = self.retired.wrapping_add(1);
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        (self.ended, self.acknowledged) = (self.next_id, self.next_id);
        if lane.flush()? {
            self.done = self.acknowledged;
        }
        Ok(Some(id))
    }

    /// The word of the receiver's ring that lies this many lines behind the records sent.
    pub fn word_ahead(&self, lane: &L, lines: u32) -> usize {
        self.channel.word_ahead(lane, lines)
    }

    /// Whether the oldest receive has been posted, and has no buffer with this tag.
    pub fn expects_other_than(&self, tag: i32) -> bool {
        self.ready.front().is_some_and(|ready| ready.targets.iter().all(|target| target.tag != tag))
    }

    /// Advances every open send.
    pub fn progress(&mut self, lane: &mut L) -> Result<(), L::Error> {
        self.read_records(lane)?;
        self.move_pieces(lane)?;
        let owes_window = self.retired.wrapping_sub(self.retired_reported) as usize >= WINDOW / 4;
        if owes_window || self.channel.owes_credit(lane) {
            self.write(lane, &[]);
        }
        if lane.flush()? {
            self.done = self.acknowledged;
        }
        Ok(())
    }

    /// Whether the send's source is free and the receiver needs nothing more from this side for it.
    pub fn is_done(&self, id: u32) -> bool {
        id.wrapping_sub(self.done) >= self.next_id.wrapping_sub(self.done)
    }

    /// Whether every send is done.
    pub fn is_idle(&self) -> bool {
        self.done == self.next_id
    }

    /// Gives up every copy in flight, for the lane to wait for or cancel. The sender is unusable afterwards.
    pub fn abandon(&mut self) -> impl Iterator<Item = L::Ticket> {
        core::iter::from_fn(|| self.lingering.pop_front().or_else(|| self.unacknowledged.pop_front()))
            .filter_map(|piece| piece.ticket)
    }

    fn read_records(&mut self, lane: &mut L) -> Result<(), Error> {
        while let Some(record) = self.channel.receive(lane)? {
            advance(&mut self.freed, record.progress() & !PULLS_REFUSED, self.staged.position)?;
            if record.progress() & PULLS_REFUSED != 0 {
                self.are_pulls_refused = true;
                lane.end_pulls();
                let pieces = self.lingering.iter_mut().chain(&mut self.unacknowledged);
                for pull in pieces.filter_map(|piece| piece.pull.as_mut()) {
                    pull.is_refused |= !self.staged.has_passed(self.freed, pull.freed_at);
                }
            }
            if !record.body().is_empty() {
                let ready = Ready::decode(record.body())?;
                // Its message has already left inline.
                if (ready.id.wrapping_sub(self.retired) as i32) < 0 && self.ready.is_empty() {
                    continue;
                }
                if ready.id != self.retired.wrapping_add(self.ready.len() as u32) {
                    return Err(Error::Protocol("a ready record out of sequence"));
                }
                self.ready.push_back(ready).map_err(|_| Error::Protocol("more receives than the window"))?;
            }
        }
        Ok(())
    }

    fn try_match(
        &mut self,
        lane: &mut L,
        source: L::Source,
        len: u64,
        tag: i32,
    ) -> Result<Option<u32>, L::Error> {
        // A send keeps its right to a place in the queue until it has ended, since its pull may be refused.
        let has_room = (self.next_id.wrapping_sub(self.ended) as usize) < SENDS;
        let Some(ready) = self.ready.front().filter(|_| has_room) else { return Ok(None) };
        let mut buffers = ready.targets.iter().zip(0u32..);
        let Some((target, index)) = buffers.find(|(t, index)| t.tag == tag && self.matched >> index & 1 == 0)
        else {
            return Ok(None);
        };
        if len > target.span.len {
            return Err(Error::SendTooLarge { send: len, receive: target.span.len }.into());
        }
        let route = if len == 0 { None } else { lane.route(&source, target, len)? };
        let placement = match route {
            None if len > 0 => return Ok(None),
            None | Some(Route::Direct(_)) => Placement::Landed,
            _ if ready.silent => {
                return Err(Error::Protocol("it skips the acknowledgement of a staged message").into());
            }
            Some(Route::Staged { .. }) => Placement::Staged,
            Some(Route::Pulled(address)) => Placement::Source(address),
        };
        let rest = Delivery { receive: ready.id, index, total: len, len, placement };
        let _ = self.sends.push_back(Send { source, route, rest, silent: ready.silent });
        self.matched |= 1 << index;
        if self.matched.count_ones() as usize == ready.targets.len() {
            self.ready.pop_front();
            self.matched = 0;
            self.retired = self.retired.wrapping_add(1);
        }
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        Ok(Some(id))
    }

    /// Acknowledges between starts, so that the receiver copies one piece out while we copy the next in.
    fn move_pieces(&mut self, lane: &mut L) -> Result<(), L::Error> {
        loop {
            let started = self.start_piece(lane)?;
            self.acknowledge_pieces(lane)?;
            if !started {
                return Ok(());
            }
        }
    }

    fn start_piece(&mut self, lane: &mut L) -> Result<bool, L::Error> {
        let Some(send) = self.sends.front_mut().filter(|_| !self.unacknowledged.is_full()) else {
            return Ok(false);
        };
        if self.are_pulls_refused && matches!(send.route, Some(Route::Pulled(_))) {
            *send = Send::staged_instead(send.source, send.rest);
        }
        let (mut len, mut staged, mut pull) = (send.rest.len, self.staged, None);
        let destination = match send.route {
            None => None,
            Some(Route::Direct(place)) => Some(Destination::Direct(place)),
            Some(Route::Staged { piece }) => {
                len = len.min((piece.clamp(PIECE_ALIGN, staged.quarter()) & !(PIECE_ALIGN - 1)).into());
                let offset;
                (offset, staged) = staged.place(len as u32);
                Some(Destination::Staging(offset))
            }
            Some(Route::Pulled(_)) => {
                staged = staged.place(PIECE_ALIGN).1;
                pull = Some(Pull { source: send.source, freed_at: staged.position, is_refused: false });
                None
            }
        };
        if !staged.fits_after(self.freed) {
            return Ok(false);
        }
        let mut ticket = None;
        if let Some(to) = destination {
            ticket = lane.start(&send.source, send.rest.total - send.rest.len, len, to)?;
            if ticket.is_none() {
                return Ok(false);
            }
        }
        self.staged = staged;
        send.rest.len -= len;
        let delivery = (!send.silent).then_some(Delivery { len, ..send.rest });
        let ends_send = send.rest.len == 0;
        let _ = self.unacknowledged.push_back(PieceInFlight { ticket, pull, delivery, ends_send });
        if ends_send {
            self.sends.pop_front();
        }
        Ok(true)
    }

    fn acknowledge_pieces(&mut self, lane: &mut L) -> Result<(), L::Error> {
        while let Some(piece) = self.unacknowledged.front_mut().filter(|_| !self.lingering.is_full()) {
            if piece.poll(lane)? == PutState::Pending {
                break;
            }
            if piece.delivery.is_some_and(|delivery| !self.write(lane, &delivery.encode())) {
                break;
            }
            if let Some(piece) = self.unacknowledged.pop_front() {
                let _ = self.lingering.push_back(piece);
            }
        }
        while let Some(piece) = self.lingering.front_mut() {
            if let (Some(Pull { source, is_refused: true, .. }), Some(whole)) = (piece.pull, piece.delivery) {
                let _ = self.sends.push_back(Send::staged_instead(source, whole));
                self.in_order_at = Some(self.next_id);
                self.lingering.pop_front();
                continue;
            }
            let awaits_pull =
                piece.pull.is_some_and(|pull| !self.staged.has_passed(self.freed, pull.freed_at));
            if awaits_pull || piece.poll(lane)? != PutState::Done {
                break;
            }
            self.ended = self.ended.wrapping_add(piece.ends_send.into());
            if self.in_order_at.is_none_or(|at| at == self.ended) {
                (self.acknowledged, self.in_order_at) = (self.ended, None);
            }
            self.lingering.pop_front();
        }
        Ok(())
    }

    fn write(&mut self, lane: &mut L, body: &[u64]) -> bool {
        let written = self.channel.send(lane, self.retired, body);
        if written {
            self.retired_reported = self.retired;
        }
        written
    }
}

impl<L: SendLane> PieceInFlight<L> {
    fn poll(&mut self, lane: &mut L) -> Result<PutState, L::Error> {
        let Some(ticket) = &mut self.ticket else { return Ok(PutState::Done) };
        let state = lane.poll(ticket)?;
        if state == PutState::Done {
            self.ticket = None;
        }
        Ok(state)
    }
}
