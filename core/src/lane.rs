//! The lanes by name, and the choice among them.

use crate::region::MemoryKind;

/// A way to move bytes, best first. The numbers are part of the exported handle's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// One copy into the peer's GPU buffer.
    Cuda = 0,
    /// DMA out to shared pinned memory, and in again by the receiver.
    CudaStaged = 1,
    /// Host buffers through shared memory.
    Shm = 2,
    /// UCX, over whichever transport it has.
    Ucx = 3,
}

impl Lane {
    /// How many lanes there are.
    pub const COUNT: usize = 4;
    /// Every lane, best first.
    pub const ALL: [Self; Self::COUNT] = [Self::Cuda, Self::CudaStaged, Self::Shm, Self::Ucx];

    /// The name that settings and logs use.
    pub fn name(self) -> &'static str {
        ["cuda", "cuda-staged", "shm", "ucx"][self as usize]
    }

    /// The lane of a message that is staged in memory shared on one machine.
    pub fn staged(source: MemoryKind, target: MemoryKind) -> Self {
        if (source, target) == (MemoryKind::Host, MemoryKind::Host) { Self::Shm } else { Self::CudaStaged }
    }
}

/// The lanes that may be used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LaneSet(u8);

impl LaneSet {
    /// This set and `lane`.
    #[must_use]
    pub fn with(self, lane: Lane) -> Self {
        Self(self.0 | 1 << lane as u8)
    }

    /// Whether `lane` is in the set.
    pub fn has(self, lane: Lane) -> bool {
        self.with(lane) == self
    }

    /// Whether a lane for GPU buffers is in the set.
    pub fn has_gpu(self) -> bool {
        self.has(Lane::Cuda) || self.has(Lane::CudaStaged)
    }

    /// Whether a lane for peers on the same machine is in the set.
    pub fn has_local(self) -> bool {
        self.has_gpu() || self.has(Lane::Shm)
    }
}
