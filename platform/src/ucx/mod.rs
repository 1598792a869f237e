//! UCX, opened at run time: its contexts, and memory registered with them.

mod blame;
mod config;
mod context;
mod gpudirect;
mod library;
mod memory;
mod survey;

pub use config::{GpuRoute, LONGEST_ACTIVE_MESSAGE};
pub use context::UcxContext;
pub use library::{check, installed_version, library, require_descriptors};
pub use memory::{UcxMemory, try_gpudirect};
pub use survey::transports;
