//! Decisions that depend on how NCCL reads its own settings, and on what it does with them.

#[doc(hidden)]
pub mod buffers;
pub mod filter;
pub mod protocols;
#[doc(hidden)]
pub mod rma;
#[doc(hidden)]
pub mod terms;
pub mod tuning;
