//! The receiving end of a connection.

use std::ops::Deref;
use std::sync::Arc;

use putlane_core::Error as CoreError;
use putlane_core::base::table::TableKey;
use putlane_core::link::control::MeshMessage;
use putlane_core::memory::region::{MemoryKind, RegionKey, RegistrationKey, Span};
use putlane_core::put::ring::PostedBuffer;
use putlane_core::put::{MAX_GROUP, Sizes};
use putlane_platform::Result;
use putlane_platform::storage::GrowingTable;

use super::end::{AnyPath, Connection, End, Message, STALE_REGION};
use super::runtime::Runtime;
use super::rx_offload::RxOffload;
use crate::link::Link;
use crate::link::control::UserMessage;
use crate::link::exports::WriteAccess;
use crate::link::path::{Described, Path, ReceivePath};
use crate::memory::copies::LocalBuffer;
use crate::memory::{GpuAccess, Region, Role};
use crate::ring::RingReceiver;
use crate::tcp::TcpReceiver;

type Receiver = AnyPath<RingReceiver, TcpReceiver>;

/// Receives from one peer, in the order of posting.
pub struct ReceiveConnection(Connection<ReceivingEnd>, Arc<RxOffload<ReceivingEnd>>);

pub struct ReceivingEnd {
    path: Receiver,
    /// The regions that the connection's caller names by key.
    registered: GrowingTable<RegistrationKey, Region>,
}

impl ReceiveConnection {
    pub(super) fn new(runtime: &Arc<Runtime>, path: Receiver) -> Result<Self> {
        let connection =
            Connection::new(runtime, ReceivingEnd { path, registered: GrowingTable::default() })?;
        let offload =
            RxOffload::new(&connection.end, |end| end.ring().map_or(Ok(()), RingReceiver::read_ahead));
        Ok(Self(connection, offload))
    }

    /// Registers memory to receive into.
    ///
    /// # Safety
    /// The memory must be of this kind, and writable until it is deregistered or the connection is dropped.
    pub unsafe fn register(&self, span: Span, kind: MemoryKind) -> Result<RegistrationKey> {
        let region = self.0.make_region(span, kind, Role::Target)?;
        let key = self.0.lock().registered.insert(region);
        Ok(key.map_err(|_| CoreError::Full("region table"))?)
    }

    /// Ends a registration. If a receive is open in it, the connection fails, so that no more is written.
    pub fn deregister(&self, region: RegistrationKey) -> Result<()> {
        let mut end = self.0.lock();
        let removed = end.registered.remove(region).ok_or(STALE_REGION)?;
        let _ = end.revoke(removed.id);
        // Letting go of the memory may call into CUDA or UCX.
        drop(end);
        Ok(())
    }

    /// Sends a region's handle to the sender, unless it has that already.
    pub(crate) fn export(&self, region: &Region) -> Result<()> {
        let mut end = self.0.lock();
        let Link { exports, control, .. } = end.link();
        exports.export(control, region)?;
        end.path().send_control();
        Ok(())
    }

    /// Ends this connection's use of a region, and says whether the sender had to be told. If a receive is open in
    /// it, the connection fails.
    pub(crate) fn revoke(&self, region: RegionKey) -> Result<bool> {
        self.0.lock().revoke(region)
    }

