//! Host memory: the shared segment, shareable allocations, and copies.

mod bulk;
mod copy;
mod pool;
mod pull;
mod segment;
pub mod shareable;

pub use bulk::{copy_in_bulk, copy_one_step};
pub use copy::{CopyRange, HostCopy, Stores};
pub use pool::{CopyPool, Jobs, Task};
pub use pull::{PullGrant, Puller};
pub use segment::{Mapping, Segment, Side, sealed_file};
