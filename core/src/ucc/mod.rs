//! The decisions of the UCC shim that need no UCC.

pub mod call;
pub mod handle;
