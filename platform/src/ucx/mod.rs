//! UCX, opened at run time: its contexts, and memory registered with them.

mod blame;
mod config;
mod context;
mod gpudirect;
mod library;
mod memory;
mod survey;

pub use config::LONGEST_ACTIVE_MESSAGE;
pub use context::Context;
pub use gpudirect::{GpuRoute, try_gpudirect};
pub use library::{check, installed_version, library, require_descriptors};
pub use memory::Memory;
pub use survey::transports;
