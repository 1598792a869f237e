//! The memory of one runtime, and that of its peers.
//!
//! The [`Registry`] turns a range of addresses into a [`Region`], which any number of connections may use. What is
//! slow or scarce about that, a lane's key or a mapping in the helper process, is made once for each buffer and shared
//! by its regions. A peer learns of a region from an exported handle, of which the registry there makes an
//! [`ImportedRegion`].

pub mod copies;
mod gpu_access;
mod import;
mod region;
mod registry;
mod weak_cache;

pub use gpu_access::GpuAccess;
pub use import::ImportedRegion;
pub use region::{Exporter, FabricId, LaneKey, LocalMemory, Region, Role};
pub use registry::Registry;
