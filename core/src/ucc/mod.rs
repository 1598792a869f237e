//! The decisions of the UCC shim that need no UCC.

pub mod bootstrap;
pub mod call;
pub mod exchange;
pub mod handle;
pub mod lifeline;
pub mod schedule;
pub mod status;
pub mod team;
