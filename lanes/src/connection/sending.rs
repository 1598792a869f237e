//! The sending end of a connection.

use putlane_core::put::Sender;
use putlane_core::region::{MemoryKind, Span};
use putlane_core::table::Key;

use super::send_lane::SendingLane;
use super::{Connection, End, Link, Message, PIECES};
use crate::Result;
use crate::stats::Counters;

/// Sends that may be waiting for their turn.
const SENDS: usize = 256;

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
            let source = end.lane.link.resolve(message)?;
            let id = end.sender.send(&mut end.lane, source, source.len, message.tag)?;
            let link = &mut end.lane.link;
            if id.is_none() {
                link.pump();
                link.check_peer()?;
            } else if source.len > 0 {
                link.regions.get_mut(message.region)?.state.last_send = id;
            }
            Ok(id)
        })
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
