//! The flat form in which a region is described to a peer.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::base::codec::Format;
use crate::base::lanes::LaneId;
use crate::memory::region::{MemoryKind, RegionKey, Span};

/// The envelope of an exported handle.
pub const FORMAT: Format = Format { name: "exported memory handle", magic: *b"PLmh", version: 2 };

/// A region as its owner exports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryHandle<'a> {
    /// The random id of the library instance that owns the memory.
    pub owner: u64,
    /// The owner's name for the region.
    pub region: RegionKey,
    /// Where the memory lives.
    pub kind: MemoryKind,
    /// The registered addresses, in the owner's address space.
    pub span: Span,
    /// What an importer maps: the whole allocation around the region.
    pub allocation: Span,
    /// Tells a new allocation from an old one at the same address.
    pub buffer_id: u64,
    /// What each lane needs to reach the memory, indexed by [`LaneId`]; empty where it cannot.
    #[serde(borrow)]
    keys: [&'a [u8]; LaneId::COUNT],
}

impl<'a> MemoryHandle<'a> {
    /// A handle without keys, of a region that is its own allocation.
    pub fn new(owner: u64, region: RegionKey, kind: MemoryKind, span: Span) -> Self {
        Self { owner, region, kind, span, allocation: span, buffer_id: 0, keys: Default::default() }
    }

    /// Offers a lane the key with which it reaches the memory, such as an rkey or an IPC handle.
    pub fn set_key(&mut self, lane: LaneId, key: &'a [u8]) {
        self.keys[lane as usize] = key;
    }

    /// The key for one lane, if the owner offers it.
    pub fn key(&self, lane: LaneId) -> Option<&'a [u8]> {
        Some(self.keys[lane as usize]).filter(|key| !key.is_empty())
    }

    /// Writes the handle at the start of `out` and returns it.
    pub fn encode<'o>(&self, out: &'o mut [u8]) -> Result<&'o [u8], Error> {
        FORMAT.encode(self, out)
    }

    /// Parses the handle at the start of `bytes`.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Error> {
        FORMAT.decode(bytes)
    }
}
