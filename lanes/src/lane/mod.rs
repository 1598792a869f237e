//! The lanes. Each is a module with a [`Fabric`], which a runtime starts once, and a [`Lane`], which each end of a
//! connection has. The rest of the crate knows them only by those two traits.

mod cuda;
mod interface;
mod shm;
mod ucx;

use std::sync::Arc;

pub use interface::{Fabric, Lane, Place, Resolution, Ticket};
use putlane_core::lanes::LaneId;
use putlane_platform::devices::Device;
use putlane_platform::{Error, ErrorKind, Result};

use crate::memory::FabricId;
use crate::resources::Resources;

/// The control lane between peers that share a directory. It also carries the two GPU lanes.
pub const LOCAL: FabricId = (LaneId::Shm, 0);

/// Starts the fabric of a control lane.
pub fn start(id: FabricId, device: &Device, resources: &Arc<Resources>) -> Result<Arc<dyn Fabric>> {
    match id.0 {
        LaneId::Shm => Ok(Arc::new(shm::ShmFabric::new(id, resources.clone()))),
        LaneId::Ucx => Ok(Arc::new(ucx::UcxFabric::new(id, device, &resources.settings)?)),
        other => Err(Error::new(ErrorKind::Internal, format_args!("{} carries no records", other.name()))),
    }
}

/// It is an error if this machine lacks what a lane needs.
pub fn require(lane: LaneId) -> Result<()> {
    match lane {
        LaneId::Ucx => putlane_platform::ucx::library().map(drop),
        _ => Ok(()),
    }
}
