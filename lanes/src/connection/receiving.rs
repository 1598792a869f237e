//! The receiving end of a connection.

use std::collections::VecDeque;

use putlane_core::greeting::{Beacon, Note, Notice};
use putlane_core::put::{MAX_GROUP, ReceiveLane, Receiver, Sizes, Transport};
use putlane_core::region::{MemoryKind, Span};
use putlane_core::table::Key;

use super::copies::{Buffer, LocalCopy};
use super::relief::Relief;
use super::{Connection, End, Link, Message, PIECES};
use crate::cuda::{Direction, GpuCopy};
use crate::host::{HostCopy, Puller, Stores};
use crate::stats::Counters;
use crate::{Error, ErrorKind, Result, log};
use putlane_platform::os::socket::Frame;

/// Receives from one peer, in the order of posting.
pub struct ReceiveConnection(Connection<ReceivingEnd>, Box<Relief<ReceivingEnd>>);

struct ReceivingEnd {
    receiver: Box<Receiver<Link, PIECES>>,
    link: Link,
    /// Whether a receive was posted since the staging ring was last trimmed.
    used: bool,
    notes: VecDeque<Note>,
    parcels: VecDeque<Frame>,
}

impl ReceiveConnection {
    pub(crate) fn new(link: Link) -> Result<Self> {
        let receiver = Box::new(Receiver::new(link.terms()));
        let (notes, parcels) = Default::default();
        let connection = Connection::new(ReceivingEnd { receiver, link, used: false, notes, parcels })?;
        let relief = Relief::new(connection.end.clone());
        Ok(Self(connection, relief))
    }

    /// Registers memory to receive into.
    ///
    /// # Safety
    /// The memory must be of this kind, and writable until it is deregistered or the connection is dropped.
    pub unsafe fn register(&self, span: Span, kind: MemoryKind) -> Result<Key> {
        self.0.register(span, kind)
    }

    /// Ends a registration. If a receive is open in it, the connection fails, so that no more is written.
    pub fn deregister(&self, region: Key) -> Result<()> {
        self.0.deregister(region)
    }

    /// Posts a receive of one or more buffers and returns its id. `None` means "not yet".
    ///
    /// With `completion_optional`, the caller finds out by itself when the data has come.
    pub fn receive(&self, messages: &[Message], completion_optional: bool) -> Result<Option<u32>> {
        if self.1.is_running() {
            return Ok(None);
        }
        self.0.drive(|end| {
            end.begin_call();
            let link = &mut end.link;
            let mut silent = completion_optional && link.runtime.settings.ack_skip;
            let mut buffers = heapless::Vec::<_, MAX_GROUP>::new();
            for message in messages {
                let buffer = link.resolve(message)?;
                let (target, is_direct) = link.offer(message, &buffer)?;
                silent &= is_direct;
                buffers.push((buffer, target)).map_err(|_| putlane_core::Error::GroupSize(messages.len()))?;
            }
            end.used = true;
            let id = end.receiver.post(link, &buffers, silent)?;
            if id.is_none() {
                link.pump();
                link.check_peer()?;
            }
            Ok(id)
        })
    }

    /// Whether short messages can come inline.
    pub fn takes_inline(&self) -> bool {
        self.0.lock().link.ucx.is_none()
    }

    /// Stands in for the next receive if its message has come inline, and returns that message's length. A lost
    /// peer goes unnoticed, so a caller that has waited for a while must post the receive.
    pub fn receive_inline(&self, message: &Message) -> Result<Option<u64>> {
        self.0.drive(|end| {
            let sink = end.link.resolve(message)?;
            end.receiver.take_inline(&mut end.link, &sink, sink.len, message.tag)
        })
    }

    /// The next note from the sender.
    pub fn next_note(&self) -> Option<Note> {
        let mut end = self.0.lock();
        end.read_notices();
        end.notes.pop_front()
    }

    /// The next parcel from the sender.
    pub(crate) fn next_parcel(&self) -> Option<Frame> {
        let mut end = self.0.lock();
        end.read_notices();
        end.parcels.pop_front()
    }

    /// Fails the connection, and tells the peer why.
    pub fn abort(&self, error: &Error) {
        self.0.abort(error);
    }

