//! A packet holds writes that travel together between machines: a sequence number, then entries of kind, offset, length and bytes.

use crate::Error;
use crate::base::codec::Reader;

/// The bytes before an entry's own.
pub const HEADER_BYTES: usize = 12;

/// One entry. Its reader must check the offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry<'a> {
    /// Little-endian words for this word of the record ring.
    Record(u32, &'a [u8]),
    /// Bytes for this offset in the staging ring.
    Payload(u32, &'a [u8]),
    /// From an end that is about to close, and wants to know that its last packets have arrived.
    Question,
    /// They have.
    Answer,
}

impl<'a> Entry<'a> {
    /// What goes before [`Self::bytes`].
    pub fn header(self) -> [u8; HEADER_BYTES] {
        let (kind, at) = match self {
            Self::Record(at, _) => (0, at),
            Self::Payload(at, _) => (1, at),
            Self::Question => (2, 0),
            Self::Answer => (3, 0),
        };
        let fields = [kind, at, self.bytes().len() as u32].map(u32::to_le_bytes);
        core::array::from_fn(|index| fields[index / 4][index % 4])
    }

    /// What it carries.
    pub fn bytes(self) -> &'a [u8] {
        match self {
            Self::Record(_, bytes) | Self::Payload(_, bytes) => bytes,
            Self::Question | Self::Answer => &[],
        }
    }
}

/// Hands over each entry of a packet that must have this sequence number.
pub fn read<'a, E: From<Error>>(
    packet: &'a [u8],
    sequence: u32,
    mut take: impl FnMut(Entry<'a>) -> Result<(), E>,
) -> Result<(), E> {
    let mut reader = Reader::new(packet, "packet of writes");
    if reader.u32()? != sequence {
        return Err(Error::Protocol("a packet out of sequence").into());
    }
    while !reader.is_empty() {
        take(match (reader.u32()?, reader.u32()?, reader.u32()?) {
            (0, at, len) => Entry::Record(at, reader.take(len as usize)?),
            (1, at, len) => Entry::Payload(at, reader.take(len as usize)?),
            (2, 0, 0) => Entry::Question,
            (3, 0, 0) => Entry::Answer,
            _ => return Err(reader.damaged().into()),
        })?;
    }
    Ok(())
}
