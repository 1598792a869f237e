//! The regions that a receiver has exported to its sender, which alone must hear of their revocation.

use std::collections::HashMap;

use putlane_core::link::control::ControlMessage;
use putlane_core::memory::region::{RegionKey, Span};
use putlane_platform::Result;

use super::control::Control;
use crate::memory::{FabricId, Region};

/// Room for an exported handle with the longest rkey.
const HANDLE_BYTES: usize = 8192;

#[derive(Clone, Copy)]
struct Exported {
    /// The addresses that the sender can write directly.
    extent: Option<Span>,
    /// Whether it has confirmed that it does.
    is_imported: bool,
}

/// How the sender may write one buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriteAccess {
    /// It must stage.
    Staged,
    /// It has the key, and may try.
    Offered,
    /// It is sure to write directly.
    Direct,
}

pub struct Exports {
    fabric: FabricId,
    regions: HashMap<RegionKey, Exported>,
}

impl Exports {
    pub fn new(fabric: FabricId) -> Self {
        Self { fabric, regions: HashMap::new() }
    }

    pub fn has(&self, region: RegionKey) -> bool {
        self.regions.contains_key(&region)
    }

    /// Sends a region's handle, unless the sender has it.
    pub fn export(&mut self, control: &mut Control, region: &Region) -> Result<()> {
        if !self.has(region.id) {
            let export = region.export(self.fabric);
            control.tell(
                ControlMessage::Export(export.handle.encode(&mut [0; HANDLE_BYTES])?),
                export.descriptor,
            );
            self.regions.insert(
                region.id,
                Exported { extent: region.direct_extent(self.fabric), is_imported: false },
            );
        }
        Ok(())
    }

    /// How the sender may write a buffer that is about to be posted. Its region is exported at the first that can gain
    /// from that, since a sender that is not being called does not read its socket.
    #[inline]
    pub fn offer(&mut self, control: &mut Control, region: &Region, buffer: Span) -> Result<WriteAccess> {
        let covers = |extent: Option<Span>| extent.is_some_and(|extent| extent.contains(buffer));
        match self.regions.get(&region.id) {
            Some(exported) if !covers(exported.extent) => Ok(WriteAccess::Staged),
            Some(exported) => {
                Ok(if exported.is_imported { WriteAccess::Direct } else { WriteAccess::Offered })
            }
            None if covers(region.direct_extent(self.fabric)) => {
                self.export(control, region).map(|()| WriteAccess::Offered)
            }
            None => Ok(WriteAccess::Staged),
        }
    }

    pub fn note_imported(&mut self, region: RegionKey) {
        if let Some(exported) = self.regions.get_mut(&region) {
            exported.is_imported = true;
        }
    }

    /// True if the sender had to be told.
    pub fn revoke(&mut self, control: &mut Control, region: RegionKey) -> bool {
        let must_tell = self.regions.remove(&region).is_some() && control.failure().is_ok();
        if must_tell {
            control.tell(ControlMessage::Revoke(region), None);
        }
        must_tell
    }
}
