//! The helper process: an [`CopyEngine`](crate::cuda::CopyEngine) that shares no lock with the application.
//!
//! Mappings are requested over a socket. Copies are ordered through a record channel, whose progress counter
//! says how many have finished. The helper sleeps on the socket when idle, and ends when its parent does.

mod client;
mod protocol;
mod server;

pub(super) use client::Helper;
pub use server::serve;
