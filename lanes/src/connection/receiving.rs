//! The receiving end of a connection.

use std::sync::Arc;

use putlane_core::Error as CoreError;
use putlane_core::control::{ControlMessage, MeshMessage};
use putlane_core::put::{MAX_GROUP, Receiver, Sizes, Target};
use putlane_core::region::{MemoryKind, Span};
use putlane_core::table::Key;
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, Result, log};

use super::control::{Until, UserMessage};
use super::end::{Connection, End, Message, PIECES, STALE_REGION};
use super::exports::{Access, Exports};
use super::link::Link;
use super::rx_offload::RxOffload;
use crate::copies::LocalBuffer;
use crate::memory::{Region, Role};
use crate::stats::Counters;

/// Receives from one peer, in the order of posting.
pub struct ReceiveConnection(pub(crate) Connection<ReceivingEnd>, Arc<RxOffload<ReceivingEnd>>);

pub(crate) struct ReceivingEnd {
    receiver: Box<Receiver<Link, PIECES>>,
    link: Link,
    exports: Exports,
    /// The regions that the connection's caller names by key.
    registered: GrowingTable<Region>,
    /// Whether a receive was posted since the staging ring was last trimmed.
    is_used: bool,
}

impl ReceiveConnection {
    pub(crate) fn new(link: Link) -> Result<Self> {
        let (receiver, exports) = (Box::new(Receiver::new(link.terms())), Exports::new(link.fabric.id()));
        let end =
            ReceivingEnd { receiver, link, exports, registered: GrowingTable::default(), is_used: false };
        let connection = Connection::new(end)?;
        let offload = RxOffload::new(&connection.end);
        Ok(Self(connection, offload))
    }

    /// Registers memory to receive into.
    ///
    /// # Safety
    /// The memory must be of this kind, and writable until it is deregistered or the connection is dropped.
    pub unsafe fn register(&self, span: Span, kind: MemoryKind) -> Result<Key> {
        let region = self.0.register(span, kind, Role::Target)?;
        let key = self.0.lock().registered.insert(region);
        Ok(key.map_err(|_| CoreError::Full("region table"))?)
    }

    /// Ends a registration. If a receive is open in it, the connection fails, so that no more is written.
    pub fn deregister(&self, region: Key) -> Result<()> {
        let mut end = self.0.lock();
        let removed = end.registered.remove(region).ok_or(STALE_REGION)?;
        let _ = end.revoke(removed.id);
        // Letting go of the memory may call into CUDA or UCX.
        drop(end);
        Ok(())
    }

    /// Sends a region's handle to the sender, unless it has that already.
    pub(crate) fn export(&self, region: &Region) -> Result<()> {
        let end = &mut *self.0.lock();
        end.exports.export(&mut end.link.control, region)
    }

    /// Ends this connection's use of a region, and says whether the sender had to be told. If a receive is open in
    /// it, the connection fails.
    pub(crate) fn revoke(&self, region: Key) -> Result<bool> {
        self.0.lock().revoke(region)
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
            let mut is_silent = completion_optional && self.0.runtime.settings.ack_skip;
            let mut buffers = heapless::Vec::<_, MAX_GROUP>::new();
            for &Message { span, region: key, tag } in messages {
                let region =
                    if span.len > 0 { Some(end.registered.get_mut(key).ok_or(STALE_REGION)?) } else { None };
                let (buffer, access) =
                    describe(&mut end.link, &mut end.exports, region.as_deref(), span, tag)?;
                if let Some(region) = region.filter(|_| access != Access::Staged) {
                    region.close_descriptors();
                }
                is_silent &= access == Access::Direct;
                buffers.push(buffer).map_err(|_| CoreError::GroupSize(messages.len()))?;
            }
            end.post(&buffers, is_silent)
        })
    }

    /// Posts a receive of one buffer in a prepared region, or else in host memory that the sender must not write itself.
    ///
    /// # Safety
    /// The memory must stay writable until the receive is done, its region is revoked or the connection has failed.
    pub(crate) unsafe fn receive_into(
        &self,
        region: Option<&Region>,
        span: Span,
        tag: i32,
    ) -> Result<Option<u32>> {
        if self.1.is_running() {
            return Ok(None);
        }
        self.0.drive(|end| {
            end.begin_call();
            let (buffer, _) = describe(&mut end.link, &mut end.exports, region, span, tag)?;
            end.post(&[buffer], false)
        })
    }

    /// Whether short messages can come inline.
    pub fn takes_inline(&self) -> bool {
        self.0.lane().is_local()
    }

    /// Stands in for the next receive if its message has come inline, and returns that message's length. A lost
    /// peer goes unnoticed, so a caller that has waited for a while must post the receive.
    pub fn receive_inline(&self, message: &Message) -> Result<Option<u64>> {
        let Message { span, region: key, tag } = *message;
        self.0.drive(|end| {
            let region = if span.len > 0 { Some(end.registered.get(key).ok_or(STALE_REGION)?) } else { None };
            let sink = resolve(&mut end.link, region, span)?;
            end.receiver.take_inline(&mut end.link, &sink, sink.len, tag)
        })
    }

    /// As [`Self::receive_inline`], into a prepared region, and with so many looks.
    ///
    /// # Safety
    /// The memory must be writable.
    #[inline]
    pub(crate) unsafe fn receive_inline_into(
        &self,
        region: &Region,
        span: Span,
        tag: i32,
        looks: u32,
    ) -> Result<Option<u64>> {
        self.0.drive(|end| {
            let sink = resolve(&mut end.link, Some(region), span)?;
            for _ in 0..looks {
                if let Some(len) = end.receiver.take_inline(&mut end.link, &sink, sink.len, tag)? {
                    return Ok(Some(len));
                }
            }
            Ok(None)
        })
    }

    /// The next message that [`SendConnection::tell`](super::SendConnection::tell) has sent.
    pub fn next_note(&self) -> Option<MeshMessage> {
        std::iter::from_fn(|| self.0.next_message()).find_map(|message| match message {
            UserMessage::Mesh(message) => Some(message),
            UserMessage::Group(_) => None,
        })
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
        let (pool, mut offloads) = (&self.0.runtime.resources.pool, self.1.is_wanted());
        let sizes = self.0.drive(|end| {
            end.begin_call();
            if !offloads {
                // Ready records go out before anything else: the sender may be waiting for them.
                end.link.flush()?;
                end.link.pump(1);
            }
            let is_busy = end.receiver.progress(&mut end.link)?;
            let sizes = end.receiver.take(id)?;
            match &sizes {
                Some(sizes) if pool.thread_count() > 0 && end.link.lane.gains_from_offload() => {
                    self.1.note_received(sizes.iter().sum());
                }
                None if !is_busy => end.link.control.check_peer()?,
                _ => {}
            }
            offloads &= !end.receiver.is_idle();
            Ok(sizes)
        })?;
        if offloads {
            self.1.start(pool);
        }
        Ok(sizes)
    }
}

