//! Where the data of a GPU buffer lies in its host copy.

use super::calls::{Call, Pattern};
use super::operands::Piece;
use super::positions::Positions;
use crate::memory::region::Span;

/// A mirror keeps its original's alignment up to this, for the reductions that compute on it.
const ALIGNMENT: u64 = 64;

/// How a host copy is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The data alone, in the datatype's order. The call is given so many `MPI_BYTE`.
    Packed { len: u64 },
    /// The data alone, with each piece at its [`Piece::dense_offset`]. The call keeps its counts, by which a collective
    /// picks its segments. It is given datatypes of the same sizes that have no gaps, and new displacements.
    Dense { len: u64 },
    /// Each byte at its distance from the start of `span`, so that the counts, displacements and datatypes still hold.
    /// The gaps are never copied.
    Mirror { span: Span, is_sparse: bool },
}

impl Layout {
    /// The layout for a buffer's pieces, of which there must be some.
    pub fn of(call: &Call, positions: Positions, pieces: &[Piece]) -> Self {
        /// Gaps up to this length, or an eighth of the data, cost less than new datatypes do.
        const HARMLESS: u64 = 4096;
        let len = pieces.last().map_or(0, |last| last.dense_offset.saturating_add(last.bytes()));
        let is_strided = pieces.iter().any(|piece| !piece.datatype.is_contiguous);
        let is_one_message = !call.minds_elements()
            && matches!(
                call.pattern,
                Pattern::Message
                    | Pattern::Buffered
                    | Pattern::Replace
                    | Pattern::OneSided
                    | Pattern::Pack
                    | Pattern::Unpack
            );
        if is_one_message && is_strided && len <= i32::MAX as u64 {
            return Self::Packed { len };
        }
        let mirror = Self::mirror(pieces);
        let fits = |piece| {
            positions.offsets.is_none() || Self::dense_displacement(positions, piece) <= i32::MAX as u64
        };
        let saves_room = mirror.host_len() > len.saturating_add(HARMLESS.max(len / 8));
        if saves_room && !call.is_reduction() && pieces.iter().all(fits) {
            Self::Dense { len }
        } else {
            mirror
        }
    }

    /// The layout that serves any call.
    pub fn mirror(pieces: &[Piece]) -> Self {
        /// Up to this length, gaps are pinned with the data.
        const SMALL: u64 = 2 << 20;
        let len = pieces.iter().fold(0u64, |len, piece| len.saturating_add(piece.bytes()));
        let spans = || pieces.iter().map(Piece::span);
        let base = spans().map(|span| span.base).min().unwrap_or(0) / ALIGNMENT * ALIGNMENT;
        let end = spans().map(|span| span.base.saturating_add(span.len)).max().unwrap_or(0);
        let span = Span { base, len: end - base };
        Self::Mirror { span, is_sparse: span.len > SMALL.max(len.saturating_mul(4)) }
    }

    /// A piece's displacement in a dense copy, in the unit that its call takes.
    pub fn dense_displacement(positions: Positions, piece: &Piece) -> u64 {
        piece.dense_offset / if positions.datatypes.is_some() { 1 } else { piece.datatype.size }
    }

    /// The layout of the same items in a buffer that lies `distance` further on, at the same places in the copy.
    pub fn moved(self, distance: u64) -> Self {
        match self {
            Self::Packed { .. } | Self::Dense { .. } => self,
            Self::Mirror { span, is_sparse } => {
                Self::Mirror { span: Span { base: span.base.wrapping_add(distance), ..span }, is_sparse }
            }
        }
    }

    /// The host memory that it takes.
    pub fn host_len(self) -> u64 {
        match self {
            Self::Packed { len } | Self::Dense { len } => len,
            Self::Mirror { span, .. } => span.len,
        }
    }

    /// Whether it is mostly gaps, which are not worth pinning.
    pub fn is_sparse(self) -> bool {
        matches!(self, Self::Mirror { is_sparse: true, .. })
    }

    /// What stands in for an address in a copy at `host`. `dense_offset` is its place in a copy without gaps.
    #[inline]
    pub fn translate(self, host: u64, address: u64, dense_offset: u64) -> u64 {
        match self {
            Self::Packed { .. } | Self::Dense { .. } => host + dense_offset,
            Self::Mirror { span, .. } => host.wrapping_add(address.wrapping_sub(span.base)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ompi::calls::{Name, Parameter};
    use crate::ompi::operands::tests::column;

    fn layout(name: Name, pieces: &[Piece]) -> Layout {
        Layout::of(name.call(), Positions::of(name.call(), Parameter::Send).unwrap(), pieces)
    }

    #[test]
    fn a_strided_message_is_packed_while_an_int_can_count_its_bytes() {
        let of = |count| layout(Name::MPI_Isend, &[column(1 << 20, count, 16)]);
        let most = i32::MAX as u64 / 8;
        assert_eq!(
            [of(most), of(most + 1)],
            [Layout::Packed { len: most * 8 }, Layout::Dense { len: 1 << 31 }]
        );
    }

    #[test]
    fn a_mirror_holds_every_piece_at_its_alignment() {
        let layout = layout(Name::MPI_Alltoallw, &[column(5000, 2, 8), column(1032, 3, -16)]);
        assert_eq!(layout, Layout::Mirror { span: Span { base: 960, len: 4056 }, is_sparse: false });
        assert_eq!(layout.translate(1 << 20, 1000, 77), (1 << 20) + 40);
    }

    #[test]
    fn only_a_reduction_or_too_long_a_displacement_keeps_wide_gaps() {
        let wide = [column(1 << 20, 1000, 8000)];
        assert_eq!(layout(Name::MPI_Allgather, &wide), Layout::Dense { len: 8000 });
        assert!(layout(Name::MPI_Allreduce, &wide).is_sparse());
        let far = [column(0, 1 << 28, 8), Piece { dense_offset: 1 << 31, ..column(1 << 40, 1, 8) }];
        assert_eq!(layout(Name::MPI_Alltoallv, &far), Layout::Dense { len: (1 << 31) + 8 });
        assert!(layout(Name::MPI_Alltoallw, &far).is_sparse());
    }
}
