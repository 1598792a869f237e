//! The `shm` lane: both ends map one segment, so a record is a few stores and a staged piece is a copy on each side.
//!
//! A put into shareable memory is one copy. Puts into GPU memory go to the `cuda` lane, which has no records of its own.

use std::sync::Arc;

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::LaneId;
use putlane_core::base::table::Key;
use putlane_core::link::control::PullProbe;
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_core::put::ring::PutState;
use putlane_core::put::ring::channel;
use putlane_platform::Result;
use putlane_platform::cuda::{Direction, Shared};
use putlane_platform::host::{HostCopy, Jobs, PullGrant, Puller, Segment, Side, copy_one_step};

use super::cuda::{self, CudaLane};
use super::interface::{Fabric, Lane, Place, Resolution, Ticket};
use crate::memory::copies::{Copies, LocalBuffer, LocalCopy};
use crate::memory::{Exporter, FabricId, Import, LaneKey, LocalMemory, Role};
use crate::runtime::resources::Resources;

pub struct ShmFabric {
    id: FabricId,
    resources: Arc<Resources>,
}

impl ShmFabric {
    pub fn new(id: FabricId, resources: Arc<Resources>) -> Self {
        Self { id, resources }
    }
}

impl Exporter for ShmFabric {
    fn id(&self) -> FabricId {
        self.id
    }

    fn extent(&self, memory: &LocalMemory, role: Role) -> Option<Span> {
        let (lane, extent) = match (&memory.gpu, &memory.shareable) {
            (Some(allocation), _) => (LaneId::Cuda, allocation.span),
            (None, Some(allocation)) => (LaneId::Shm, allocation.span()),
            (None, None) => return None,
        };
        (role == Role::Target && self.resources.settings.lanes.has(lane)).then_some(extent)
    }

    fn make_key(&self, memory: &LocalMemory) -> Result<Option<LaneKey>> {
        if let Some(allocation) = &memory.gpu {
            return Ok(cuda::make_key(allocation));
        }
        Ok(memory.shareable.clone().map(|allocation| LaneKey {
            lane: LaneId::Shm,
            bytes: Shared::HOST_KEY.into(),
            descriptor: Some(allocation),
            _registration: None,
        }))
    }
}

impl Fabric for ShmFabric {
    fn open(&self, segment: Arc<Segment>, side: Side) -> Result<Box<dyn Lane>> {
        Ok(Box::new(ShmLane {
            segment,
            peer: side.other(),
            cuda: CudaLane::default(),
            jobs: Jobs::default(),
            grant: None,
            puller: None,
            resources: self.resources.clone(),
        }))
    }
}

struct ShmLane {
    segment: Arc<Segment>,
    peer: Side,
    cuda: CudaLane,
    /// For puts into shareable memory.
    jobs: Jobs,
    /// On a sender, while the receiver is allowed to pull.
    grant: Option<PullGrant>,
    /// On a receiver that can pull.
    puller: Option<Puller>,
    resources: Arc<Resources>,
}

impl Lane for ShmLane {
    fn write_record(&mut self, at: usize, record: &[u64]) -> bool {
        channel::store(self.segment.inbox(self.peer), at, record);
        true
    }

    fn forget(&mut self, region: Key) {
        self.cuda.forget(region);
    }

    fn resolve<'a>(
        &'a mut self,
        copies: &Copies,
        import: &'a Import,
        source: &LocalBuffer,
        target: Span,
    ) -> Resolution<'a> {
        if import.kind == MemoryKind::Gpu {
            return self.cuda.resolve(copies, import, source, target);
        }
        match import.host_address() {
            Ok(base) => {
                let address = base + (target.base - import.allocation.base);
                Resolution::Ready(Place { region: import.region, address, queue: None })
            }
            Err(error) => Resolution::Refused(error),
        }
    }

    unsafe fn put(
        &mut self,
        copies: &mut Copies,
        source: &LocalBuffer,
        len: u64,
        to: Place,
    ) -> Result<Option<Ticket>> {
        if let Some(queue) = to.queue {
            // SAFETY: the caller's promise.
            return unsafe { cuda::put(copies, queue, source, len, to.address) };
        }
        let (to, from) = (to.address as *mut u8, source.address as *const u8);
        let copy = HostCopy { to, from, len: len as usize, stores: self.resources.stores_into(len) };
        Ok(Some(Ticket::Stepwise(copy)))
    }

    unsafe fn stage(
        &mut self,
        copies: &mut Copies,
        source: &LocalBuffer,
        offset: u64,
        len: u64,
        staged_at: u32,
    ) -> Result<Option<Ticket>> {
        // SAFETY: the caller's promise.
        Ok(unsafe { copies.stage(Direction::Out, source, offset, staged_at, len) }?.map(Ticket::Local))
    }

    unsafe fn poll(&mut self, copies: &mut Copies, ticket: &mut Ticket) -> Result<PutState> {
        // SAFETY: both ranges were promised to `put`, which made the ticket.
        let mut step =
            |rest: &mut HostCopy| unsafe { copy_one_step(&self.resources.pool, &mut self.jobs, rest) };
        let is_done = match ticket {
            Ticket::Stepwise(rest) => step(rest),
            Ticket::Local(LocalCopy::Finished) => true,
            Ticket::Local(copy) => copies.is_done(*copy)?,
            _ => return Err(CoreError::Stale("ticket").into()),
        };
        Ok(if is_done { PutState::Done } else { PutState::Pending })
    }

    fn grant_pulls(&mut self) -> Result<Option<PullProbe>> {
        if self.grant.is_some() {
            return Ok(None);
        }
        let (grant, probe) = PullGrant::new(self.segment.clone())?;
        self.grant = Some(grant);
        Ok(Some(probe))
    }

    fn accept_pulls(&mut self, probe: PullProbe) -> Result<()> {
        self.puller = Some(Puller::new(probe)?);
        Ok(())
    }

    unsafe fn pull(&mut self, to: u64, from: u64, len: u64) -> Result<()> {
        let puller = self.puller.ok_or(CoreError::Protocol("a message to pull that we cannot"))?;
        // SAFETY: the caller's promise.
        unsafe { puller.pull(&self.segment, to, from, len) }
    }

    /// The GPU imports stay until the end is dropped, since unmapping one may wait for the application's kernels.
    fn sever(&mut self, _: &mut Copies) {
        self.grant = None;
    }
}