impl Drop for ReceiveConnection {
    fn drop(&mut self) {
        self.1.wait();
    }
}

/// Checks a buffer against its region.
#[inline]
fn resolve(link: &mut Link, region: Option<&Region>, span: Span) -> Result<LocalBuffer> {
    let Some(region) = region.filter(|_| span.len > 0) else { return link.copies.resolve(span, None, None) };
    region.span().offset_of(span)?;
    if !region.is_prepared() {
        return Err(STALE_REGION.into());
    }
    link.copies.resolve(span, Some(region.id), region.gpu_access())
}

/// A buffer as we and the sender see it.
type Described = (LocalBuffer, Target);

fn describe(
    link: &mut Link,
    exports: &mut Exports,
    region: Option<&Region>,
    span: Span,
    tag: i32,
) -> Result<(Described, Access)> {
    let buffer = resolve(link, region, span)?;
    let (mut target, mut access) = (Target { tag, span, kind: buffer.kind(), region: 0 }, Access::Staged);
    if let Some(region) = region.filter(|_| span.len > 0) {
        access = exports.offer(&mut link.control, region, span)?;
        if access != Access::Staged {
            target.region = region.id.to_bits();
        }
    }
    Ok(((buffer, target), access))
}

impl ReceivingEnd {
    fn post(&mut self, buffers: &[Described], is_silent: bool) -> Result<Option<u32>> {
        self.is_used = true;
        let id = self.receiver.post(&mut self.link, buffers, is_silent)?;
        if id.is_none() {
            self.link.pump(1);
            self.link.control.check_peer()?;
        }
        Ok(id)
    }

    fn revoke(&mut self, region: Key) -> Result<bool> {
        if !self.receiver.is_idle() && self.receiver.open_sinks().any(|buffer| buffer.region == Some(region))
        {
            return Err(self.fail_in_use());
        }
        Ok(self.exports.revoke(&mut self.link.control, region))
    }
}

impl End for ReceivingEnd {
    #[inline]
    fn link(&mut self) -> &mut Link {
        &mut self.link
    }

    fn read_control(&mut self, until: Until) {
        let (Link { control, lane, .. }, mut refusal) = (&mut self.link, None);
        control.read(until, |message, _| {
            match message {
                ControlMessage::Imported(region) => self.exports.note_imported(region),
                ControlMessage::Pulls(probe) => match lane.accept_pulls(probe) {
                    Ok(()) => return Ok(Some(ControlMessage::Pulls(probe))),
                    Err(error) => refusal = Some(error),
                },
                _ => {}
            }
            Ok(None)
        });
        if let Some(error) = refusal {
            log::info(format_args!("{} will stage its messages: {error}", control.peer));
        }
    }

    fn abandon_copies(&mut self) {
        self.link.copies.drain(self.receiver.abandon());
    }

    fn tend(&mut self) {
        self.link.pump(1);
        if self.is_used && self.receiver.is_idle() && self.link.is_idle() {
            self.is_used = false;
            if !self.link.control.is_watched {
                self.read_control(Until::Drained);
            }
            self.link.copies.trim();
        }
    }

    fn close(&mut self) -> Counters {
        Counters::default()
    }
}
