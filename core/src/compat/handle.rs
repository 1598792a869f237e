//! An exported handle with a key for each of the first release's lanes.

use super::lane::Lane;
use crate::Error;
pub use crate::export::FORMAT;
use crate::export::MemoryHandle;
use crate::region::{MemoryKind, Span};
use crate::table::Key;

/// A region as its owner exports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exported<'a> {
    /// The random id of the library instance that owns the memory.
    pub owner: u64,
    /// The region's key in its owner's table.
    pub region: Key,
    /// Where the memory lives.
    pub kind: MemoryKind,
    /// The registered addresses, in the owner's address space.
    pub span: Span,
    /// What an importer maps: the whole allocation around the region.
    pub allocation: Span,
    /// Tells a new allocation from an old one at the same address.
    pub buffer_id: u64,
    /// What each lane needs to reach the memory, indexed by [`Lane`]; empty where it cannot.
    pub keys: [&'a [u8]; Lane::COUNT],
}

impl<'a> Exported<'a> {
    /// The key for one lane, if the owner offers it.
    pub fn key(&self, lane: Lane) -> Option<&'a [u8]> {
        Some(self.keys[lane as usize]).filter(|key| !key.is_empty())
    }

    /// Writes the handle at the start of `out` and returns it.
    pub fn encode<'o>(&self, out: &'o mut [u8]) -> Result<&'o [u8], Error> {
        let mut handle = MemoryHandle::new(self.owner, self.region, self.kind, self.span);
        (handle.allocation, handle.buffer_id) = (self.allocation, self.buffer_id);
        Lane::ALL.into_iter().for_each(|lane| handle.set_key(lane.into(), self.keys[lane as usize]));
        handle.encode(out)
    }

    /// Parses the handle at the start of `bytes`. Keys of lanes that this build lacks are passed over.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Error> {
        let handle = MemoryHandle::decode(bytes)?;
        let MemoryHandle { owner, region, kind, span, allocation, buffer_id, .. } = handle;
        let keys = Lane::ALL.map(|lane| handle.key(lane.into()).unwrap_or_default());
        Ok(Self { owner, region, kind, span, allocation, buffer_id, keys })
    }
}
