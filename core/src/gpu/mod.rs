//! Orders and tracks the work of a GPU.

pub mod attempts;
pub mod copy_orders;
pub mod events;
pub mod gpu_pair;
pub mod runs;
pub mod stall;
pub mod sums;
