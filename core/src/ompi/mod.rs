//! What can be done for a build of Open MPI, and how its calls are given host copies of GPU buffers.
//!
//! `calls` is the table of the calls that take buffers, and `operands` works out which memory one of them uses.
//! `support` says whether Open MPI can be left to it. If not, `layout` places the data in host memory, and
//! `requests` says when it is copied back.

mod build;
pub mod calls;
pub mod layout;
pub mod operands;
pub mod requests;
pub mod support;

pub use build::{Build, CudaMode, release_allows_staging};
