//! What the two ends of a connection do alike.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::LaneId;
use putlane_core::group::{self, Settling};
use putlane_core::link::control::ControlMessage;
use putlane_core::link::silence::Waiting;
use putlane_core::memory::region::{MemoryKind, RegistrationKey, Span};
use putlane_platform::host::Segment;
use putlane_platform::memory::{Hint, is_managed};
use putlane_platform::os::poller::Poller;
use putlane_platform::os::{clock, tcp};
use putlane_platform::{Error, ErrorKind, Result};

use crate::connection::runtime::Runtime;
use crate::link::Link;
use crate::link::control::{Until, UserMessage};
use crate::link::path::{PUMP_PERIOD, Path};
use crate::memory::{Exporter, FabricId, Region, Role};
use crate::runtime::janitor::{JanitorKey, Tended};

pub const STALE_REGION: CoreError = CoreError::Stale("memory handle");

/// A buffer to send or to receive into.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// Its addresses.
    pub span: Span,
    /// The registration around it, on the same connection. An empty buffer needs none.
    pub region: RegistrationKey,
    /// Pairs a send with one buffer of a grouped receive.
    pub tag: i32,
}

/// One of the two paths. All lanes are driven through the traits of the paths, and what only rings can do is asked of
/// the variant.
pub enum AnyPath<R, T> {
    Ring(Box<R>),
    Tcp(Box<T>),
}

/// The state of one end, behind its lock.
pub trait End: Send + 'static {
    fn path(&mut self) -> &mut dyn Path;

    /// Readies the end to be severed for good.
    fn close(&mut self) {}

    #[inline]
    fn link(&mut self) -> &mut Link {
        self.path().link()
    }
}

impl<E: End> Tended for Mutex<E> {
    fn tend(&self) -> Option<Duration> {
        // A connection that is locked is being driven, and may be left with unsent bytes at any moment.
        let Ok(mut end) = self.try_lock() else { return (!self.is_poisoned()).then_some(PUMP_PERIOD) };
        end.link().control.failure().ok()?;
        end.path().check_silence(clock::now());
        end.path().tend()
    }
}

/// One end, which any thread may call.
pub struct Connection<E: End> {
    pub(super) end: Arc<Mutex<E>>,
    /// Makes the keys of regions for this connection's peer. `None` on `tcp`.
    pub(crate) exporter: Option<Arc<dyn Exporter>>,
    pub(crate) fabric: FabricId,
    pub(super) runtime: Arc<Runtime>,
    visits: JanitorKey,
}

impl<E: End> Connection<E> {
    pub(super) fn new(runtime: &Arc<Runtime>, mut end: E) -> Result<Self> {
        let fabric = end.link().fabric;
        let exporter = runtime.exporter(fabric)?;
        let end = Arc::new(Mutex::new(end));
        runtime.janitor.start()?;
        let visits = runtime.janitor.adopt(end.clone())?;
        Ok(Self { end, exporter, fabric, runtime: runtime.clone(), visits })
    }

    /// The lane that carries its records.
    pub fn lane(&self) -> LaneId {
        self.fabric.lane
    }

    /// Says that its caller has GPU copies of its own to start, and must come back soon for those.
    pub(crate) fn note_gpu_work(&self) {
        self.lock().link().has_gpu_work = true;
    }

    /// The memory that both ends map, if they are on one machine.
    pub fn shared_segment(&self) -> Option<Arc<Segment>> {
        self.lock().link().copies.segment().ok().filter(|_| self.lane().is_local()).cloned()
    }

    /// From now on only [`Self::next_message`] reads the control socket.
    pub fn watch(&self, poller: &Poller, token: usize) -> Result<()> {
        let mut end = self.lock();
        let control = &mut end.link().control;
        // A group waits for its members at all times, as an open receive does.
        control.patience.watches_idle |= control.patience.counts(Waiting::ToReceive);
        control.is_watched = true;
        poller.watch(end.path().control_socket()?, token, self.lane() == LaneId::Tcp)
    }

