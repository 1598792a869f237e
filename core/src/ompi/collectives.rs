//! Which of MPI's collectives can run on the GPUs of one machine, and for which that pays.

use core::ffi::CStr;

use super::calls::{Name, Parameter};
use super::operands::{Arguments, Mpi, Piece};
use crate::base::codec::digest;
use crate::collective::{Call, Collective, Element, Operation, Reduction, Seat};
use crate::memory::region::Span;

/// Ranks meet only those with the same. It covers the votes, this file, and the kernel with its plans.
pub const VERSION: u64 = 4;

/// What a predefined datatype's items are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    Signed,
    Unsigned,
    Real,
    Complex,
}

/// Open MPI's names of the datatypes that may be reduced, if they have the size of one of the kernel's elements. The
/// shorter integers are not here, because Open MPI's own sums of them saturate on some CPUs.
pub const NUMBERS: [(Number, &[&CStr]); 4] = [
    (
        Number::Signed,
        &[
            c"ompi_mpi_int",
            c"ompi_mpi_long",
            c"ompi_mpi_long_long_int",
            c"ompi_mpi_int32_t",
            c"ompi_mpi_int64_t",
            c"ompi_mpi_integer",
            c"ompi_mpi_integer4",
            c"ompi_mpi_integer8",
        ],
    ),
    (
        Number::Unsigned,
        &[
            c"ompi_mpi_unsigned",
            c"ompi_mpi_unsigned_long",
            c"ompi_mpi_unsigned_long_long",
            c"ompi_mpi_uint32_t",
            c"ompi_mpi_uint64_t",
        ],
    ),
    (
        Number::Real,
        &[
            c"ompi_mpi_float",
            c"ompi_mpi_double",
            c"ompi_mpi_real",
            c"ompi_mpi_dblprec",
            c"ompi_mpi_real4",
            c"ompi_mpi_real8",
        ],
    ),
    (
        Number::Complex,
        &[
            c"ompi_mpi_c_float_complex",
            c"ompi_mpi_c_double_complex",
            c"ompi_mpi_cxx_cplex",
            c"ompi_mpi_cxx_dblcplex",
            c"ompi_mpi_cplex",
            c"ompi_mpi_dblcplex",
            c"ompi_mpi_complex8",
            c"ompi_mpi_complex16",
        ],
    ),
];

/// Open MPI's names of the operators that the kernel has.
pub const OPERATIONS: [(Operation, &CStr); 3] = [
    (Operation::Sum, c"ompi_mpi_op_sum"),
    (Operation::Min, c"ompi_mpi_op_min"),
    (Operation::Max, c"ompi_mpi_op_max"),
];

impl Number {
    /// How the kernel reduces items of this size, if it can.
    pub fn reduction(self, size: u64, operation: Operation) -> Option<Reduction> {
        let element = match (self, size) {
            (Self::Complex, _) if operation != Operation::Sum => return None,
            (Self::Signed, 4) => Element::I32,
            (Self::Signed, 8) => Element::I64,
            (Self::Unsigned, 4) => Element::U32,
            (Self::Unsigned, 8) => Element::U64,
            (Self::Real, 4) | (Self::Complex, 8) => Element::F32,
            (Self::Real, 8) | (Self::Complex, 16) => Element::F64,
            _ => return None,
        };
        Some(Reduction { element, operation })
    }
}

/// Whether the ranks vote on each call of this name.
pub const fn is_voted_on(name: Name) -> bool {
    use Name::*;
    matches!(name, MPI_Allreduce | MPI_Reduce_scatter_block | MPI_Allgather | MPI_Bcast | MPI_Alltoall)
}

/// How Open MPI would move the data of a collective that does not reduce.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rival {
    /// Through host memory.
    Host,
    /// From one rank's buffer straight into another's, by UCX or the `smcuda` BTL.
    PeerCopies,
}

/// One rank's part in a call that the GPUs run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work(pub Call);

impl Work {
    /// `None` unless the call is valid and has data, with no gaps in it. `reduction` is the kernel's for a piece.
    pub fn of(
        name: Name,
        arguments: &Arguments<impl Mpi>,
        Seat { rank, ranks }: Seat,
        reduction: impl Fn(&Piece) -> Option<Reduction>,
    ) -> Option<Self> {
        let only_piece = |buffer| {
            let mut only = None;
            arguments.describe(buffer, |piece| only = Some(piece));
            only.filter(|piece| piece.datatype.is_contiguous)
        };
        let result =
            only_piece(if let Name::MPI_Bcast = name { Parameter::Buffer } else { Parameter::Recv })?;
        let (output, whole, share) = (result.address, result.bytes(), result.bytes() / u64::from(ranks));
        let sent = match arguments.is_in_place() || !arguments.call.has(Parameter::Send) {
            true => None,
            false => Some(only_piece(Parameter::Send)?.span()),
        };
        let input = sent.map_or(output, |span| span.base);
        let kernel = |collective, input, len| Self(Call { collective, input, output, len });
        let work = match name {
            Name::MPI_Allreduce => kernel(Collective::AllReduce(reduction(&result)?), input, whole),
            Name::MPI_Reduce_scatter_block => {
                kernel(Collective::ReduceScatter(reduction(&result)?), input, sent.map_or(share, |_| whole))
            }
            Name::MPI_Allgather => {
                kernel(Collective::AllGather, sent.map_or(output + u64::from(rank) * share, |_| input), share)
            }
            Name::MPI_Bcast => {
                let root =
                    u32::try_from(arguments.int(Parameter::Root)?).ok().filter(|&root| root < ranks)?;
                kernel(Collective::Broadcast { root }, input, whole)
            }
            Name::MPI_Alltoall => kernel(Collective::AllToAll, input, share),
            _ => return None,
        };
        let [read, written] = work.buffers(ranks);
        sent.is_none_or(|sent| sent == read && !read.overlaps(written)).then_some(work)
    }

