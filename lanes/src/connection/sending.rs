//! The sending end of a connection.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use putlane_core::Error as CoreError;
use putlane_core::control::{ControlMessage, MeshMessage};
use putlane_core::put::Sender;
use putlane_core::region::{MemoryKind, Span};
use putlane_core::table::Key;
use putlane_platform::host::Side;
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, Result};

use super::control::{Until, UserMessage};
use super::end::{Connection, End, Message, PIECES, STALE_REGION};
use super::link::Link;
use super::send_lane::SendingLane;
use crate::copies::LocalBuffer;
use crate::memory::{GpuAccess, Import, Region, Role};
use crate::stats::Counters;

/// Sends that may be waiting for their turn.
const SENDS: usize = 256;
/// In lines: far enough that the receiver's polling does not take the line back.
const CLAIM_AHEAD: u32 = 3;

/// Sends to one peer. Sends finish in order.
pub struct SendConnection(pub(crate) Connection<SendingEnd>);

/// A region that the connection's caller names by key.
struct Registered {
    region: Region,
    last_send: Option<u32>,
}

pub(crate) struct SendingEnd {
    sender: Box<Sender<SendingLane, SENDS, PIECES>>,
    registered: GrowingTable<Registered>,
    lane: SendingLane,
}

impl SendConnection {
    pub(crate) fn new(link: Link) -> Result<Self> {
        let sender = Box::new(Sender::new(link.terms()));
        Connection::new(SendingEnd {
            sender,
            registered: GrowingTable::default(),
            lane: SendingLane::new(link),
        })
        .map(Self)
    }

    /// Registers memory to send from.
    ///
    /// # Safety
    /// The memory must be of this kind, and readable until it is deregistered or the connection is dropped.
    pub unsafe fn register(&self, span: Span, kind: MemoryKind) -> Result<Key> {
        let region = self.0.register(span, kind, Role::Source)?;
        let key = self.0.lock().registered.insert(Registered { region, last_send: None });
        Ok(key.map_err(|_| CoreError::Full("region table"))?)
    }

    /// Ends a registration. If a send is open in it, the connection fails, so that no more is read.
    pub fn deregister(&self, region: Key) -> Result<()> {
        let mut end = self.0.lock();
        let removed = end.registered.remove(region).ok_or(STALE_REGION)?;
        if removed.last_send.is_some_and(|id| !end.sender.is_done(id)) {
            end.fail_in_use();
        }
        // Letting go of the memory may call into CUDA or UCX.
        drop(end);
        Ok(())
    }

    /// Starts a send and returns its id. `None` means that its receive has not been posted yet.
    pub fn send(&self, message: &Message) -> Result<Option<u32>> {
        self.0.drive(|end| {
            end.begin_call();
            end.send_registered(message)
        })
    }

    /// As [`Self::send`], where it is an error if the next receive has another tag. Nothing is put once the peer
    /// is known to have failed, since it may have taken its posted buffer back.
    pub fn send_in_order(&self, message: &Message) -> Result<Option<u32>> {
        self.0.drive(|end| end.in_order(message.tag, |end| end.send_registered(message)))
    }

    /// As [`Self::send_in_order`], from memory that this connection has not registered.
    ///
    /// # Safety
    /// The memory, and `gpu` for GPU memory, must stay until the send is done or the connection has failed.
    pub(crate) unsafe fn send_from(
        &self,
        span: Span,
        gpu: Option<&GpuAccess>,
        tag: i32,
    ) -> Result<Option<u32>> {
        self.0.drive(|end| {
            let source = end.lane.link.copies.resolve(span, None, gpu)?;
            end.in_order(tag, |end| end.send(source, tag))
        })
    }

