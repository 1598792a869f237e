//! Memory of either kind: what an address is, and allocations that peers can map.

mod allocator;
mod classify;

pub use allocator::{allocate_on_gpu, free, gpu_buffer_at};
pub use classify::{Hint, classify, is_managed};
