//! GPU copies that cannot deadlock against the application.
//!
//! An NCCL kernel spins until its data arrives, and calls such as `cudaFree` wait for that kernel while they
//! hold their context's lock. A copy that needs the same lock would never start. So copies come from a
//! context of our own, and memory that belongs to the application's context (`cudaMalloc`), which the driver
//! locks even when another context copies it, is reached from a helper process.

mod attributes;
pub mod blocking;
mod buffer;
mod context;
mod copier;
mod copy_kernel;
pub mod driver;
mod driver_copy;
mod engine;
mod event_driver;
pub mod helper;
mod location;
mod memory;
pub mod ordered;
pub mod pair;
mod shared_copier;
mod stream;
mod unmapping;
mod updater;

pub use buffer::GpuBuffer;
pub(crate) use context::without_context;
pub use context::{Context, Entered};
pub use copier::{Copier, Direction, GpuCopy, Ticket};
pub use engine::Engine;
pub use event_driver::EventDriver;
pub use location::Location;
pub use memory::Imported;
pub use memory::{Allocation, Export, Shared};
pub use shared_copier::{Attachment, CopyQueue, SharedCopier};
pub use stream::OwnStream;
pub use unmapping::{UnmapPause, finish_unmaps};
