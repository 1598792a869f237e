//! Host memory: the shared segment, shareable allocations, and copies.

mod bulk;
mod copy;
mod pool;
mod segment;
pub mod shareable;

pub use bulk::copy_in_bulk;
pub use copy::HostCopy;
pub use pool::{CopyPool, Jobs};
pub use segment::{Mapping, Segment, Side};
