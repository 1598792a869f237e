//! The `ucx` lane: long messages and GPU data as puts, and everything else in packets of active messages.
//!
//! On TCP each put is answered by a segment of its own, and UCX writes its bytes in no promised order. Records
//! and small payloads therefore travel together in one active message, whose handler stores them.
//!
//! On RDMA a connection has an endpoint on each *rail*, and shares that rail's workers with all others. Anywhere else,
//! and with a peer that cannot share, it has one endpoint on a worker of its own.

mod bounce;
mod endpoint;
mod fabric;
mod lane;
mod mailbox;
mod packet;
mod packet_sender;
mod rails;
mod registrations;
mod slot;
mod worker;

pub use fabric::UcxFabric;
pub use lane::UcxLane;
