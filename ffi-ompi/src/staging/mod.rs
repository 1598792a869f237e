//! Stands in for MPI's own calls, and gives Open MPI host copies of the GPU buffers that it cannot handle.
//!
//! `calls` exports the core's table, and `completions`, `requests` and `windows` the calls that finish what those
//! began. All are made by `interpose`. `search` finds a call's GPU memory, and an `operation` is its host copies, with
//! `dense` arguments where those leave gaps out. The `stager` keeps the operations that are in flight, with `orphans` for
//! those whose requests were freed. `communicators` shows the collectives each new one, and `spawn` passes the shim on to the processes that a program starts.

mod calls;
mod communicators;
mod completions;
mod dense;
mod interpose;
mod operation;
mod orphans;
mod requests;
mod search;
mod spawn;
mod stager;
mod windows;

use std::ffi::c_int;

pub use stager::end;

use crate::symbols::functions;
use crate::{entry, session};

functions! {
    QUERY: unsafe extern "C" fn() -> c_int = c"MPIX_Query_cuda_support";
}

/// Returns 1 if MPI's calls take GPU buffers. Where the shim does not serve them, the answer is Open MPI's own.
///
/// # Safety
/// It may be called at any time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MPIX_Query_cuda_support() -> c_int {
    let answer = entry("MPIX_Query_cuda_support", || match session::get() {
        Some(_) => Ok(1),
        // SAFETY: the call is passed on as it came.
        None => Ok(QUERY.get().map_or(0, |query| unsafe { query() })),
    });
    answer.max(0)
}