    /// Sends a short message at once, without waiting for the next receive, which must have one buffer with
    /// this tag. False means that it has to be sent in the usual way.
    #[inline]
    pub fn send_inline(&self, message: &[u8], tag: i32) -> Result<bool> {
        self.0.drive(|end| {
            // On a network, a side that finished and closed before the receive was posted could lose the record.
            let lane = end.lane.link.control.lane;
            let is_sent = lane.is_local() && end.sender.send_inline(&mut end.lane, message, tag)?.is_some();
            if is_sent {
                end.lane.count(lane, message.len() as u64, None);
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
        if self.0.runtime.settings.pull_from.is_some()
            && let Some(probe) = lane.link.lane.grant_pulls()?
        {
            lane.has_granted_pulls = true;
            lane.link.control.tell(ControlMessage::Pulls(probe), None);
        }
        Ok(())
    }

    /// Sends a message for [`ReceiveConnection::next_note`](super::ReceiveConnection::next_note).
    pub fn tell(&self, message: MeshMessage) {
        self.0.tell(UserMessage::Mesh(message));
    }

    /// A region that the receiver has exported and not revoked.
    pub(crate) fn import(&self, region: Key) -> Option<Arc<Import>> {
        let import = self.0.lock().lane.imports.get_mut(region)?.import.clone();
        (!import.is_revoked.load(Ordering::Relaxed)).then_some(import)
    }

    /// Reads what the peer has said. It is an error if the peer is gone.
    pub fn check_peer(&self) -> Result<()> {
        self.0.drive(|end| {
            end.read_control(Until::Drained);
            end.lane.link.control.check_peer()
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
                end.wait_for_peer()?;
            }
            Ok(is_done)
        })
    }
}

impl SendingEnd {
    fn in_order(
        &mut self,
        tag: i32,
        send: impl FnOnce(&mut Self) -> Result<Option<u32>>,
    ) -> Result<Option<u32>> {
        self.begin_call();
        let control = &self.lane.link.control;
        if control.liveness.loss().is_some() {
            return control.check_peer().map(|()| None);
        }
        match send(self)? {
            None if self.sender.expects_other_than(tag) => Err(CoreError::OutOfOrder.into()),
            id => Ok(id),
        }
    }

    fn send_registered(&mut self, message: &Message) -> Result<Option<u32>> {
        let Message { span, region: key, tag } = *message;
        let mut gpu = None;
        if span.len > 0 {
            let region = &self.registered.get(key).ok_or(STALE_REGION)?.region;
            region.span().offset_of(span)?;
            gpu = region.gpu_access();
        }
        let source = self.lane.link.copies.resolve(span, None, gpu)?;
        let id = self.send(source, tag)?;
        if let Some(registered) = self.registered.get_mut(key).filter(|_| id.is_some() && span.len > 0) {
            registered.last_send = id;
        }
        Ok(id)
    }

    fn send(&mut self, source: LocalBuffer, tag: i32) -> Result<Option<u32>> {
        let id = self.sender.send(&mut self.lane, source, source.len, tag)?;
        if id.is_none() {
            self.wait_for_peer()?;
        }
        Ok(id)
    }

    /// For a call that is about to answer "not yet".
    fn wait_for_peer(&mut self) -> Result<()> {
        self.lane.link.pump(1);
        self.lane.link.control.check_peer()
    }

    fn forget_revoked(&mut self) {
        if self.sender.is_idle() {
            self.lane.imports.forget_revoked(&mut *self.lane.link.lane);
        }
    }
}

impl End for SendingEnd {
    #[inline]
    fn link(&mut self) -> &mut Link {
        &mut self.lane.link
    }

    fn read_control(&mut self, until: Until) {
        self.lane.read_control(until);
        self.forget_revoked();
    }

    fn abandon_copies(&mut self) {
        self.lane.link.copies.drain(self.sender.abandon().filter_map(|ticket| ticket.local_copy()));
    }

    fn tend(&mut self) {
        self.lane.link.pump(1);
        if !self.lane.imports.is_empty() && !self.lane.link.control.is_watched && self.lane.link.is_idle() {
            self.lane.read_control(Until::Drained);
        }
        self.forget_revoked();
    }

    fn close(&mut self) -> Counters {
        // The janitor has long since pushed out whatever an idle lane held.
        if self.sender.is_idle() && !self.lane.link.is_idle() {
            self.lane.link.lane.linger();
        }
        self.lane.counters
    }
}
