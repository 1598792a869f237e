//! The commands of a batch: four words each (kind, region, offset, argument), then any copied bytes.

use super::{MAX_CARRIED, Signal};
use crate::Error;
use crate::base::codec::Reader;
use crate::base::table::TableKey;
use crate::memory::region::{MemoryKind, RegionKey, Span};

pub const HEAD_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command<'a> {
    /// Data that came along, for memory of this kind.
    Copied { region: RegionKey, kind: MemoryKind, offset: u64, bytes: &'a [u8] },
    /// Data that follows the batch as a message of its own.
    Follows { region: RegionKey, offset: u64, len: u64 },
    /// A signal that the target's CPU stores.
    Signal { region: RegionKey, signal: Signal },
    /// A signal that the target stores in GPU memory.
    GpuSignal { region: RegionKey, signal: Signal },
    /// The origin waits to hear how many of its writes have landed.
    Question,
    /// So many of the other side's writes have landed.
    Answer(u64),
    /// The origin's burst ends with this batch.
    Pause(Lull),
    /// The target adds the signal's value to its word.
    Add { region: RegionKey, signal: Signal },
    /// The origin wants these offsets sent back.
    Get { region: RegionKey, place: Span },
    /// The data of the oldest get that has no reply yet follows as a message.
    Reply,
}

/// How long the origin expects to send nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lull {
    /// The target keeps a receive open for the next batch.
    Short = 0,
    /// It posts none before the next wake-up.
    Long = 1,
}

impl<'a> Command<'a> {
    pub fn len(&self) -> usize {
        HEAD_BYTES + if let Self::Copied { bytes, .. } = self { bytes.len() } else { 0 }
    }

    /// `out` must have room for [`Self::len`] bytes.
    pub fn encode(&self, out: &mut [u8]) {
        let words = match *self {
            Self::Copied { region, kind, offset, bytes } => {
                out[HEAD_BYTES..self.len()].copy_from_slice(bytes);
                return encode_head_of_copied(
                    out,
                    region,
                    kind,
                    Span { base: offset, len: bytes.len() as u64 },
                );
            }
            Self::Follows { region, offset, len } => [2, region.to_bits(), offset, len],
            Self::Signal { region, signal } => [3, region.to_bits(), signal.offset, signal.value],
            Self::GpuSignal { region, signal } => [4, region.to_bits(), signal.offset, signal.value],
            Self::Question => [5, 0, 0, 0],
            Self::Answer(landed) => [6, 0, 0, landed],
            Self::Pause(pause) => [7, 0, 0, pause as u64],
            Self::Add { region, signal } => [8, region.to_bits(), signal.offset, signal.value],
            Self::Get { region, place } => [9, region.to_bits(), place.base, place.len],
            Self::Reply => [10, 0, 0, 0],
        };
        encode_head(out, words);
    }

    /// Parses the command at the start of `bytes`.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut reader = Reader::new(bytes, "batch of puts");
        let (kind, region, offset, argument) = (reader.u64()?, reader.u64()?, reader.u64()?, reader.u64()?);
        let (region, signal) = (RegionKey::from_bits(region), Signal { offset, value: argument });
        Ok(match kind {
            1 | 11 if argument <= MAX_CARRIED => {
                let kind = if kind == 1 { MemoryKind::Host } else { MemoryKind::Gpu };
                Self::Copied { region, kind, offset, bytes: reader.take(argument as usize)? }
            }
            2 => Self::Follows { region, offset, len: argument },
            3 => Self::Signal { region, signal },
            4 => Self::GpuSignal { region, signal },
            5 => Self::Question,
            6 => Self::Answer(argument),
            7 => Self::Pause(if argument == 0 { Lull::Short } else { Lull::Long }),
            8 => Self::Add { region, signal },
            9 => Self::Get { region, place: Span { base: offset, len: argument } },
            10 => Self::Reply,
            _ => return Err(reader.damaged()),
        })
    }
}

/// Begins a [`Command::Copied`] whose bytes are filled in later.
pub fn encode_head_of_copied(out: &mut [u8], region: RegionKey, kind: MemoryKind, place: Span) {
    encode_head(
        out,
        [if kind == MemoryKind::Host { 1 } else { 11 }, region.to_bits(), place.base, place.len],
    );
}

fn encode_head(out: &mut [u8], words: [u64; 4]) {
    out.chunks_exact_mut(8).zip(words).for_each(|(place, word)| place.copy_from_slice(&word.to_le_bytes()));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A change of these needs a new version of the group's formats.
    #[test]
    fn the_words_of_additions_gets_and_data_for_a_gpu() {
        let (region, place) = (RegionKey::from_bits(9), Span { base: 16, len: 5 });
        for (command, words) in [
            (Command::Add { region, signal: Signal { offset: 8, value: 99 } }, [8u64, 9, 8, 99]),
            (Command::Get { region, place }, [9, 9, 16, 5]),
            (Command::Reply, [10, 0, 0, 0]),
            (Command::Copied { region, kind: MemoryKind::Gpu, offset: 16, bytes: &[] }, [11, 9, 16, 0]),
        ] {
            assert_eq!(Command::decode(words.map(u64::to_le_bytes).as_flattened()), Ok(command));
        }
    }

    proptest! {
        #[test]
        fn whatever_parses_fits_and_survives_a_round_trip(
            kind in 0..13u64, argument in 0..80u64, place: [u8; 16], rest: Vec<u8>,
        ) {
            let bytes = [&kind.to_le_bytes()[..], &place, &argument.to_le_bytes(), &rest].concat();
            if let Ok(command) = Command::decode(&bytes) {
                prop_assert!(command.len() <= bytes.len());
                let mut again = vec![0; command.len()];
                command.encode(&mut again);
                prop_assert_eq!(Command::decode(&again), Ok(command));
                prop_assert!(Command::decode(&again[..again.len() - 1]).is_err());
            }
        }
    }
}
