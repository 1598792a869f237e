//! The decisions and formats of the `ucx` lane on RDMA, where connections share the workers of one or more *rails*.

pub mod address;
pub mod keys;
mod rails;
pub mod site;
pub mod stripes;

pub use rails::{MAX_RAILS, Rails};
