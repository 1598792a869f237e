//! Registered memory, here and in a peer.

pub mod export;
pub mod import_cache;
pub mod region;
