//! The four lanes of the first release.

use crate::lanes::LaneId;
pub use crate::lanes::LaneSet;
use crate::region::MemoryKind;

/// A way to move bytes, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// One copy into the peer's GPU buffer.
    Cuda = 0,
    /// DMA out to shared pinned memory, and in again by the receiver.
    CudaStaged = 1,
    /// Host buffers through shared memory.
    Shm = 2,
    /// UCX. It also stands for any later lane between machines.
    Ucx = 3,
}

impl Lane {
    /// How many lanes there are.
    pub const COUNT: usize = 4;
    /// Every lane, best first.
    pub const ALL: [Self; Self::COUNT] = [Self::Cuda, Self::CudaStaged, Self::Shm, Self::Ucx];

    /// The name that settings and logs use.
    pub fn name(self) -> &'static str {
        LaneId::from(self).name()
    }

    /// The lane of a message that is staged in memory shared on one machine.
    pub fn staged(source: MemoryKind, target: MemoryKind) -> Self {
        crate::route::staged_lane(LaneId::Shm, source, target).into()
    }
}

impl From<Lane> for LaneId {
    fn from(lane: Lane) -> Self {
        [Self::Cuda, Self::CudaStaged, Self::Shm, Self::Ucx][lane as usize]
    }
}

impl From<LaneId> for Lane {
    fn from(lane: LaneId) -> Self {
        Self::ALL.get(lane as usize).copied().unwrap_or(Self::Ucx)
    }
}
