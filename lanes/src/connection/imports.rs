//! The regions that a sender's receiver has exported to it.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use putlane_core::Error as CoreError;
use putlane_core::export::MemoryHandle;
use putlane_core::table::Key;
use putlane_platform::{Result, log};

use crate::lane::Lane;
use crate::memory::{Import, Registry};

pub struct Imported {
    pub import: Arc<Import>,
    /// The bytes that were put straight into it.
    pub written: u64,
    /// Whether the receiver has been told that we write it directly.
    pub is_confirmed: bool,
    /// Whether a refusal to map it has been logged.
    pub was_refused: bool,
}

impl Drop for Imported {
    fn drop(&mut self) {
        self.import.is_revoked.store(true, Ordering::Relaxed);
        let (written, base) = (self.written, self.import.allocation.base);
        if written > 0 {
            log::info(format_args!("wrote {written} bytes straight into the peer's buffer at {base:#x}"));
        }
    }
}

#[derive(Default)]
pub struct Imports {
    regions: HashMap<Key, Imported>,
    /// Regions that are gone, but that a copy may still be writing.
    revoked: Vec<Key>,
}

impl Imports {
    pub fn is_empty(&self) -> bool {
        self.regions.is_empty()
    }

    pub fn get_mut(&mut self, region: Key) -> Option<&mut Imported> {
        self.regions.get_mut(&region)
    }

    pub fn add(
        &mut self,
        registry: &Registry,
        lane: &mut dyn Lane,
        bytes: &[u8],
        descriptor: Option<OwnedFd>,
    ) -> Result<()> {
        let handle = MemoryHandle::decode(bytes)?;
        if self.regions.contains_key(&handle.region) {
            return Err(CoreError::Protocol("it exported a region twice").into());
        }
        lane.import(&handle)?;
        let import = Arc::new(registry.import(&handle, descriptor));
        self.regions
            .insert(handle.region, Imported { import, written: 0, is_confirmed: false, was_refused: false });
        Ok(())
    }

    pub fn revoke(&mut self, region: Key) {
        if let Some(imported) = self.regions.get(&region)
            && !imported.import.is_revoked.swap(true, Ordering::Relaxed)
        {
            self.revoked.push(region);
        }
    }

    /// No send may be open.
    pub fn forget_revoked(&mut self, lane: &mut dyn Lane) {
        for region in self.revoked.drain(..) {
            lane.forget(region);
            self.regions.remove(&region);
        }
    }
}
