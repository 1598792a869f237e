//! What can be done for a build of Open MPI, and how its calls are given host copies of GPU buffers.
//!
//! `calls` is the table of the calls that take buffers, and `operands` works out which memory one of them uses. `reach`
//! spares host buffers that work. `support` says whether Open MPI can be left to a GPU buffer. If not, `layout` places the
//! data in host memory, and `requests` says when it is copied back. `claims` and `orphans` keep it until then.
//!
//! `collectives` says which calls the GPUs of one machine can run instead, and the ranks `vote` on each of those.

mod build;
pub mod calls;
pub mod claims;
pub mod collectives;
pub mod layout;
pub mod operands;
pub mod orphans;
pub mod positions;
pub mod reach;
pub mod requests;
pub mod support;
pub mod vote;

pub use build::{Build, CudaMode, release_allows_staging};
