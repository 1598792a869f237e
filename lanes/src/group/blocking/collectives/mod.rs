//! Collectives that run as kernels over a window which every member has mapped.

mod calls;
mod proof;
mod setup;
mod window;

pub use calls::Collectives;
pub use setup::Wishes;
