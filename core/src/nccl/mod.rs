//! Decisions that depend on how NCCL reads its own settings.

pub mod filter;
pub mod protocols;
pub mod tuning;
