//! Asynchronous copies that their user polls, and that cannot deadlock against the application.
//!
//! An NCCL kernel spins until its data arrives, and calls such as `cudaFree` wait for that kernel while they
//! hold their context's lock. A copy that needs the same lock would never start. So copies come from a
//! context of our own, and memory that belongs to the application's context (`cudaMalloc`), which the driver
//! locks even when another context copies it, is reached from a helper process.

pub(super) mod copy;
mod driver_copy;
pub(super) mod engine;
pub(super) mod event_driver;
pub mod helper;
mod kernel;
pub mod pair;
pub(super) mod shared_copier;
mod updater;
