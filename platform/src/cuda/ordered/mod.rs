//! Work in the order of the caller's CUDA streams: the puts, signals and waits of GPU windows, and collectives.

mod exchange;
mod gpu;
mod kernels;
mod sequence;
mod words;

pub use exchange::{Addresses, ExchangeKernel, KernelControl, OnFailure};
pub use gpu::*;
pub use sequence::Sequence;
pub use words::PinnedWords;
