//! The `shm` lane: both ends map one segment, so a record is a few stores and a staged piece is a copy on each side.
//!
//! A put into shareable memory is one copy. Puts into GPU memory go to the `cuda` lane, which has no records of its own.

use std::sync::Arc;

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::LaneId;
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_core::put::ring::PutState;
use putlane_platform::Result;
use putlane_platform::cuda::{Direction, GpuCopy, SharedMemory};
use putlane_platform::host::{HostCopy, Jobs, PullGrant, Puller, copy_one_step};

use super::cuda::{self, CudaLane};
use super::ticket::{PieceTicket, RemoteBuffer, Resolution};
use crate::memory::copies::{Copies, LocalBuffer, LocalCopy};
use crate::memory::{Exporter, FabricId, ImportedRegion, LaneKey, LocalMemory, Role};
use crate::runtime::resources::Resources;

/// Makes the keys with which peers on this machine map our memory.
pub struct ShmFabric(pub Arc<Resources>);

impl Exporter for ShmFabric {
    fn id(&self) -> FabricId {
        FabricId::LOCAL
    }

    fn extent(&self, memory: &LocalMemory, role: Role) -> Option<Span> {
        let (lane, extent) = match (&memory.gpu, &memory.shareable) {
            (Some(allocation), _) => (LaneId::Cuda, allocation.span),
            (None, Some(allocation)) => (LaneId::Shm, allocation.span()),
            (None, None) => return None,
        };
        (role == Role::Target && self.0.settings.lanes.has(lane)).then_some(extent)
    }

    fn make_key(&self, memory: &LocalMemory) -> Result<Option<LaneKey>> {
        if let Some(allocation) = &memory.gpu {
            return Ok(cuda::make_key(allocation));
        }
        Ok(memory.shareable.clone().map(|allocation| LaneKey {
            lane: LaneId::Shm,
            bytes: SharedMemory::HOST_KEY.into(),
            descriptor: Some(allocation),
            _registration: None,
        }))
    }
}

pub struct ShmLane {
    pub(super) cuda: CudaLane,
    /// For puts into shareable memory.
    jobs: Jobs,
    /// On a sender, while the receiver is allowed to pull.
    pub(super) grant: Option<PullGrant>,
    /// On a sender, whether the receiver has said that it can pull.
    pub(super) is_pulled: bool,
    /// On a sender, whether every rank of the machine has copy threads, and cores for them.
    pub(super) has_spare_cores: bool,
    /// On a receiver that can pull.
    pub(super) puller: Option<Puller>,
    resources: Arc<Resources>,
}

impl ShmLane {
    pub fn new(resources: Arc<Resources>) -> Self {
        let (cuda, jobs) = Default::default();
        Self { cuda, jobs, grant: None, is_pulled: false, has_spare_cores: false, puller: None, resources }
    }

    /// Finds the way from `source` to `target`, which the caller has checked against the import's allocation.
    pub(super) fn resolve<'a>(
        &'a mut self,
        copies: &Copies,
        import: &'a ImportedRegion,
        source: &LocalBuffer,
        target: Span,
    ) -> Resolution<'a> {
        if import.kind == MemoryKind::Gpu {
            return self.cuda.resolve(copies, import, source, target);
        }
        match import.host_address() {
            Ok(base) => {
                let address = base + (target.base - import.allocation.base);
                Resolution::Ready(RemoteBuffer { region: import.region, address, queue: None })
            }
            Err(error) => Resolution::Refused(error),
        }
    }

    /// Starts to put `len` bytes from the start of the source.
    ///
    /// # Safety
    /// The source must stay valid, and the place's import open, until the ticket is done or abandoned.
    pub(super) unsafe fn put(
        &mut self,
        copies: &mut Copies,
        source: &LocalBuffer,
        len: u64,
        to: RemoteBuffer,
    ) -> Result<Option<PieceTicket>> {
        if let Some(queue) = to.queue {
            let direction = if source.queue.is_some() { Direction::Across } else { Direction::In };
            let copy = GpuCopy { to: to.address, from: source.address, len, direction };
            // SAFETY: the caller keeps the source valid and the import open until the copy has ended.
            return Ok(unsafe { copies.start_on_gpu(queue, copy) }?.map(PieceTicket::Local));
        }
        let (to, from) = (to.address as *mut u8, source.address as *const u8);
        let copy = HostCopy { to, from, len: len as usize, stores: self.resources.stores_into(len) };
        Ok(Some(PieceTicket::Stepwise(copy)))
    }

    /// Advances a put or a staged piece.
    ///
    /// # Safety
    /// The ticket must not be done yet, so that the promise made to [`Self::put`] still holds.
    pub(super) unsafe fn poll(&mut self, copies: &Copies, ticket: &mut PieceTicket) -> Result<PutState> {
        // SAFETY: the caller of `put`, which made the ticket, keeps both ranges valid until it is done.
        let mut step =
            |rest: &mut HostCopy| unsafe { copy_one_step(&self.resources.pool, &mut self.jobs, rest) };
        let is_done = match ticket {
            PieceTicket::Stepwise(rest) => step(rest),
            PieceTicket::Local(LocalCopy::Finished) => true,
            PieceTicket::Local(copy) => copies.is_done(*copy)?,
            _ => return Err(CoreError::Stale("ticket").into()),
        };
        Ok(if is_done { PutState::Done } else { PutState::Pending })
    }
}
