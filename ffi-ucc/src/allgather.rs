//! The allgather, run by libucc, in which a team's ranks learn how to reach each other.

use std::sync::atomic::{AtomicI32, Ordering};

use putlane_core::ucc::bootstrap::RankInfo;
use putlane_core::ucc::call::CollectiveCall;
use putlane_lanes::ucc::Allgather;

use crate::abi::{self, Address, BufferInfo, CollectiveArgs, Status};
use crate::native::Ucc;

pub struct NativeAllgather {
    /// Our part, then everyone's.
    parts: Vec<[u8; RankInfo::BYTES]>,
    request: Address,
}

impl NativeAllgather {
    /// Posts it. A failure is libucc's status.
    ///
    /// # Safety
    /// The team must live, and the result must not be dropped while it is running.
    pub unsafe fn post(ucc: &Ucc, team: Address, ours: RankInfo, ranks: usize) -> Result<Self, Status> {
        let mut allgather = Self { parts: vec![ours.encode(); 1 + ranks], request: 0 };
        let (own, all) = allgather.parts.split_at_mut(1);
        let buffers = [own, all].map(|parts| BufferInfo::host_bytes(parts.as_flattened_mut()));
        let mut args = CollectiveArgs::new(CollectiveCall::ALLGATHER, buffers);
        // SAFETY: the caller keeps the team, and the result with its buffers while this runs.
        unsafe {
            match (ucc.calls.ucc_collective_init)(&mut args, &mut allgather.request, team) {
                abi::OK => {}
                failure => return Err(failure),
            }
            if let failure @ ..abi::OK = (ucc.calls.ucc_collective_post)(allgather.request) {
                allgather.finalize(ucc);
                return Err(failure);
            }
        }
        Ok(allgather)
    }

    /// # Safety
    /// It must not be running, and its team must live.
    pub unsafe fn finalize(self, ucc: &Ucc) {
        // SAFETY: the caller has promised that it has ended, and that its team lives.
        unsafe { (ucc.calls.ucc_collective_finalize)(self.request) };
    }
}

impl Allgather for NativeAllgather {
    fn outcome(&self) -> Result<&[[u8; RankInfo::BYTES]], Status> {
        // SAFETY: a request starts with its status, which libucc sets once the data has come.
        match unsafe { AtomicI32::from_ptr(self.request as *mut i32) }.load(Ordering::Acquire) {
            abi::OK => Ok(&self.parts[1..]),
            status => Err(status),
        }
    }
}