    /// Sends a message to the user of the other end.
    pub fn tell(&self, message: UserMessage) {
        let mut room = [0; group::GroupMessage::BYTES];
        let message = match message {
            UserMessage::Mesh(message) => ControlMessage::Mesh(message),
            // The room holds any message.
            UserMessage::Group(message) => {
                ControlMessage::Group(message.encode(&mut room).unwrap_or_default())
            }
        };
        let mut end = self.lock();
        end.link().control.tell(message, None);
        end.path().send_control();
    }

    /// The next message from the user of the other end.
    pub fn next_message(&self) -> Option<UserMessage> {
        let mut end = self.lock();
        end.path().read_control(Until::UserMessage);
        end.link().control.next_for_user()
    }

    /// Sends the messages that wait. It is an error if the connection has failed, or its peer is lost for good.
    pub fn settle(&self) -> Result<Settling> {
        let mut end = self.lock();
        let backlog = end.path().send_control();
        end.link().control.settling(backlog)
    }

    /// Sends the messages that wait, and returns the bytes that a peer which lives does not have yet.
    pub fn send_queued(&self) -> u64 {
        let mut end = self.lock();
        let backlog = end.path().send_control();
        if end.link().control.is_over() { 0 } else { backlog }
    }

    /// Whether the connection has failed, or its peer is known to be lost.
    pub fn is_over(&self) -> bool {
        self.lock().link().control.is_over()
    }

    /// Whether bytes of the control socket are on a network. A peer that does not read has no part in how long they take.
    pub fn has_bytes_in_flight(&self) -> bool {
        let mut end = self.lock();
        !(self.lane().is_local() || end.link().control.is_over())
            && end.path().control_socket().is_ok_and(|socket| tcp::signs(socket).has_bytes_in_flight)
    }

    /// Keeps the pages of a staging ring that the ends share, so that messages after a pause are as fast as any.
    pub fn keep_warm(&self) {
        if self.lane().is_local() {
            self.lock().link().copies.keep_warm();
        }
    }

    /// Fails the connection, and tells the peer why.
    pub fn abort(&self, error: &Error) {
        self.lock().path().fail(error.clone());
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, E> {
        self.end.lock().unwrap_or_else(|poisoned| {
            let mut end = poisoned.into_inner();
            end.path().fail(Error::new(
                ErrorKind::Internal,
                "an earlier call on this connection hit an internal error",
            ));
            end
        })
    }

    /// Runs a data-path call. A bad argument changes nothing; any other error fails the connection for good.
    #[inline]
    pub(super) fn drive<T>(&self, call: impl FnOnce(&mut E) -> Result<T>) -> Result<T> {
        let mut end = self.lock();
        end.link().control.failure()?;
        call(&mut end)
            .map_err(|error| if error.kind == ErrorKind::Argument { error } else { end.path().fail(error) })
    }

    /// Makes a region for this connection alone.
    pub(super) fn make_region(&self, span: Span, kind: MemoryKind, role: Role) -> Result<Region> {
        // The driver copies managed memory under the lock of the application's context, which `cudaFree` holds while it
        // waits for a kernel that waits for us. The CPU needs no lock.
        let kind = if kind == MemoryKind::Gpu && is_managed(span) { MemoryKind::Host } else { kind };
        // This may wait for the application's CUDA context, which may be waiting for this connection.
        let registry = &self.runtime.registry;
        let memory = registry.describe(span, Hint::Stated(kind))?;
        let (mut region, fabric) = (registry.register(memory, role, self.exporter.as_deref())?, self.fabric);
        // That spares the process a second CUDA context, and the helper.
        region.is_never_copied = fabric.shares_workers && region.direct_extent(fabric).is_some();
        registry.prepare_copies(&region)?;
        // Its queues are opened now, so that no data path has to.
        self.lock().link().copies.resolve(span, region.gpu_access())?;
        Ok(region)
    }
}

impl<E: End> Drop for Connection<E> {
    fn drop(&mut self) {
        self.runtime.janitor.release(self.visits);
        let mut end = self.lock();
        end.close();
        end.path().sever();
    }
}
