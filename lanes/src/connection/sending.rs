//! The sending end of a connection.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::LaneId;
use putlane_core::base::table::Key;
use putlane_core::link::control::MeshMessage;
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_core::put::stream::Order;
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, Result};

use super::end::{Connection, End, Message, STALE_REGION};
use super::runtime::Runtime;
use crate::link::control::{Until, UserMessage};
use crate::link::path::{Path, SendPath};
use crate::memory::{GpuAccess, Import, Region, Role};

/// Sends to one peer. Sends finish in order.
pub struct SendConnection(pub(crate) Connection<SendingEnd>);

/// A region that the connection's caller names by key.
struct Registered {
    region: Region,
    last_send: Option<u32>,
}

pub(crate) struct SendingEnd {
    registered: GrowingTable<Key, Registered>,
    path: Box<dyn SendPath>,
}

impl SendConnection {
    pub(super) fn new(runtime: &Arc<Runtime>, path: Box<dyn SendPath>) -> Result<Self> {
        Connection::new(runtime, SendingEnd { registered: GrowingTable::default(), path }).map(Self)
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
        if removed.last_send.is_some_and(|id| !end.path.is_done(id)) {
            end.path.fail_in_use();
        }
        // Letting go of the memory may call into CUDA or UCX.
        drop(end);
        Ok(())
    }

    /// Starts a send and returns its id. `None` means "not yet", as when it must wait for its receive to be posted.
    pub fn send(&self, message: &Message) -> Result<Option<u32>> {
        self.0.drive(|end| {
            end.path.begin_call();
            end.send_registered(message, Order::ByTag)
        })
    }

    /// As [`Self::send`], where it is an error if the next receive has another tag. Nothing is put once the peer
    /// is known to have failed, since it may have taken its posted buffer back.
    pub fn send_in_order(&self, message: &Message) -> Result<Option<u32>> {
        self.0.drive(
            |end| if end.begin_in_order()? { end.send_registered(message, Order::Next) } else { Ok(None) },
        )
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
            let source = end.link().copies.resolve(span, None, gpu)?;
            if end.begin_in_order()? { end.path.send(source, tag, Order::Next) } else { Ok(None) }
        })
    }

    /// Sends a short message at once, without waiting for the next receive, which must have one buffer with
    /// this tag. False means that it has to be sent in the usual way.
    #[inline]
    pub fn send_inline(&self, message: &[u8], tag: i32) -> Result<bool> {
        self.0.drive(|end| end.path.send_inline(message, tag))
    }

    /// Lets a receiver on this machine copy long host messages straight out of their source, if the system
    /// permits that. Such a send is done only once the receiver has been called.
    pub fn allow_pulls(&self) -> Result<()> {
        if self.0.runtime.settings.pull_from.is_some() { self.0.lock().path.allow_pulls() } else { Ok(()) }
    }

    /// The lane that carries its records.
    pub fn lane(&self) -> LaneId {
        self.0.lane()
    }

    /// Whether it shares memory with its peer.
    pub fn is_local(&self) -> bool {
        self.0.lane().is_local()
    }

    /// Tells the statistics whose connection this is.
    pub fn name_ranks(&self, ours: usize, theirs: Option<usize>) {
        self.0.lock().link().tally.name_ranks(ours, theirs);
    }

    /// Sends a message for [`ReceiveConnection::next_note`](super::ReceiveConnection::next_note).
    pub fn tell(&self, message: MeshMessage) {
        self.0.tell(UserMessage::Mesh(message));
    }

    /// A region that the receiver has exported and not revoked.
    pub(crate) fn import(&self, region: Key) -> Option<Arc<Import>> {
        let import = self.0.lock().path.imports().get_mut(region)?.import.clone();
        (!import.is_revoked.load(Ordering::Relaxed)).then_some(import)
    }

    /// Reads what the peer has said. It is an error if the peer is gone.
    pub fn check_peer(&self) -> Result<()> {
        self.0.drive(|end| {
            end.path.read_control(Until::Drained);
            end.link().control.failure()?;
            end.link().control.check_peer()
        })
    }

    /// Spends memory so that messages after a pause are as fast as any.
    pub fn keep_warm(&self) {
        self.0.keep_warm();
    }

    /// Fails the connection, and tells the peer why.
    pub fn abort(&self, error: &Error) {
        self.0.abort(error);
    }

    /// Advances all sends, and says whether this one is done.
    pub fn test(&self, id: u32) -> Result<bool> {
        self.0.drive(|end| {
            end.path.begin_call();
            end.path.test(id)
        })
    }
}

impl SendingEnd {
    /// Starts a call that sends in order. False if nothing may be sent, since the peer is known to be lost.
    fn begin_in_order(&mut self) -> Result<bool> {
        self.path.begin_call();
        let control = &self.link().control;
        control.check_peer().map(|()| control.liveness.loss().is_none())
    }

    fn send_registered(&mut self, message: &Message, order: Order) -> Result<Option<u32>> {
        let Message { span, region: key, tag } = *message;
        let copies = &mut self.path.link().copies;
        let source = match span.len {
            0 => copies.resolve(span, None, None)?,
            _ => copies.resolve_in(&self.registered.get(key).ok_or(STALE_REGION)?.region, span)?,
        };
        let id = self.path.send(source, tag, order)?;
        if let Some(registered) = self.registered.get_mut(key).filter(|_| id.is_some() && span.len > 0) {
            registered.last_send = id;
        }
        Ok(id)
    }
}

impl End for SendingEnd {
    #[inline]
    fn path(&mut self) -> &mut dyn Path {
        &mut *self.path
    }
}
