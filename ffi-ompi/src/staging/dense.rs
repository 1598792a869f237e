//! The datatypes and displacements that describe a dense host copy to Open MPI.

use putlane_core::ompi::calls::Call;
use putlane_core::ompi::layout::Layout;
use putlane_core::ompi::operands::{Datatype, Mpi, Piece};
use putlane_core::ompi::positions::Positions;

use crate::library::Library;

/// Open MPI may read them until the operation ends. The lists are used again, so they stop growing.
#[derive(Default)]
pub struct DenseArguments {
    made: Vec<Datatype>,
    datatypes: Vec<usize>,
    offsets: Vec<i32>,
    long_offsets: Vec<u64>,
}

impl DenseArguments {
    /// Replaces a buffer's datatypes and displacements in the `words` of a call that is running. If a datatype has no
    /// dense form, it changes none and returns false.
    pub fn replace(
        &mut self,
        library: &Library,
        (call, words): (&Call, &mut [usize]),
        positions: Positions,
        pieces: &[Piece],
        shares: usize,
    ) -> bool {
        // A share without data keeps its datatype, which may be what makes it empty.
        let given = positions.datatypes.map_or(0, |position| words[position]);
        self.datatypes.extend((0..shares).map(|share| library.word(given, share).unwrap_or_default()));
        self.offsets.resize(shares, 0);
        self.long_offsets.resize(shares, 0);
        for alike in pieces.chunk_by(|a, b| a.datatype.handle == b.datatype.handle) {
            // SAFETY: the datatype is that of a call which is running.
            let made = unsafe { library.datatypes.dense(alike[0].datatype, call.minds_elements()) };
            let Some(dense) = made else { return false };
            self.made.push(dense);
            for piece in alike {
                let offset = Layout::dense_displacement(positions, piece);
                self.datatypes[piece.share] = dense.handle;
                (self.offsets[piece.share], self.long_offsets[piece.share]) = (offset as i32, offset);
            }
        }
        let replacements = [
            (positions.datatype, self.made[0].handle),
            (positions.datatypes, self.datatypes.as_ptr() as usize),
            (positions.offsets, self.offsets.as_ptr() as usize),
            (positions.long_offsets, self.long_offsets.as_ptr() as usize),
        ];
        for (position, word) in replacements {
            if let Some(position) = position {
                words[position] = word;
            }
        }
        true
    }

    /// Open MPI must be done with them.
    pub fn clear(&mut self, library: &Library) {
        // SAFETY: each was made for us, and MPI is running.
        self.made.drain(..).for_each(|datatype| unsafe { library.datatypes.release(datatype) });
        self.datatypes.clear();
        self.offsets.clear();
        self.long_offsets.clear();
    }
}
