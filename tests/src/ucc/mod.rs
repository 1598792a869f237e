//! Runs the clients in tests/clients/ucc on a real UCC.

mod job;
mod ways;

pub use job::{Job, Load, NEWEST, digests, host, shim};
pub use ways::{Way, on_each};
