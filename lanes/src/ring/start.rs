//! Starts fabrics.

use std::sync::Arc;

use super::interface::Fabric;
use super::{shm, ucx};
use putlane_core::base::lanes::LaneId;
use putlane_platform::devices::Device;
use putlane_platform::{Error, ErrorKind, Result};

use crate::memory::FabricId;
use crate::runtime::resources::Resources;

/// The control lane between peers that share a directory. It also carries the two GPU lanes.
pub const LOCAL: FabricId = FabricId::plain(LaneId::Shm, 0);

/// Starts the fabric of a lane with record rings, on the devices of its rails.
pub fn start(id: FabricId, devices: &[&Device], resources: &Arc<Resources>) -> Result<Arc<dyn Fabric>> {
    match id.lane {
        LaneId::Shm => Ok(Arc::new(shm::ShmFabric::new(id, resources.clone()))),
        LaneId::Ucx => Ok(Arc::new(ucx::UcxFabric::new(id, devices, &resources.settings)?)),
        other => Err(Error::new(ErrorKind::Internal, format_args!("{} carries no records", other.name()))),
    }
}
