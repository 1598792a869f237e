//! Host memory: the shared segment, and copies into and out of it.

mod copy;
mod pool;
mod segment;

pub use copy::HostCopy;
pub use pool::{CopyPool, Jobs};
pub use segment::{Mapping, Segment, Side};
