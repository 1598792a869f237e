//! Work in the order of the caller's CUDA streams: the puts, signals and waits of GPU windows.

mod gpu;
mod kernels;

pub use gpu::*;