    /// Posts a receive of one or more buffers and returns its id. `None` means "not yet".
    ///
    /// With `completion_optional`, the caller finds out by itself when the data has come.
    pub fn receive(&self, messages: &[Message], completion_optional: bool) -> Result<Option<u32>> {
        self.call(|end| {
            let mut is_silent = completion_optional && self.0.runtime.settings.ack_skip;
            let mut buffers = heapless::Vec::<_, MAX_GROUP>::new();
            for &Message { span, region: key, tag } in messages {
                let region =
                    if span.len > 0 { Some(end.registered.get_mut(key).ok_or(STALE_REGION)?) } else { None };
                let (buffer, access) =
                    describe(receive_path(&mut end.path).link(), region.as_deref(), span, tag)?;
                if let Some(region) = region.filter(|_| access != WriteAccess::Staged) {
                    region.close_descriptors();
                }
                is_silent &= access == WriteAccess::Direct;
                buffers.push(buffer).map_err(|_| CoreError::GroupSize(messages.len()))?;
            }
            receive_path(&mut end.path).post(&buffers, is_silent)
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
        self.call(|end| {
            let ((mut buffer, target), _) = describe(end.link(), region, span, tag)?;
            // Our own callers have no flush of their own, as NCCL has.
            buffer.is_flushed = buffer.kind == MemoryKind::Gpu && self.0.fabric.shares_workers;
            receive_path(&mut end.path).post(&[(buffer, target)], false)
        })
    }

    /// Posts a receive of one buffer that lies in no region, and that the sender therefore stages.
    ///
    /// # Safety
    /// The memory, and `gpu` for GPU memory, must stay until the receive is done or the connection has failed.
    pub(crate) unsafe fn receive_to(&self, span: Span, gpu: Option<&GpuAccess>) -> Result<Option<u32>> {
        self.call(|end| {
            let buffer = end.link().copies.resolve(span, gpu)?;
            receive_path(&mut end.path)
                .post(&[(buffer, PostedBuffer { tag: 0, span, kind: buffer.kind, region: 0 })], false)
        })
    }

    /// Whether short messages can come inline.
    pub fn takes_inline(&self) -> bool {
        self.0.lane().is_local()
    }

    /// Stands in for the next receive if its message comes inline within so many looks, and returns that message's
    /// length. A lost peer goes unnoticed, so a caller that has waited for a while must post the receive.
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
            let sink = resolve(end.link(), Some(region), span)?;
            end.ring().map_or(Ok(None), |ring| ring.take_inline(&sink, tag, looks))
        })
    }

    /// Starts to make a message that has been received visible to kernels that are running, and returns the id of that
    /// flush. `None` means that it is visible already, as it is unless an adapter has written GPU memory.
    pub fn flush(&self, message: &Message) -> Result<Option<u32>> {
        self.0.drive(|end| {
            let region = end.registered.get(message.region).ok_or(STALE_REGION)?;
            let buffer = resolve(receive_path(&mut end.path).link(), Some(region), message.span)?;
            match end.ring() {
                Some(ring) if buffer.kind == MemoryKind::Gpu => ring.end.start_gpu_flush(message.span),
                _ => Ok(None),
            }
        })
    }

    /// Whether a flush has ended.
    pub fn is_flushed(&self, id: u32) -> Result<bool> {
        self.0.drive(|end| end.ring().map_or(Ok(true), |ring| ring.is_gpu_flushed(id)))
    }

    /// The next message that the mesh at the other end has sent.
    pub fn next_note(&self) -> Option<MeshMessage> {
        std::iter::from_fn(|| self.0.next_message()).find_map(|message| match message {
            UserMessage::Mesh(message) => Some(message),
            UserMessage::Group(_) => None,
        })
    }

    /// Advances all receives, and returns the sizes of this one if it is done. That ends it.
    pub fn test(&self, id: u32) -> Result<Option<Sizes>> {
        let (pool, offload, mut offloads) = (&self.0.runtime.resources.pool, &self.1, false);
        let sizes = self.call(|end| match &mut end.path {
            AnyPath::Ring(ring) if pool.thread_count() > 0 && ring.gains_from_offload() => {
                let is_wanted = offload.is_wanted();
                let sizes = if is_wanted { ring.collect(id) } else { ring.test(id) }?;
                if let Some(sizes) = &sizes {
                    offload.note_received(sizes.iter().sum());
                }
                offloads = is_wanted && !ring.is_idle();
                Ok(sizes)
            }
            path => receive_path(path).test(id),
        })?;
        if offloads {
            offload.start(pool);
        }
        Ok(sizes)
    }

    /// Runs a data-path call, or answers "not yet" while a copy thread holds the connection.
    #[inline]
    fn call<T>(&self, call: impl FnOnce(&mut ReceivingEnd) -> Result<Option<T>>) -> Result<Option<T>> {
        if self.1.is_running() {
            return Ok(None);
        }
        self.0.drive(|end| {
            end.path().begin_call();
            call(end)
        })
    }
}

impl Deref for ReceiveConnection {
    type Target = Connection<ReceivingEnd>;

    fn deref(&self) -> &Self::Target {
        &self.0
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
    let Some(region) = region.filter(|_| span.len > 0) else { return link.copies.resolve(span, None) };
    if !region.is_prepared() {
        return Err(STALE_REGION.into());
    }
    link.copies.resolve_in(region, span)
}

fn describe(
    link: &mut Link,
    region: Option<&Region>,
    span: Span,
    tag: i32,
) -> Result<(Described, WriteAccess)> {
    let buffer = resolve(link, region, span)?;
    let (mut target, mut access) =
        (PostedBuffer { tag, span, kind: buffer.kind, region: 0 }, WriteAccess::Staged);
    if let Some(region) = region.filter(|_| span.len > 0) {
        access = link.exports.offer(&mut link.control, region, span)?;
        if access != WriteAccess::Staged {
            target.region = region.id.to_bits();
        }
    }
    Ok(((buffer, target), access))
}

#[inline]
fn receive_path(path: &mut Receiver) -> &mut dyn ReceivePath {
    match path {
        AnyPath::Ring(ring) => &mut **ring,
        AnyPath::Tcp(tcp) => &mut **tcp,
    }
}

impl ReceivingEnd {
    fn revoke(&mut self, region: RegionKey) -> Result<bool> {
        let path = receive_path(&mut self.path);
        if path.uses(region) {
            return Err(path.fail_in_use());
        }
        let Link { exports, control, .. } = path.link();
        Ok(exports.revoke(control, region))
    }

    /// The path, if it is on rings.
    #[inline]
    fn ring(&mut self) -> Option<&mut RingReceiver> {
        if let AnyPath::Ring(ring) = &mut self.path { Some(ring) } else { None }
    }
}

impl End for ReceivingEnd {
    #[inline]
    fn path(&mut self) -> &mut dyn Path {
        receive_path(&mut self.path)
    }
}
