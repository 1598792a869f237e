//! The lanes by name.

use core::ffi::CStr;

use serde::{Deserialize, Serialize};

/// A way to move bytes. An exported handle has its keys in this order.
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
    /// The kernel's TCP sockets.
    Tcp = 4,
}

impl LaneId {
    /// Every lane, best first.
    pub const ALL: &[Self] = &[Self::Cuda, Self::CudaStaged, Self::Shm, Self::Ucx, Self::Tcp];
    /// How many lanes there are. Later releases may have more.
    #[doc(hidden)]
    pub const COUNT: usize = Self::ALL.len();

    /// The name that settings and logs use.
    pub fn name(self) -> &'static str {
        self.c_name().to_str().unwrap_or_default()
    }

    /// The name that settings and logs use, as a C string.
    pub fn c_name(self) -> &'static CStr {
        match self {
            Self::Cuda => c"cuda",
            Self::CudaStaged => c"cuda-staged",
            Self::Shm => c"shm",
            Self::Ucx => c"ucx",
            Self::Tcp => c"tcp",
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
    pub fn with(self, lane: LaneId) -> Self {
        Self(self.0 | 1 << lane as u8)
    }

    /// Whether `lane` is in the set.
    pub fn has(self, lane: LaneId) -> bool {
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

    /// The lanes of this set for peers on the same machine.
    #[must_use]
    pub fn local(self) -> Self {
        self.iter().filter(|lane| lane.is_local()).fold(Self::default(), Self::with)
    }

    /// The first lane in the set that reaches other machines.
    pub fn network(self) -> Option<LaneId> {
        self.iter().find(|lane| !lane.is_local())
    }

    fn iter(self) -> impl Iterator<Item = LaneId> {
        LaneId::ALL.iter().copied().filter(move |&lane| self.has(lane))
    }
}

/// How one side can reach other machines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    pub ucx: bool,
    /// Whether `ucx` would run on an RDMA adapter.
    pub rdma: bool,
    pub tcp: bool,
    /// Whether connections on that adapter can share its workers.
    pub shares_workers: bool,
    /// The class that the caller wants for the connection, in both directions.
    pub traffic_class: Option<u8>,
    /// The threads that it has for compression on `tcp`. With none, it wants no compression.
    pub coding_threads: u8,
}

impl Reach {
    /// The best lane that both sides have.
    pub fn lane_with(self, other: Self) -> Option<LaneId> {
        match (self.ucx && other.ucx, self.rdma && other.rdma, self.tcp && other.tcp) {
            (true, true, _) | (true, _, false) => Some(LaneId::Ucx),
            (_, _, true) => Some(LaneId::Tcp),
            (false, _, false) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ucx_is_for_rdma_and_for_those_who_have_nothing_else() {
        let plain = Reach { ucx: true, tcp: true, ..Reach::default() };
        let (rdma, tcp_alone) = (Reach { rdma: true, ..plain }, Reach { ucx: false, ..plain });
        let ucx_alone = Reach { tcp: false, ..plain };
        for (one, other, lane) in [
            (rdma, rdma, Some(LaneId::Ucx)),
            (rdma, plain, Some(LaneId::Tcp)),
            (plain, plain, Some(LaneId::Tcp)),
            (rdma, tcp_alone, Some(LaneId::Tcp)),
            (plain, ucx_alone, Some(LaneId::Ucx)),
            (tcp_alone, ucx_alone, None),
        ] {
            assert_eq!([one.lane_with(other), other.lane_with(one)], [lane; 2]);
        }
    }
}
