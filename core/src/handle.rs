//! The flat form in which a region is described to a peer.

use crate::Error;
use crate::codec::Format;
use crate::lane::Lane;
use crate::region::{MemoryKind, Span};
use crate::table::Key;

/// The envelope of an exported handle.
pub const FORMAT: Format = Format { name: "exported memory handle", magic: *b"PLmh", version: 1 };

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
        FORMAT.seal(out, |body| {
            body.u64(self.owner).u64(self.region.to_bits()).put(&[self.kind as u8]);
            for span in [self.span, self.allocation] {
                body.u64(span.base).u64(span.len);
            }
            body.u64(self.buffer_id);
            for lane in Lane::ALL {
                if let Some(key) = self.key(lane) {
                    body.put(&[lane as u8]).blob(key);
                }
            }
        })
    }

    /// Parses the handle at the start of `bytes`. Keys of lanes that this build lacks are passed over.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut body = FORMAT.open(bytes)?;
        let mut handle = Self {
            owner: body.u64()?,
            region: Key::from_bits(body.u64()?),
            kind: match body.u8()? {
                0 => MemoryKind::Host,
                1 => MemoryKind::Gpu,
                _ => return Err(body.damaged()),
            },
            span: Span { base: body.u64()?, len: body.u64()? },
            allocation: Span { base: body.u64()?, len: body.u64()? },
            buffer_id: body.u64()?,
            keys: Default::default(),
        };
        while !body.is_empty() {
            let (lane, key) = (body.u8()?, body.blob()?);
            if let Some(place) = handle.keys.get_mut(usize::from(lane)) {
                *place = key;
            }
        }
        Ok(handle)
    }
}