    /// Advances all receives, and returns the sizes of this one if it is done. That ends it.
    pub fn test(&self, id: u32) -> Result<Option<Sizes>> {
        if self.1.is_running() {
            return Ok(None);
        }
        let mut is_relieved = self.1.is_wanted();
        let sizes = self.0.drive(|end| {
            end.begin_call();
            if !is_relieved {
                // Ready records go out before anything else: the sender may be waiting for them.
                end.link.flush()?;
                end.link.pump();
            }
            let is_busy = end.receiver.progress(&mut end.link)?;
            let sizes = end.receiver.take(id)?;
            match &sizes {
                Some(sizes) if end.link.can_be_relieved() => self.1.note_received(sizes.iter().sum()),
                None if !is_busy => end.link.check_peer()?,
                _ => {}
            }
            is_relieved &= !end.receiver.is_idle();
            Ok(sizes)
        })?;
        if is_relieved {
            self.1.start(self.0.runtime.copy_pool());
        }
        Ok(sizes)
    }
}

impl ReceivingEnd {
    fn begin_call(&mut self) {
        if self.link.begin_call() {
            self.read_notices();
        }
    }

    fn read_notices(&mut self) {
        while let Some(frame) = self.link.next_notice() {
            match Notice::decode(&frame.bytes) {
                Ok(Notice::Imported(region)) => self.link.note_imported(region),
                Ok(Notice::Note(note)) => self.notes.push_back(note),
                Ok(Notice::Parcel(bytes)) => self.parcels.push_back(Frame { bytes: bytes.into(), ..frame }),
                Ok(Notice::Pulls(beacon)) if self.link.ucx.is_none() => self.try_pulls(beacon),
                _ => {}
            }
        }
    }

    fn try_pulls(&mut self, beacon: Beacon) {
        match Puller::new(beacon) {
            Ok(puller) => {
                self.link.puller = Some(puller);
                self.link.tell(Notice::Pulls(beacon), None);
            }
            Err(error) => log::info(format_args!("{} will stage its messages: {error}", self.link.peer)),
        }
    }
}

impl End for ReceivingEnd {
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }

    fn abandon_copies(&mut self) {
        self.link.copies.drain(self.receiver.abandon());
    }

    fn is_using(&mut self, region: Key) -> bool {
        self.receiver.open_sinks().any(|buffer| buffer.region == region && buffer.len > 0)
    }

    fn tend(&mut self) {
        self.link.pump();
        if self.used && self.receiver.is_idle() && self.link.is_idle() {
            self.used = false;
            self.read_notices();
            self.link.copies.trim();
        }
    }

    fn close(&mut self) -> Counters {
        Counters::default()
    }
}

impl Transport for Link {
    type Error = Error;
    type Ticket = LocalCopy;

    fn flush(&mut self) -> Result<bool> {
        Link::flush(self)
    }
}

impl ReceiveLane for Link {
    type Sink = Buffer;

    fn start(&mut self, staged_at: u32, len: u32, sink: &Buffer, offset: u64) -> Result<Option<LocalCopy>> {
        // SAFETY: the receiver keeps pieces inside their buffer, and deregistering waits for copies.
        unsafe { self.copies.stage(Direction::In, sink, offset, staged_at, len.into()) }
    }

    fn poll(&mut self, copy: &mut LocalCopy) -> Result<bool> {
        self.copies.is_done(*copy)
    }

    fn pull(&mut self, sink: &Buffer, address: u64, len: u64) -> Result<()> {
        let puller = self.puller.filter(|_| sink.port.is_none());
        let puller = puller.ok_or(putlane_core::Error::Protocol("a message to pull that we cannot"))?;
        // A sender that has died may have passed its process id on.
        self.require_peer()?;
        // SAFETY: the receiver has checked that the message fits, and the receive is still open.
        unsafe { puller.pull(&self.segment, sink.address, address, len) }.or_else(|cause| {
            self.lose(cause);
            // A sender that has failed has said why.
            while self.next_notice().is_some() {}
            self.require_peer()
        })
    }

    fn fill(&mut self, sink: &Buffer, message: &[u8]) -> Result<()> {
        let (to, from, len) = (sink.address, message.as_ptr(), message.len());
        let Some(port) = sink.port.filter(|_| len > 0) else {
            // SAFETY: the receiver has checked that the message fits, and the receive is still open.
            unsafe { HostCopy { to: to as *mut u8, from, len, stores: Stores::WholeWords }.run() };
            return Ok(());
        };
        if !self.runtime.borrows_context {
            return Err(putlane_core::Error::Protocol("an inline message for a GPU buffer").into());
        }
        let copy = GpuCopy { to, from: from as u64, len: len as u64, direction: Direction::In };
        // SAFETY: as above. The driver has read pageable memory by the time it returns, and we wait besides.
        let started = unsafe { self.copies.start_on_gpu(port, copy) }?;
        self.copies.drain(started.into_iter());
        match started {
            Some(copy) if self.copies.is_done(copy)? => Ok(()),
            _ => Err(Error::new(ErrorKind::Cuda, "the GPU did not take a short message")),
        }
    }
}
