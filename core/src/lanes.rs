//! The lanes by name.

use core::ffi::CStr;

/// A way to move bytes. The numbers are part of the exported handle's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LaneId {
    /// One copy into the peer's GPU buffer.
    Cuda = 0,
    /// DMA out to shared pinned memory, and in again by the receiver.
    CudaStaged = 1,
    /// Host buffers through shared memory.
    Shm = 2,
    /// UCX, over whichever transport it has.
    Ucx = 3,
}

impl LaneId {
    /// Every lane, best first.
    pub const ALL: &[Self] = &[Self::Cuda, Self::CudaStaged, Self::Shm, Self::Ucx];
    /// How many lanes there are. Later releases may have more.
    #[doc(hidden)]
    pub const COUNT: usize = Self::ALL.len();

    /// The name that settings and logs use.
    pub fn name(self) -> &'static str {
        self.c_name().to_str().unwrap_or_default()
    }

    /// The same, for C.
    pub fn c_name(self) -> &'static CStr {
        match self {
            Self::Cuda => c"cuda",
            Self::CudaStaged => c"cuda-staged",
            Self::Shm => c"shm",
            Self::Ucx => c"ucx",
        }
    }

    /// Whether it reaches only peers on this machine, with which it shares memory.
    #[inline]
    pub fn is_local(self) -> bool {
        matches!(self, Self::Cuda | Self::CudaStaged | Self::Shm)
    }
}

/// The lanes that may be used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LaneSet(u8);

impl LaneSet {
    /// This set and `lane`.
    #[must_use]
    pub fn with(self, lane: impl Into<LaneId>) -> Self {
        Self(self.0 | 1 << lane.into() as u8)
    }

    /// Whether `lane` is in the set.
    pub fn has(self, lane: impl Into<LaneId>) -> bool {
        self.with(lane) == self
    }

    /// Whether a lane for GPU buffers is in the set.
    pub fn has_gpu(self) -> bool {
        self.has(LaneId::Cuda) || self.has(LaneId::CudaStaged)
    }

    /// Whether a lane for peers on the same machine is in the set.
    pub fn has_local(self) -> bool {
        self.iter().any(LaneId::is_local)
    }

    /// The best lane in the set that reaches other machines.
    pub fn network(self) -> Option<LaneId> {
        self.iter().find(|lane| !lane.is_local())
    }

    fn iter(self) -> impl Iterator<Item = LaneId> {
        LaneId::ALL.iter().copied().filter(move |&lane| self.has(lane))
    }
}
