//! The regions that a sender's receiver has exported to it.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use putlane_core::Error as CoreError;
use putlane_core::link::control::ControlMessage;
use putlane_core::memory::export::MemoryHandle;
use putlane_core::memory::region::RegionKey;
use putlane_platform::{Result, log};

use super::control::Reply;
use crate::memory::{ImportedRegion, Registry};

pub struct ImportEntry {
    pub import: Arc<ImportedRegion>,
    /// The bytes that were put straight into it.
    pub written: u64,
    /// Whether the receiver has been told that we write it directly.
    pub is_confirmed: bool,
    /// Whether a refusal to map it has been logged.
    pub was_refused: bool,
}

impl Drop for ImportEntry {
    fn drop(&mut self) {
        self.import.is_revoked.store(true, Ordering::Relaxed);
        let (written, base) = (self.written, self.import.allocation.base);
        if written > 0 {
            log::info(format_args!("wrote {written} bytes straight into the peer's buffer at {base:#x}"));
        }
    }
}

pub struct Imports {
    registry: Arc<Registry>,
    regions: HashMap<RegionKey, ImportEntry>,
    /// Regions that are gone, but that a copy may still be writing.
    revoked: Vec<RegionKey>,
}

impl Imports {
    pub fn new(registry: Arc<Registry>) -> Self {
        Self { registry, regions: HashMap::new(), revoked: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.regions.is_empty()
    }

    pub fn get_mut(&mut self, region: RegionKey) -> Option<&mut ImportEntry> {
        self.regions.get_mut(&region)
    }

    /// Takes a control message, which must be an export or a revocation. `take_key` is the lane's part in an export.
    pub fn hear(
        &mut self,
        message: ControlMessage,
        descriptor: Option<OwnedFd>,
        take_key: impl FnOnce(&MemoryHandle) -> Result<()>,
    ) -> Result<Reply> {
        let bytes = match message {
            ControlMessage::Export(bytes) => bytes,
            ControlMessage::Revoke(region) => {
                self.revoke(region);
                return Ok(None);
            }
            _ => return Err(CoreError::Protocol("a message that only a receiver takes").into()),
        };
        let handle = MemoryHandle::decode(bytes)?;
        if self.regions.contains_key(&handle.region) {
            return Err(CoreError::Protocol("it exported a region twice").into());
        }
        take_key(&handle)?;
        let import = Arc::new(self.registry.import(&handle, descriptor));
        self.regions.insert(
            handle.region,
            ImportEntry { import, written: 0, is_confirmed: false, was_refused: false },
        );
        Ok(None)
    }

    fn revoke(&mut self, region: RegionKey) {
        if let Some(imported) = self.regions.get(&region)
            && !imported.import.is_revoked.swap(true, Ordering::Relaxed)
        {
            self.revoked.push(region);
        }
    }

    /// Lets go of the regions that have been revoked. No send may be open.
    pub fn forget_revoked(&mut self, mut forget_key: impl FnMut(RegionKey)) {
        for region in self.revoked.drain(..) {
            forget_key(region);
            self.regions.remove(&region);
        }
    }
}
