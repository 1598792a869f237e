//! Makes GPU buffers work in every call of Open MPI, whether or not that was built with CUDA.
//!
//! The library goes before libmpi. For a build with CUDA it stands in for a few of Open MPI's own functions: `startup`
//! has those that set up and tear down, `table` and `accelerator` what 4.x and 5.x ask about GPU memory, `strided`
//! those that pack and unpack, and `rendezvous` one that mishandles GPU buffers. On any build,
//! `staging` stands in for MPI's calls, and gives Open MPI host copies of the GPU buffers that it cannot handle.
//! It first offers a call to `collectives`, which run on the GPUs of one machine. `library` is what both ask of Open MPI.
//!
//! # Safety of the entry points
//! Each takes what Open MPI's function of the same name takes, and one that MPI does not define is called by Open MPI
//! alone.

mod accelerator;
mod collectives;
mod layout;
mod library;
mod rendezvous;
mod session;
mod staging;
mod startup;
mod strided;
mod symbols;
mod table;
mod weak;

use std::ffi::c_int;

use putlane_platform::{Result, boundary};

const OPAL_SUCCESS: c_int = 0;
const OPAL_ERROR: c_int = -1;

/// Runs an entry point: no panic leaves it, and an error is logged and becomes Open MPI's code.
fn entry(call: &str, body: impl FnOnce() -> Result<c_int>) -> c_int {
    boundary::guard(call, body).unwrap_or(OPAL_ERROR)
}
