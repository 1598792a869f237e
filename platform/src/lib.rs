//! The machine as putlane sees it. Nothing here knows of a peer or a protocol.
//!
//! The CUDA driver and UCX are opened at run time, so every library loads without them.

pub mod boundary;
pub mod cuda;
pub mod devices;
mod error;
pub mod host;
pub mod launcher;
pub mod loaded;
pub mod log;
pub mod memory;
pub mod os;
pub mod process_name;
pub mod settings;
pub mod storage;
mod sync;
pub mod ucx;
pub mod usage;

pub use error::{Error, ErrorKind, Result};
pub use sync::lock;
