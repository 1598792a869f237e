//! UCX, opened at run time: its contexts, and memory registered with them.

mod context;
mod library;
mod survey;

pub use context::{Context, LONGEST_ACTIVE_MESSAGE, Memory};
pub use library::{check, installed_version, library, require_descriptors};
pub use survey::transports;
