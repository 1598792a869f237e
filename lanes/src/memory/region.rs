//! One registration of this process's memory.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use putlane_core::base::lanes::{LaneId, Reach};
use putlane_core::memory::export::MemoryHandle;
use putlane_core::memory::region::{MemoryKind, RegionKey, Span};
use putlane_core::put::ring::rdma::Rails;
use putlane_platform::Result;
use putlane_platform::cuda::{Allocation, GpuBuffer};
use putlane_platform::host::shareable;

use super::gpu_access::GpuAccess;

/// A control lane, and how it uses the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FabricId {
    pub lane: LaneId,
    pub rails: Rails,
    /// Only then can it have several rails or a traffic class, and reach GPU memory.
    pub shares_workers: bool,
    pub traffic_class: Option<u8>,
}

impl FabricId {
    /// The fabric between peers that share a directory.
    pub const LOCAL: Self = Self::plain(LaneId::Shm, 0);

    /// The lane on one device, as any peer that has it can use it.
    pub const fn plain(lane: LaneId, device: usize) -> Self {
        Self { lane, rails: Rails::single(device), shares_workers: false, traffic_class: None }
    }

    /// `ucx` on RDMA, with a peer that can share workers.
    pub fn on_rails(rails: Rails, traffic_class: Option<u8>) -> Self {
        Self { lane: LaneId::Ucx, rails, shares_workers: true, traffic_class }
    }

    /// The fabric of a connection between machines, on this side's rails. `None` if the two have no lane in common.
    pub fn between(rails: Rails, caller: Reach, listener: Reach) -> Option<Self> {
        let (lane, shares_workers) =
            (caller.lane_with(listener)?, caller.shares_workers && listener.shares_workers);
        Some(if shares_workers {
            Self::on_rails(rails, caller.traffic_class)
        } else {
            Self::plain(lane, rails.first())
        })
    }
}

/// What a region is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It is only sent from.
    Source,
    /// Peers write it.
    Target,
}

/// A range of addresses, classified. Our own allocations stay while they are registered, even if the caller frees
/// them, so that their addresses cannot pass to other memory while a peer maps them.
pub struct LocalMemory {
    pub span: Span,
    pub gpu: Option<Allocation>,
    pub shareable: Option<Arc<shareable::ShareableFile>>,
    pub(super) _gpu_buffer: Option<Arc<GpuBuffer>>,
}

/// What a peer needs to write memory directly on one lane.
pub struct LaneKey {
    pub lane: LaneId,
    /// An rkey, an IPC handle or the like. It is empty if the peer must stage all the same.
    pub bytes: Vec<u8>,
    /// It travels beside the key.
    pub descriptor: Option<Arc<dyn AsFd + Send + Sync>>,
    /// Whatever must live as long as the key is good.
    pub _registration: Option<Box<dyn Send + Sync>>,
}

/// Makes the keys of one fabric.
pub trait Exporter: Send + Sync {
    fn id(&self) -> FabricId;
    /// The addresses that a key for this memory would cover. `None` if it needs none or can have none.
    fn extent(&self, memory: &LocalMemory, role: Role) -> Option<Span>;
    /// Makes that key, which may be slow. `None` if it turns out that there is none.
    fn make_key(&self, memory: &LocalMemory) -> Result<Option<LaneKey>>;
}

pub(super) struct Grant {
    pub fabric: FabricId,
    pub extent: Span,
    pub key: Arc<LaneKey>,
}

/// A region as one peer is to see it.
pub struct Export<'a> {
    pub handle: MemoryHandle<'a>,
    pub descriptor: Option<OwnedFd>,
}

pub struct Region {
    /// No other region of the runtime ever has it.
    pub id: RegionKey,
    /// What exported handles call this region's process.
    pub owner: u64,
    pub memory: LocalMemory,
    /// For users in this process that hold its address.
    pub is_revoked: Arc<AtomicBool>,
    /// Set for GPU memory that only an adapter reads and writes, and that therefore needs no copier.
    pub is_never_copied: bool,
    pub(super) grants: Vec<Grant>,
    pub(super) gpu_access: OnceLock<Arc<GpuAccess>>,
}

impl Region {
    pub fn span(&self) -> Span {
        self.memory.span
    }

    pub fn kind(&self) -> MemoryKind {
        if self.memory.gpu.is_some() { MemoryKind::Gpu } else { MemoryKind::Host }
    }

    /// `None` for host memory, and until [`Registry::prepare_copies`](super::Registry::prepare_copies).
    #[inline]
    pub fn gpu_access(&self) -> Option<&GpuAccess> {
        self.gpu_access.get().map(Arc::as_ref)
    }

    /// How copiers reach it, for a user that may outlive the region.
    pub fn share_gpu_access(&self) -> Option<Arc<GpuAccess>> {
        self.gpu_access.get().cloned()
    }

    /// Whether connections can move it.
    pub fn is_prepared(&self) -> bool {
        self.memory.gpu.is_none() || self.is_never_copied || self.gpu_access.get().is_some()
    }

    /// The addresses that a peer on this fabric can write directly.
    pub fn direct_extent(&self, fabric: FabricId) -> Option<Span> {
        self.grant(fabric).map(|grant| grant.extent)
    }

    /// Its handle, without a key.
    pub fn handle(&self) -> MemoryHandle<'_> {
        MemoryHandle::new(self.owner, self.id, self.kind(), self.span())
    }

    /// Its handle for a peer on this fabric.
    pub fn export(&self, fabric: FabricId) -> Export<'_> {
        let mut handle = self.handle();
        let Some(Grant { extent, key, .. }) = self.grant(fabric) else {
            return Export { handle, descriptor: None };
        };
        handle.allocation = *extent;
        handle.buffer_id = self.memory.gpu.map_or(0, |allocation| allocation.buffer_id);
        handle.set_key(key.lane, &key.bytes);
        // Without its descriptor the peer's import is refused, and it stages its messages.
        let descriptor = key.descriptor.as_ref().and_then(|file| file.as_fd().try_clone_to_owned().ok());
        Export { handle, descriptor }
    }

    /// Closes the descriptors of a region that will not be exported again.
    pub fn close_descriptors(&mut self) {
        self.grants.retain(|grant| grant.key.descriptor.is_none());
    }

    fn grant(&self, fabric: FabricId) -> Option<&Grant> {
        self.grants.iter().find(|grant| grant.fabric == fabric && !grant.key.bytes.is_empty())
    }
}
