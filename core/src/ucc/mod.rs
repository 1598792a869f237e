//! The decisions of the UCC shim that need no UCC.

pub mod bootstrap;
pub mod call;
pub mod handle;
pub mod request;
pub mod status;
pub mod team;
