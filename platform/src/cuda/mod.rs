//! The CUDA driver, and the three ways in which we copy with it.
//!
//! | folder | who waits for a copy | in whose context |
//! |---|---|---|
//! | `polled` | Nobody: its user asks whether it is done | Ours, the helper's or the application's |
//! | [`blocking`] | The calling thread | The application's |
//! | [`ordered`] | One of the application's streams | The application's |
//!
//! Below them, each kind of the driver's resources has one owner: `context`, `memory`, `module`, `stream`, `event` and `pinned`.

mod attributes;
pub mod blocking;
mod context;
pub mod driver;
mod event;
mod memory;
mod module;
pub mod ordered;
mod pinned;
mod polled;
mod stream;

pub(crate) use context::without_context;
pub use context::{Context, Entered};
pub use event::stays_busy;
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
pub use stream::OwnStream;
