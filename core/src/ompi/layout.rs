//! Where the data of a GPU buffer lies in its host copy.

use super::calls::{Call, Parameter, Pattern};
use super::operands::Piece;
use crate::memory::region::Span;

/// A mirror keeps its original's alignment up to this, for the reductions that compute on it.
const ALIGNMENT: u64 = 64;

/// How a host copy is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The data alone, in the datatype's order. The call is given so many `MPI_BYTE`.
    Packed { len: u64 },
    /// Each byte at its distance from the start of `span`, so that the counts, displacements and datatypes still hold.
    /// The gaps are never copied.
    Mirror { span: Span, is_sparse: bool },
}

impl Layout {
    /// The layout for a buffer's pieces, of which there must be some.
    pub fn of(call: &Call, pieces: &[Piece]) -> Self {
        /// Up to this length, gaps cost too little to matter.
        const SMALL: u64 = 2 << 20;
        let len = pieces.iter().fold(0u64, |len, piece| len.saturating_add(piece.bytes()));
        // A collective picks its algorithm and its segments by the datatype, and the others compute or convert by it.
        let moves_bytes = match call.pattern {
            Pattern::Message | Pattern::Buffered | Pattern::Replace | Pattern::OneSided => true,
            Pattern::Pack | Pattern::Unpack => !call.has(Parameter::Representation),
            _ => false,
        };
        if moves_bytes && len <= i32::MAX as u64 && pieces.iter().any(|piece| !piece.datatype.is_contiguous) {
            return Self::Packed { len };
        }
        let spans = || pieces.iter().map(Piece::span);
        let base = spans().map(|span| span.base).min().unwrap_or(0) / ALIGNMENT * ALIGNMENT;
        let end = spans().map(|span| span.base.saturating_add(span.len)).max().unwrap_or(0);
        let span = Span { base, len: end - base };
        Self::Mirror { span, is_sparse: span.len > SMALL.max(len.saturating_mul(4)) }
    }

    /// The layout of the same items in a buffer that lies `distance` further on, at the same places in the copy.
    pub fn moved(self, distance: u64) -> Self {
        match self {
            Self::Packed { .. } => self,
            Self::Mirror { span, is_sparse } => {
                Self::Mirror { span: Span { base: span.base.wrapping_add(distance), ..span }, is_sparse }
            }
        }
    }

    /// The host memory that it takes.
    pub fn host_len(self) -> u64 {
        match self {
            Self::Packed { len } => len,
            Self::Mirror { span, .. } => span.len,
        }
    }

    /// Whether it is mostly gaps, which are not worth pinning.
    pub fn is_sparse(self) -> bool {
        matches!(self, Self::Mirror { is_sparse: true, .. })
    }

    /// What stands in for an address in a copy at `host`. `bytes_before` is the data that comes before it.
    #[inline]
    pub fn translate(self, host: u64, address: u64, bytes_before: u64) -> u64 {
        match self {
            Self::Packed { .. } => host + bytes_before,
            Self::Mirror { span, .. } => host.wrapping_add(address.wrapping_sub(span.base)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::runs::Bounds;
    use crate::ompi::calls::Name;
    use crate::ompi::operands::Datatype;

    /// Rows of 8 bytes.
    fn column(address: u64, count: u64, stride: i64) -> Piece {
        let bounds = Bounds { first: 0, len: 8, extent: stride };
        let (is_contiguous, is_predefined, is_packed) = (stride == 8, false, false);
        Piece {
            address,
            count,
            datatype: Datatype { handle: 1, size: 8, bounds, is_contiguous, is_predefined, is_packed },
        }
    }

    #[test]
    fn a_strided_message_is_packed_while_an_int_can_count_its_bytes() {
        let layout = |count| Layout::of(Name::MPI_Isend.call(), &[column(1 << 20, count, 16)]);
        let most = i32::MAX as u64 / 8;
        assert_eq!(layout(most), Layout::Packed { len: most * 8 });
        assert_eq!(layout(most + 1).host_len(), most * 16 + 8);
    }

    #[test]
    fn a_mirror_holds_every_piece_at_its_alignment() {
        let layout = Layout::of(Name::MPI_Alltoallw.call(), &[column(5000, 2, 8), column(1032, 3, -16)]);
        assert_eq!(layout, Layout::Mirror { span: Span { base: 960, len: 4056 }, is_sparse: false });
        assert_eq!(layout.translate(1 << 20, 1000, 77), (1 << 20) + 40);
        assert!(Layout::of(Name::MPI_Bcast.call(), &[column(1 << 20, 1000, 8000)]).is_sparse());
    }
}
