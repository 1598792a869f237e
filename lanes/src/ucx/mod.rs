//! The `ucx` lane: large host messages as puts, and everything else in batches of active messages.
//!
//! On TCP each put is answered by a packet of its own, and UCX writes its bytes in no promised order. Records
//! and small payloads therefore travel together in one active message, whose handler stores them.

mod batch;
mod endpoint;
mod mailbox;

pub use batch::MAX_PAYLOAD;
pub use endpoint::{Endpoint, Put};
pub use putlane_platform::ucx::{Context, Memory, check, library, require_descriptors};
