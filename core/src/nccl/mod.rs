//! Decisions that depend on how NCCL reads its own settings, and on what it does with them.

pub mod buffers;
pub mod collectives;
pub mod protocols;
pub mod rma;
pub mod terms;
pub mod tuning;
