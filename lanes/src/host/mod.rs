//! Host memory: the shared segment, shareable allocations, and copies.

mod copy;
mod pool;
mod segment;
pub mod shareable;

pub use copy::HostCopy;
pub use pool::{CopyPool, Jobs};
pub use segment::{Mapping, Segment, Side};
