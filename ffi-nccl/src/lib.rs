//! `libputlane-nccl.so`: runs a communicator's collectives as our kernels where that is faster, and forwards the rest.
//!
//! It stands in front of NCCL, preloaded or linked. Each export first asks `routing` where its caller would have gone
//! without us. Only calls to the one NCCL that we have adopted come to `entries`.
//!
//! # Safety of the entry points
//! Each has the contract of its namesake in `nccl.h`. A bad argument is forwarded, for NCCL to refuse.
#![allow(non_snake_case)]

/// cbindgen:ignore
mod communicator;
/// cbindgen:ignore
mod entries;
/// cbindgen:ignore
mod exports;
/// cbindgen:ignore
mod making;
/// cbindgen:ignore
mod nccl;
/// cbindgen:ignore
mod routing;
/// cbindgen:ignore
mod team;
/// cbindgen:ignore
mod turns;

use std::ffi::c_void;

/// The size in bytes of the largest all-reduce that putlane runs for this `ncclComm_t`. It is 0 if NCCL runs all its
/// collectives, and `UINT64_MAX` if there is no limit.
///
/// The library's other exports are calls of NCCL, which `nccl.h` declares.
#[unsafe(no_mangle)]
pub extern "C" fn putlane_nccl_largest_taken(comm: *mut c_void) -> u64 {
    communicator::find(comm).and_then(|communicator| Some(communicator.open_team()?.largest)).unwrap_or(0)
}
