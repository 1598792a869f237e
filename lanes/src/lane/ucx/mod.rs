//! The `ucx` lane: large host messages as puts, and everything else in packets of active messages.
//!
//! On TCP each put is answered by a segment of its own, and UCX writes its bytes in no promised order. Records
//! and small payloads therefore travel together in one active message, whose handler stores them.

mod endpoint;
mod lane;
mod mailbox;
mod packet;

pub use lane::UcxFabric;