    /// What it reads, and what it writes.
    pub fn buffers(self, ranks: u32) -> [Span; 2] {
        let (addresses, lengths) = ([self.0.input, self.0.output], self.0.lengths(ranks));
        [0, 1].map(|side| Span { base: addresses[side], len: lengths[side] })
    }

    /// Equal on two ranks only if their parts match.
    pub fn terms(self) -> u64 {
        let reducing = |Reduction { element, operation }| (element as u64) << 8 | operation as u64;
        let [kind, detail] = match self.0.collective {
            Collective::AllReduce(how) => [0, reducing(how)],
            Collective::ReduceScatter(how) => [1, reducing(how)],
            Collective::AllGather => [2, 0],
            Collective::Broadcast { root } => [3, root.into()],
            Collective::AllToAll => [4, 0],
        };
        digest(0, [kind, detail, self.0.len].map(u64::to_le_bytes).as_flattened())
    }

    /// Whether it is faster than the rival. How soon UCX starts a copy differs severalfold between machines, so the
    /// limits are those that hold where it starts soonest.
    pub fn pays(self, ranks: u32, rival: Rival) -> bool {
        use Collective::*;
        let size = self.0.size(ranks);
        match (self.0.collective, rival) {
            // The root of a short broadcast goes on without waiting for the others, and programs come to rely on that. A
            // lone rank's short calls are not worth a set-up.
            (collective, _) if size <= 32 << 10 && (ranks == 1 || matches!(collective, Broadcast { .. })) => {
                false
            }
            (AllReduce(_) | ReduceScatter(_), _) | (_, Rival::Host) => true,
            (Broadcast { .. }, Rival::PeerCopies) => false,
            // The kernel copies each byte twice, but spares a round of Open MPI's messages for each peer.
            (_, Rival::PeerCopies) => size <= u64::from(ranks - 1).min(2) * (4 << 20),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ompi::operands::IN_PLACE;
    use crate::ompi::operands::tests::Rank;

    const SUM: Reduction = Reduction { element: Element::I32, operation: Operation::Sum };
    const SEND: usize = 1 << 40;
    const RECV: usize = 1 << 41;

    /// The buffers of rank 1 of 4.
    fn buffers(name: Name, words: &[usize]) -> Option<[(usize, u64); 2]> {
        let arguments = Arguments { call: name.call(), words, mpi: &Rank { rank: 1, size: 4 } };
        let work = Work::of(name, &arguments, Seat { rank: 1, ranks: 4 }, |_| Some(SUM))?;
        Some(work.buffers(4).map(|span| (span.base as usize, span.len)))
    }

    #[test]
    fn in_place_the_input_lies_where_mpi_says() {
        let gather = buffers(Name::MPI_Allgather, &[IN_PLACE, 0, 0, RECV, 5, 4, 0]);
        assert_eq!(gather, Some([(RECV + 20, 20), (RECV, 80)]));
        let scatter = buffers(Name::MPI_Reduce_scatter_block, &[IN_PLACE, RECV, 5, 4, 0, 0]);
        assert_eq!(scatter, Some([(RECV, 80), (RECV, 20)]));
    }

    #[test]
    fn a_call_that_is_empty_or_wrong_is_left_to_open_mpi() {
        let alltoall = |send, count| buffers(Name::MPI_Alltoall, &[send, count, 2, RECV, 5, 4, 0]);
        assert_eq!(alltoall(SEND, 10), Some([(SEND, 80), (RECV, 80)]));
        assert_eq!([alltoall(SEND, 9), alltoall(RECV + 79, 10), alltoall(SEND, 0)], [None; 3]);
        assert_eq!(buffers(Name::MPI_Bcast, &[RECV, 5, 4, 4, 0]), None, "there is no such root");
    }

    #[test]
    fn only_reductions_are_taken_from_peer_copies_at_every_size() {
        let pays =
            |collective, len, rival| Work(Call { collective, input: 0, output: 0, len }).pays(4, rival);
        let rivals = [Rival::Host, Rival::PeerCopies];
        assert_eq!(rivals.map(|rival| pays(Collective::AllReduce(SUM), 1 << 30, rival)), [true; 2]);
        assert_eq!(rivals.map(|rival| pays(Collective::AllGather, 1 << 30, rival)), [true, false]);
        assert_eq!(rivals.map(|rival| pays(Collective::AllGather, 256 << 10, rival)), [true; 2]);
        assert_eq!(rivals.map(|rival| pays(Collective::AllToAll, 4 << 20, rival)), [true, false]);
        assert_eq!(
            rivals.map(|rival| pays(Collective::Broadcast { root: 0 }, 1 << 20, rival)),
            [true, false]
        );
        assert_eq!(rivals.map(|rival| pays(Collective::Broadcast { root: 0 }, 8, rival)), [false; 2]);
    }

    #[test]
    fn peer_copies_get_the_calls_beyond_a_limit_that_grows_with_the_ranks() {
        for (ranks, limit) in [(2, 4 << 20), (4, 8 << 20), (8, 8 << 20)] {
            let share = limit / u64::from(ranks);
            let work = |len| Work(Call { collective: Collective::AllToAll, input: 0, output: 0, len });
            assert_eq!([share, share + 1].map(|len| work(len).pays(ranks, Rival::PeerCopies)), [true, false]);
        }
    }
}
