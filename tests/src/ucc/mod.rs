//! Runs the clients in tests/clients/ucc on a real UCC.

mod job;
mod scenarios;
mod ways;

pub use job::{Job, Load, NEWEST, digests, host, shim};
pub use scenarios::{RESULTS, survivors, survivors_name_it};
pub use ways::{Way, on_each};
