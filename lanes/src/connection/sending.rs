//! The sending end of a connection.

use putlane_core::greeting::{Note, Notice};
use putlane_core::lane::Lane;
use putlane_core::put::Sender;
use putlane_core::region::{MemoryKind, Span};
use putlane_core::table::Key;

use super::send_lane::SendingLane;
use super::{Connection, End, Link, Message, PIECES};
use crate::host::{Promise, Side};
use crate::stats::Counters;
use crate::{Error, Result};

/// Sends that may be waiting for their turn.
const SENDS: usize = 256;
/// In lines: far enough that the receiver's polling does not take the line back.
const CLAIM_AHEAD: u32 = 3;

/// Sends to one peer. Sends finish in order.
pub struct SendConnection(Connection<SendingEnd>);

struct SendingEnd {
    sender: Box<Sender<SendingLane, SENDS, PIECES>>,
    lane: SendingLane,
}

impl SendConnection {
    pub(crate) fn new(link: Link) -> Result<Self> {
        Connection::new(SendingEnd {
            sender: Box::new(Sender::new(link.terms())),
            lane: SendingLane::new(link),
        })
        .map(Self)
    }

    /// Registers memory to send from.
    ///
    /// # Safety
    /// The memory must be of this kind, and readable until it is deregistered or the connection is dropped.
    pub unsafe fn register(&self, span: Span, kind: MemoryKind) -> Result<Key> {
        self.0.register(span, kind)
    }

    /// Ends a registration. If a send is open in it, the connection fails, so that no more is read.
    pub fn deregister(&self, region: Key) -> Result<()> {
        self.0.deregister(region)
    }

    /// Starts a send and returns its id. `None` means that its receive has not been posted yet.
    pub fn send(&self, message: &Message) -> Result<Option<u32>> {
        self.0.drive(|end| {
            end.begin_call();
            end.send(message)
        })
    }

    /// As [`Self::send`], where it is an error if the next receive has another tag. Nothing is put once the peer
    /// is known to have failed, since it may have taken its posted buffer back.
    pub fn send_in_order(&self, message: &Message) -> Result<Option<u32>> {
        self.0.drive(|end| {
            end.begin_call();
            if end.lane.link.is_lost() {
                return end.lane.link.check_peer().map(|()| None);
            }
            match end.send(message)? {
                None if end.sender.expects_other_than(message.tag) => {
                    Err(putlane_core::Error::OutOfOrder.into())
                }
                id => Ok(id),
            }
        })
    }

    /// Sends a short message at once, without waiting for the next receive, which must have one buffer with
    /// this tag. False means that it has to be sent in the usual way.
    pub fn send_inline(&self, message: &[u8], tag: i32) -> Result<bool> {
        self.0.drive(|end| {
            // Through UCX, a side that finished and closed before the receive was posted could lose the record.
            let is_sent =
                end.lane.link.ucx.is_none() && end.sender.send_inline(&mut end.lane, message, tag)?.is_some();
            if is_sent {
                end.lane.count(Lane::Shm, message.len() as u64, None);
                let coming = end.sender.word_ahead(&end.lane, CLAIM_AHEAD);
                end.lane.link.segment.claim(Side::Receiver, coming);
            }
            Ok(is_sent)
        })
    }

    /// Lets a receiver on this machine copy long host messages straight out of their source, if the system
    /// permits that. Such a send is done only once the receiver has been called.
    pub fn allow_pulls(&self) -> Result<()> {
        let lane = &mut self.0.lock().lane;
        if lane.link.ucx.is_none() && lane.link.runtime.settings.pull_from.is_some() && lane.promise.is_none()
        {
            let (promise, beacon) = Promise::new(lane.link.segment.clone())?;
            lane.promise = Some(promise);
            lane.link.tell(Notice::Pulls(beacon), None);
        }
        Ok(())
    }

    /// Sends a note, for [`ReceiveConnection::next_note`](super::ReceiveConnection::next_note).
    pub fn tell(&self, note: Note) {
        self.0.lock().link().tell(Notice::Note(note), None);
    }

    /// Sends a parcel, for `ReceiveConnection::next_parcel`. A descriptor can go only to this machine.
    pub(crate) fn send_parcel(&self, parcel: &[u8], descriptor: Option<std::os::fd::OwnedFd>) {
        self.0.lock().link().tell(Notice::Parcel(parcel), descriptor);
    }

    /// Sends the notes and parcels that wait. Returns how many are left for a peer that lives.
    pub(crate) fn flush_notices(&self) -> usize {
        self.0.lock().link().flush_notices()
    }

    /// Reads what the peer has said. It is an error if the peer is gone.
    pub fn check_peer(&self) -> Result<()> {
        self.0.drive(|end| {
            end.read_notices();
            end.lane.link.check_peer()
        })
    }

    /// Fails the connection, and tells the peer why.
    pub fn abort(&self, error: &Error) {
        self.0.abort(error);
    }

    /// Advances all sends, and says whether this one is done.
    pub fn test(&self, id: u32) -> Result<bool> {
        self.0.drive(|end| {
            end.begin_call();
            end.sender.progress(&mut end.lane)?;
            let is_done = end.sender.is_done(id);
            if !is_done {
                end.lane.link.pump();
                end.lane.link.check_peer()?;
            }
            Ok(is_done)
        })
    }
}

impl SendingEnd {
    fn send(&mut self, message: &Message) -> Result<Option<u32>> {
        let source = self.lane.link.resolve(message)?;
        let id = self.sender.send(&mut self.lane, source, source.len, message.tag)?;
        let link = &mut self.lane.link;
        if id.is_none() {
            link.pump();
            link.check_peer()?;
        } else if source.len > 0 {
            link.regions.get_mut(message.region)?.state.last_send = id;
        }
        Ok(id)
    }

    fn begin_call(&mut self) {
        if self.lane.link.begin_call() {
            self.read_notices();
        }
    }

    fn read_notices(&mut self) {
        self.lane.read_notices();
        if self.sender.is_idle() {
            self.lane.forget_revoked();
        }
    }
}

impl End for SendingEnd {
    fn link(&mut self) -> &mut Link {
        &mut self.lane.link
    }

    fn abandon_copies(&mut self) {
        self.lane.promise = None;
        self.lane.link.copies.drain(self.sender.abandon().filter_map(|ticket| ticket.local_copy()));
    }

    fn is_using(&mut self, region: Key) -> bool {
        let last_send = self.lane.link.regions.get_mut(region).ok().and_then(|region| region.state.last_send);
        last_send.is_some_and(|id| !self.sender.is_done(id))
    }

    fn tend(&mut self) {
        self.lane.link.pump();
        if self.lane.has_remotes() && self.lane.link.is_idle() {
            self.read_notices();
        }
    }

    fn close(&mut self) -> Counters {
        // The janitor has long since pushed out whatever an idle endpoint held.
        let has_just_finished = self.sender.is_idle() && !self.lane.link.is_idle();
        if let Some(endpoint) = self.lane.link.ucx.as_mut().filter(|_| has_just_finished) {
            endpoint.drain();
        }
        self.lane.counters
    }
}
