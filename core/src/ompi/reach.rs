//! Whether a buffer's arguments can lead from host memory to GPU memory.
//!
//! A derived datatype or a displacement may lead anywhere from a buffer's address, and only a walk over the blocks shows
//! where. Host buffers must not pay for that in every call, so what has been found harmless is remembered.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::calls::{Call, Pattern};
use super::operands::Piece;
use super::positions::Positions;

const ENTRIES: usize = 1024;

/// Where the data of a buffer at a host address can lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// In host memory.
    Host,
    /// An `int` of predefined items away, which is less than 100 GiB.
    Displaced,
    Anywhere,
}

/// The predefined datatypes that have been seen, and the pieces of derived ones that lie wholly in host memory.
///
/// It forgets whatever collides. No handle is followed, since MPI lets a rank pass anything for one that it ignores.
pub struct HostReach {
    predefined: [AtomicU64; ENTRIES],
    pieces: [AtomicU64; ENTRIES],
    /// It is part of each piece's digest.
    generation: AtomicU64,
}

impl Default for HostReach {
    fn default() -> Self {
        Self::new()
    }
}

impl HostReach {
    pub const fn new() -> Self {
        Self {
            predefined: [const { AtomicU64::new(0) }; ENTRIES],
            pieces: [const { AtomicU64::new(0) }; ENTRIES],
            generation: AtomicU64::new(1),
        }
    }

    /// How far a glance shows that a buffer's data can lie from host memory at its own address.
    #[inline(always)]
    pub fn glance(&self, call: &Call, positions: Positions, words: &[usize]) -> Reach {
        let Some(datatype) = positions.datatype else { return Reach::Anywhere };
        let handle = words[datatype] as u64;
        if self.predefined_entry(handle).load(Relaxed) == handle {
            return if positions.has_offsets() { Reach::Displaced } else { Reach::Host };
        }
        // Only in a message is the count that of the whole buffer, whatever the other arguments.
        let (Some(count), Pattern::Message) = (positions.count, call.pattern) else { return Reach::Anywhere };
        let (entry, digest) =
            self.piece_entry(words[positions.buffer] as u64, (words[count] as u32).into(), handle);
        if entry.load(Relaxed) == digest { Reach::Host } else { Reach::Anywhere }
    }

    /// Whether a piece has been [noted](Self::note).
    pub fn knows(&self, piece: &Piece) -> bool {
        let (entry, digest) = self.piece_entry(piece.address, piece.count, piece.datatype.handle as u64);
        entry.load(Relaxed) == digest
    }

    /// Remembers a piece of a derived datatype that lies wholly in host memory.
    pub fn note(&self, piece: &Piece) {
        let (entry, digest) = self.piece_entry(piece.address, piece.count, piece.datatype.handle as u64);
        entry.store(digest, Relaxed);
    }

    /// Remembers a handle that stays what it is for good, and leads nowhere.
    pub fn note_predefined(&self, handle: usize) {
        self.predefined_entry(handle as u64).store(handle as u64, Relaxed);
    }

    /// Forgets the pieces, because a new datatype may have the handle of one that was freed.
    pub fn forget_pieces(&self) {
        self.generation.fetch_add(1, Relaxed);
    }

    /// Open MPI pads each predefined datatype to 512 bytes.
    #[inline(always)]
    fn predefined_entry(&self, handle: u64) -> &AtomicU64 {
        &self.predefined[(handle / 512) as usize % ENTRIES]
    }

    #[inline(always)]
    fn piece_entry(&self, address: u64, count: u64, handle: u64) -> (&AtomicU64, u64) {
        let mut digest = self.generation.load(Relaxed);
        for word in [handle, count, address] {
            digest = (digest.rotate_left(48) ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        }
        (&self.pieces[(digest >> 32) as usize % ENTRIES], digest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ompi::calls::{Name, Parameter};
    use crate::ompi::operands::tests::column;

    fn stays(reach: &HostReach, name: Name, words: &[usize]) -> bool {
        reach.glance(name.call(), Positions::of(name.call(), Parameter::Send).unwrap(), words) == Reach::Host
    }

    #[test]
    fn a_predefined_datatype_leads_nowhere_unless_it_is_displaced() {
        let reach = HostReach::new();
        assert!(!stays(&reach, Name::MPI_Alltoall, &[4096, 1, 512]));
        reach.note_predefined(512);
        assert!(stays(&reach, Name::MPI_Alltoall, &[4096, 1, 512]));
        assert!(!stays(&reach, Name::MPI_Alltoallv, &[4096, 8, 8, 512]));
    }

    #[test]
    fn a_piece_vouches_for_the_same_message_until_a_datatype_is_made() {
        let (reach, piece) = (HostReach::new(), column(4096, 3, 16));
        reach.note(&piece);
        assert!(reach.knows(&piece) && stays(&reach, Name::MPI_Send, &[4096, 7 << 32 | 3, 1]));
        let others = [[4097, 3, 1], [4096, 4, 1], [4096, 3, 2]];
        assert!(!others.iter().any(|words| stays(&reach, Name::MPI_Send, words)));
        assert!(!stays(&reach, Name::MPI_Alltoall, &[4096, 3, 1]), "it has that count for each rank");
        reach.forget_pieces();
        assert!(!reach.knows(&piece));
    }
}
