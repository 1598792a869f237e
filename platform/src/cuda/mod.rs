//! The CUDA driver, and the three ways in which we copy with it.
//!
//! | folder | who waits for a copy | in whose context |
//! |---|---|---|
//! | `polled` | Nobody: its user asks whether it is done | Ours, the helper's or the application's |
//! | [`blocking`] | The calling thread | The application's |
//! | [`ordered`] | One of the application's streams | The application's |
//!
//! Below them, each kind of the driver's resources has one owner: `context`, `memory`, `module`, `stream`, `event` and `pinned`.
//! `rest` and `gated` keep our kernels from waiting for the application's.

mod attributes;
pub mod blocking;
mod context;
pub mod driver;
mod event;
mod gated;
mod memory;
mod module;
pub mod ordered;
mod pinned;
mod polled;
mod rest;
mod stream;

pub(crate) use context::without_context;
pub use context::{Context, Entered};
pub use gated::GatedStream;
pub use memory::allocation::{Allocation, GpuExport, GpuMapping, SharedMemory};
pub use memory::buffer::GpuBuffer;
pub use memory::location::Location;
pub use memory::unmapping::{UnmapPause, finish_unmaps};
pub use module::{KernelFunction, Module};
pub use pinned::{Pinned, PinnedRange};
pub use polled::copy::{CopyTicket, Direction, GpuCopy};
pub use polled::engine::CopyEngine;
pub use polled::event_driver::EventDriver;
pub use polled::shared_copier::{Attachment, CopyQueue, SharedCopier};
pub use polled::{helper, pair};
pub use putlane_kernels::gate::Gate;
pub use rest::is_at_rest;
pub use stream::OwnStream;
