//! The sending end of a connection.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use putlane_core::Error as CoreError;
use putlane_core::memory::region::{MemoryKind, RegionKey, RegistrationKey, Span};
use putlane_core::put::stream::Matching;
use putlane_platform::Result;
use putlane_platform::storage::GrowingTable;

use super::end::{AnyPath, Connection, End, Message, STALE_REGION};
use super::runtime::Runtime;
use crate::link::Link;
use crate::link::control::Until;
use crate::link::path::{Path, SendPath};
use crate::memory::copies::LocalBuffer;
use crate::memory::{GpuAccess, ImportedRegion, Region, Role};
use crate::ring::RingSender;
use crate::tcp::TcpSender;

type Sender = AnyPath<RingSender, TcpSender>;

/// Sends to one peer. Sends with the same tag finish in order.
pub type SendConnection = Connection<SendingEnd>;

/// A region that the connection's caller names by key.
struct Registered {
    region: Region,
    last_send: Option<u32>,
}

pub struct SendingEnd {
    registered: GrowingTable<RegistrationKey, Registered>,
    path: Sender,
}

impl SendConnection {
    pub(super) fn sending(runtime: &Arc<Runtime>, path: Sender) -> Result<Self> {
        Connection::new(runtime, SendingEnd { registered: GrowingTable::default(), path })
    }

    /// Registers memory to send from.
    ///
    /// # Safety
    /// The memory must be of this kind, and readable until it is deregistered or the connection is dropped.
    pub unsafe fn register(&self, span: Span, kind: MemoryKind) -> Result<RegistrationKey> {
        let region = self.make_region(span, kind, Role::Source)?;
        let key = self.lock().registered.insert(Registered { region, last_send: None });
        Ok(key.map_err(|_| CoreError::Full("region table"))?)
    }

    /// Ends a registration. If a send is open in it, the connection fails, so that no more is read.
    pub fn deregister(&self, region: RegistrationKey) -> Result<()> {
        let mut end = self.lock();
        let removed = end.registered.remove(region).ok_or(STALE_REGION)?;
        if removed.last_send.is_some_and(|id| send_path(&mut end.path).uses(removed.region.id, id)) {
            end.path().fail_in_use();
        }
        // Letting go of the memory may call into CUDA or UCX.
        drop(end);
        Ok(())
    }

    /// Starts a send and returns its id. `None` means "not yet", as when it must wait for its receive to be posted.
    pub fn send(&self, message: &Message) -> Result<Option<u32>> {
        let Message { span, region: key, tag } = *message;
        self.drive(|end| {
            let path = send_path(&mut end.path);
            path.begin_call();
            if span.len == 0 {
                let source = path.link().copies.resolve(span, None)?;
                return begin(path, source, tag, Matching::ByTag);
            }
            let registered = end.registered.get_mut(key).ok_or(STALE_REGION)?;
            let source = path.link().copies.resolve_in(&registered.region, span)?;
            let id = begin(path, source, tag, Matching::ByTag)?;
            registered.last_send = id.or(registered.last_send);
            Ok(id)
        })
    }

    /// Starts a send from memory that this connection has not registered. It is an error if the next receive has
    /// another tag. Nothing is put once the peer is known to be lost, since it may have taken its posted buffer back.
    ///
    /// # Safety
    /// The memory, and `gpu` for GPU memory, must stay until the send is done or the connection has failed.
    pub(crate) unsafe fn send_from(
        &self,
        span: Span,
        gpu: Option<&GpuAccess>,
        tag: i32,
    ) -> Result<Option<u32>> {
        self.drive(|end| {
            let source = end.link().copies.resolve(span, gpu)?;
            let path = send_path(&mut end.path);
            path.begin_call();
            let control = &path.link().control;
            control.check_peer()?;
            if control.liveness.loss().is_none() {
                begin(path, source, tag, Matching::Next)
            } else {
                Ok(None)
            }
        })
    }

    /// Sends a short message at once, without waiting for the next receive, which must have one buffer with
    /// this tag. False means that it has to be sent in the usual way.
    #[inline]
    pub fn send_inline(&self, message: &[u8], tag: i32) -> Result<bool> {
        self.drive(|end| match &mut end.path {
            AnyPath::Ring(ring) => ring.send_inline(message, tag),
            AnyPath::Tcp(_) => Ok(false),
        })
    }

    /// Lets a receiver on this machine copy long host messages straight out of their source, if the system
    /// permits that. Such a send is done only once the receiver has been called.
    pub fn allow_pulls(&self) -> Result<()> {
        match &mut self.lock().path {
            AnyPath::Ring(ring) if self.runtime.settings.pull_from.is_some() => ring.allow_pulls(),
            _ => Ok(()),
        }
    }

    /// Takes the number of ranks on this machine that send at the same time, which bears on the route of long messages.
    pub(crate) fn note_neighbours(&self, ranks: usize) {
        if let AnyPath::Ring(ring) = &mut self.lock().path {
            ring.note_neighbours(ranks);
        }
    }

    /// Lets a send be done as soon as its source is free. The caller must have the peer confirm what has arrived before
    /// this process ends.
    pub(crate) fn leave_confirmation_to_user(&self) {
        send_path(&mut self.lock().path).leave_confirmation_to_user();
    }

    /// Tells the statistics whose connection this is.
    pub fn name_ranks(&self, ours: usize, theirs: Option<usize>) {
        self.lock().link().tally.name_ranks(ours, theirs);
    }

    /// A region that the receiver has exported and not revoked.
    pub(crate) fn import(&self, region: RegionKey) -> Option<Arc<ImportedRegion>> {
        let import = self.lock().link().imports.get_mut(region)?.import.clone();
        (!import.is_revoked.load(Ordering::Relaxed)).then_some(import)
    }

    /// Reads what the peer has said. It is an error if the peer is gone.
    pub fn check_peer(&self) -> Result<()> {
        self.drive(|end| {
            end.path().read_control(Until::Drained);
            end.link().control.failure()?;
            end.link().control.check_peer()
        })
    }

    /// Advances all sends, and says whether this one is done.
    pub fn test(&self, id: u32) -> Result<bool> {
        self.drive(|end| {
            let path = send_path(&mut end.path);
            path.begin_call();
            let is_done = path.test(id)?;
            let Link { tally, control, .. } = path.link();
            tally.time_test(control.data_lane, id, is_done);
            Ok(is_done)
        })
    }
}

#[inline]
fn begin(path: &mut dyn SendPath, source: LocalBuffer, tag: i32, matching: Matching) -> Result<Option<u32>> {
    Ok(path.send(source, tag, matching)?.inspect(|&id| path.link().tally.time_send(id)))
}

#[inline]
fn send_path(path: &mut Sender) -> &mut dyn SendPath {
    match path {
        AnyPath::Ring(ring) => &mut **ring,
        AnyPath::Tcp(tcp) => &mut **tcp,
    }
}

impl End for SendingEnd {
    #[inline]
    fn path(&mut self) -> &mut dyn Path {
        send_path(&mut self.path)
    }

    fn close(&mut self) {
        send_path(&mut self.path).linger();
    }
}
