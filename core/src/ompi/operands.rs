//! Works out which memory a call reads and writes, from its row in the table and its arguments.
//!
//! MPI lets a rank pass anything for an argument that is not significant there, so nothing is looked at before it is
//! known to count. A buffer whose arguments are invalid has no pieces: Open MPI reports those before it touches data.

use super::calls::{Call, Parameter, Pattern};
use super::positions::Positions;
use crate::gpu::runs::Bounds;
use crate::memory::region::Span;

/// Open MPI's `MPI_IN_PLACE`.
pub const IN_PLACE: usize = 1;
/// Open MPI's `MPI_PROC_NULL`.
pub const PROC_NULL: i32 = -2;
/// Open MPI's `MPI_ROOT`.
const ROOT: i32 = -4;

/// Whether a buffer's address is `MPI_BOTTOM` or a displacement from it, so that its datatype holds the addresses.
/// No GPU memory lies this low.
pub fn is_near_bottom(address: usize) -> bool {
    address != IN_PLACE && address <= u32::MAX as usize
}

/// A committed datatype.
#[derive(Clone, Copy, Debug)]
pub struct Datatype {
    pub handle: usize,
    /// The bytes of data in one item.
    pub size: u64,
    pub bounds: Bounds,
    /// Whether its items start at the buffer's address, and follow each other in order with nothing between them.
    pub is_contiguous: bool,
    pub is_predefined: bool,
    /// Whether it is `MPI_PACKED`.
    pub is_packed: bool,
}

/// The calling rank's view of a communicator.
#[derive(Clone, Copy, Debug)]
pub struct CommShape {
    pub rank: usize,
    pub size: usize,
    /// The size of the other group, if it is an intercommunicator.
    pub remote_size: Option<usize>,
}

/// What Open MPI and the caller's memory are asked. `None` means that a handle or a pointer is invalid.
pub trait Mpi {
    fn datatype(&self, handle: usize) -> Option<Datatype>;
    /// `MPI_BYTE`.
    fn byte(&self) -> Option<Datatype>;
    fn group(&self, comm: usize) -> Option<CommShape>;
    /// Shows the ranks of the neighbors that this rank receives from, or else of those that it sends to.
    fn neighbors<T>(&self, comm: usize, are_sources: bool, look: impl FnOnce(&[i32]) -> T) -> Option<T>;
    fn is_no_op(&self, op: usize) -> bool;
    /// Whether it is what a probe of `MPI_PROC_NULL` gives.
    fn is_null_message(&self, message: usize) -> bool;
    /// The bytes that items take in the representation of this name.
    fn external_size(&self, representation: usize, count: u64, datatype: Datatype) -> Option<u64>;
    /// An element of an array of `int`.
    fn int(&self, array: usize, index: usize) -> Option<i32>;
    /// An element of an array of handles or of `MPI_Aint`.
    fn word(&self, array: usize, index: usize) -> Option<usize>;
}

/// Items of one datatype that follow each other in a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub address: u64,
    pub count: u64,
    pub datatype: Datatype,
    /// Which peer's share or which partition it is.
    pub share: usize,
    /// Where its data lies once the datatypes' gaps, and any that displacements leave, are taken out.
    pub dense_offset: u64,
}

impl Piece {
    pub fn span(&self) -> Span {
        self.datatype.bounds.span(self.address, self.count as usize)
    }

    pub fn bytes(&self) -> u64 {
        self.count.saturating_mul(self.datatype.size)
    }
}

/// What a call does to a buffer's pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Reads,
    /// It writes all of them.
    Writes,
    /// It reads them first, or may leave some as they are.
    Updates,
    /// It writes as many bytes as its status says.
    Receives,
    /// They are neither an input nor a result, but it may use them.
    Scratch,
}

impl Flow {
    pub fn is_input(self) -> bool {
        matches!(self, Self::Reads | Self::Updates)
    }

    pub fn is_output(self) -> bool {
        matches!(self, Self::Writes | Self::Updates | Self::Receives)
    }
}

/// How a call uses a buffer.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub flow: Flow,
    /// The length of each array that describes it, or 1 if its data is one piece.
    pub shares: usize,
}

/// How many items a buffer has.
#[derive(Clone, Copy)]
enum Shape {
    /// Its count.
    Single,
    /// This many, whatever its count.
    Items(u64),
    /// A share for each of so many ranks.
    Ranks(usize),
    /// A share for each neighbor that this rank receives from, or else for each that it sends to.
    Neighbors { are_sources: bool },
    /// Its count for each of so many partitions.
    Partitions(usize),
    /// These packed bytes, counted from its address.
    Bytes(Span),
}

/// One call as a program made it.
pub struct Arguments<'a, M> {
    pub call: &'a Call,
    /// A word for each parameter. The upper half of an `int` is garbage.
    pub words: &'a [usize],
    pub mpi: &'a M,
}

impl<M: Mpi> Arguments<'_, M> {
    pub fn word(&self, parameter: Parameter) -> Option<usize> {
        self.at(self.call.position(parameter))
    }

    fn at(&self, position: Option<usize>) -> Option<usize> {
        self.words.get(position?).copied()
    }

    pub fn int(&self, parameter: Parameter) -> Option<i32> {
        self.word(parameter).map(|word| word as i32)
    }

    /// `false` if a glance at its count shows that a buffer is empty, as most that are NULL are.
    pub fn may_have_items(&self, buffer: Parameter) -> bool {
        Positions::of(self.call, buffer).and_then(|side| self.count(&side)).is_some_and(|count| count > 0)
    }

    pub fn is_in_place(&self) -> bool {
        self.word(Parameter::Send) == Some(IN_PLACE)
    }

    pub fn group(&self) -> Option<CommShape> {
        self.mpi.group(self.word(Parameter::Comm)?)
    }

    /// Gives each piece of a buffer that has data to `found`. `None` means that the call does not use the buffer.
    pub fn describe(&self, buffer: Parameter, mut found: impl FnMut(Piece)) -> Option<Usage> {
        let side = Positions::of(self.call, buffer)?;
        let base = self.word(buffer).filter(|&base| base != IN_PLACE)? as u64;
        let (flow, shape) = self.usage(buffer)?;
        let common = if let Shape::Bytes(_) = shape { self.mpi.byte() } else { self.datatype(&side) };
        let mut dense_len = 0u64;
        let mut add = |share: usize, (offset, count, datatype): (i64, u64, Datatype)| {
            let bytes = count.saturating_mul(datatype.size);
            // Without displacements, a share that nobody sends or receives keeps its place.
            let dense_offset =
                if side.has_offsets() { dense_len } else { bytes.saturating_mul(share as u64) };
            dense_len = dense_len.saturating_add(bytes);
            if bytes > 0 {
                found(Piece {
                    address: base.wrapping_add_signed(offset),
                    count,
                    datatype,
                    share,
                    dense_offset,
                });
            }
        };
        let mut add_share = |share| self.share(&side, common, share).map(|items| add(share, items));
        let shares = match shape {
            Shape::Neighbors { are_sources } => {
                self.mpi.neighbors(self.word(Parameter::Comm)?, are_sources, |ranks| {
                    (0..ranks.len())
                        .filter(|&share| ranks[share] != PROC_NULL)
                        .for_each(|share| _ = add_share(share));
                    ranks.len()
                })?
            }
            Shape::Ranks(ranks) if side.counts.is_none() => {
                add(0, (0, self.count(&side)? * ranks as u64, common?));
                1
            }
            Shape::Ranks(shares) | Shape::Partitions(shares) => {
                (0..shares).for_each(|share| _ = add_share(share));
                shares
            }
            Shape::Single => {
                add(0, (0, self.count(&side)?, common?));
                1
            }
            Shape::Items(count) => {
                add(0, (0, count, common?));
                1
            }
            Shape::Bytes(span) => {
                add(0, (span.base as i64, span.len, common?));
                1
            }
        };
        Some(Usage { flow, shares })
    }

    fn usage(&self, buffer: Parameter) -> Option<(Flow, Shape)> {
        let is_result = buffer == Parameter::Recv;
        let flow = match is_result {
            false => Flow::Reads,
            true if self.is_in_place() => Flow::Updates,
            true => Flow::Writes,
        };
        let single = |flow| Some((flow, Shape::Single));
        let is_null = |peer| self.int(peer) == Some(PROC_NULL);
        let message = || self.mpi.word(self.word(Parameter::Message)?, 0);
        let sends = !is_null(Parameter::Dest);
        let receives = !is_null(Parameter::Source)
            && !message().is_some_and(|message| self.mpi.is_null_message(message));
        match self.call.pattern {
            Pattern::Replace if receives && !sends && self.call.has(Parameter::Status) => {
                single(Flow::Receives)
            }
            Pattern::Replace if receives => single(Flow::Updates),
            _ if !(if is_result { receives } else { sends }) => None,
            // The status of an immediate send-and-receive need not be that of its receive.
            Pattern::Message if is_result && self.call.has(Parameter::Send) => {
                single(if self.call.has(Parameter::Status) { Flow::Receives } else { Flow::Updates })
            }
            Pattern::Message if is_result => single(Flow::Receives),
            // A read may stop at the end of the file, which the status of a collective one does not show.
            Pattern::File | Pattern::ReduceLocal if is_result => single(Flow::Updates),
            Pattern::Message
            | Pattern::Buffered
            | Pattern::Replace
            | Pattern::File
            | Pattern::ReduceLocal => single(flow),
            Pattern::Partitioned => {
                Some((flow, Shape::Partitions(usize::try_from(self.int(Parameter::Partitions)?).ok()?)))
            }
            Pattern::Pack | Pattern::Unpack => self.packing_usage(buffer),
            Pattern::OneSided | Pattern::Atomic => self.one_sided_usage(buffer),
            _ => self.collective_usage(is_result, flow),
        }
    }

    fn collective_usage(&self, is_result: bool, flow: Flow) -> Option<(Flow, Shape)> {
        let group = self.group()?;
        let each_peer = Shape::Ranks(group.remote_size.unwrap_or(group.size));
        // On an intercommunicator the root's group passes ROOT or PROC_NULL, and only the other group has shares.
        let root = self.int(Parameter::Root).unwrap_or_default();
        let is_root = if group.remote_size.is_some() { root == ROOT } else { root == group.rank as i32 };
        let has_share = root >= 0;
        let shape = match (self.call.pattern, is_result) {
            (Pattern::Bcast, _) if is_root => Shape::Single,
            (Pattern::Bcast, _) => return has_share.then_some((Flow::Writes, Shape::Single)),
            (Pattern::Gather, true) | (Pattern::Scatter, false) => is_root.then_some(each_peer)?,
            (Pattern::Reduce, true) => is_root.then_some(Shape::Single)?,
            (Pattern::Gather | Pattern::Scatter | Pattern::Reduce, _) => {
                has_share.then_some(Shape::Single)?
            }
            (Pattern::Allgather, true) | (Pattern::Alltoall, _) => each_peer,
            (Pattern::NeighborAllgather, true) | (Pattern::NeighborAlltoall, _) => {
                Shape::Neighbors { are_sources: is_result }
            }
            (Pattern::NeighborAllgather, false) => {
                let has_any = |ranks: &[i32]| ranks.iter().any(|&rank| rank != PROC_NULL);
                self.mpi.neighbors(self.word(Parameter::Comm)?, false, has_any)?.then_some(Shape::Single)?
            }
            (Pattern::Exscan, true) if group.rank == 0 && flow == Flow::Writes => {
                return Some((Flow::Scratch, Shape::Single));
            }
            (Pattern::ReduceScatter, _) => {
                let side = Positions::of(self.call, Parameter::Recv)?;
                let share = |rank| self.share_count(&side, rank);
                let whole = || (0..group.size).map(share).sum::<Option<u64>>();
                Shape::Items(if flow == Flow::Writes { share(group.rank)? } else { whole()? })
            }
            _ => Shape::Single,
        };
        Some((flow, shape))
    }

    fn packing_usage(&self, buffer: Parameter) -> Option<(Flow, Shape)> {
        let side = Positions::of(self.call, buffer)?;
        let (count, datatype) = (self.count(&side)?, self.datatype(&side)?);
        let (size, position) = (self.word(Parameter::PackedSize)?, self.word(Parameter::Position)?);
        let representation = self.word(Parameter::Representation);
        let (size, position, needed) = match representation {
            Some(name) => (
                size as i64,
                self.mpi.word(position, 0)? as i64,
                self.mpi.external_size(name, count, datatype)?,
            ),
            None => {
                ((size as i32).into(), self.mpi.int(position, 0)?.into(), count.saturating_mul(datatype.size))
            }
        };
        let room = u64::try_from(size.saturating_sub(position)).unwrap_or(0);
        // An unpack from too few bytes may succeed and write nothing, and a conversion may skip padding.
        let is_exact = room >= needed && representation.is_none();
        let is_result = (buffer == Parameter::Packed) == (self.call.pattern == Pattern::Pack);
        let flow = match is_result {
            false => Flow::Reads,
            true if is_exact => Flow::Writes,
            true => Flow::Updates,
        };
        let bytes = Span { base: u64::try_from(position).ok()?, len: needed.min(room) };
        Some((flow, if buffer == Parameter::Packed { Shape::Bytes(bytes) } else { Shape::Single }))
    }

    fn one_sided_usage(&self, buffer: Parameter) -> Option<(Flow, Shape)> {
        if self.int(Parameter::Target)? == PROC_NULL {
            return None;
        }
        if buffer != Parameter::Recv {
            let is_ignored = self.word(Parameter::Op).is_some_and(|op| self.mpi.is_no_op(op))
                && self.call.has(Parameter::Recv);
            return (!is_ignored).then_some((Flow::Reads, Shape::Single));
        }
        // As in a receive, the result's buffer may be longer than the data.
        let mut is_filled = true;
        if let Some(target) = self.word(Parameter::TargetType) {
            let side = Positions::of(self.call, buffer)?;
            let target_count = u64::try_from(self.int(Parameter::TargetCount)?).ok()?;
            is_filled = target_count.saturating_mul(self.mpi.datatype(target)?.size)
                == self.count(&side)?.saturating_mul(self.datatype(&side)?.size);
        }
        Some((if is_filled { Flow::Writes } else { Flow::Updates }, Shape::Single))
    }

    /// The calls that have no count at all take one item.
    fn count(&self, side: &Positions) -> Option<u64> {
        let short = self.at(side.count).map(|word| i64::from(word as i32));
        u64::try_from(short.or_else(|| self.word(Parameter::LongCount).map(|word| word as i64)).unwrap_or(1))
            .ok()
    }

    fn datatype(&self, side: &Positions) -> Option<Datatype> {
        self.mpi.datatype(self.at(side.datatype)?)
    }

    fn share_count(&self, side: &Positions, share: usize) -> Option<u64> {
        match self.at(side.counts) {
            Some(counts) => u64::try_from(self.mpi.int(counts, share)?).ok(),
            None => self.count(side),
        }
    }

    /// The offset in bytes, the count and the datatype of one peer's share, unless it is empty. `common` is the datatype
    /// of all shares, if they have one.
    fn share(
        &self,
        side: &Positions,
        common: Option<Datatype>,
        share: usize,
    ) -> Option<(i64, u64, Datatype)> {
        let count = self.share_count(side, share).filter(|&count| count > 0)?;
        let (datatype, unit) = match self.at(side.datatypes) {
            Some(datatypes) => (self.mpi.datatype(self.mpi.word(datatypes, share)?)?, 1),
            None => common.map(|datatype| (datatype, datatype.bounds.extent))?,
        };
        let units = match (self.at(side.offsets), self.at(side.long_offsets)) {
            (Some(offsets), _) => self.mpi.int(offsets, share)?.into(),
            (_, Some(offsets)) => self.mpi.word(offsets, share)? as i64,
            _ => (share as i64).wrapping_mul(count as i64),
        };
        Some((units.wrapping_mul(unit), count, datatype))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::ompi::calls::Name;

    const RANKS: usize = 100_000;
    const BASE: usize = 1 << 40;
    /// Handles of arrays. Every other word is one that must not be followed.
    const COUNTS: usize = 8;
    const OFFSETS: usize = 16;
    const GARBAGE: usize = 0xdead;

    /// Rows of 8 bytes.
    pub fn column(address: u64, count: u64, stride: i64) -> Piece {
        let bounds = Bounds { first: 0, len: 8, extent: stride };
        let (is_contiguous, is_predefined, is_packed) = (stride == 8, false, false);
        let datatype = Datatype { handle: 1, size: 8, bounds, is_contiguous, is_predefined, is_packed };
        Piece { address, count, datatype, share: 0, dense_offset: 0 }
    }

    /// One rank of a group, where each datatype is so many contiguous bytes as its handle says.
    pub struct Rank {
        pub rank: usize,
        pub size: usize,
    }

    impl Mpi for Rank {
        fn datatype(&self, handle: usize) -> Option<Datatype> {
            assert_ne!(handle, GARBAGE);
            let (size, bounds) =
                (handle as u64, Bounds { first: 0, len: handle as u64, extent: handle as i64 });
            Some(Datatype {
                handle,
                size,
                bounds,
                is_contiguous: true,
                is_predefined: true,
                is_packed: false,
            })
        }
        fn byte(&self) -> Option<Datatype> {
            self.datatype(1)
        }
        fn group(&self, _: usize) -> Option<CommShape> {
            Some(CommShape { rank: self.rank, size: self.size, remote_size: None })
        }
        fn neighbors<T>(&self, _: usize, are_sources: bool, look: impl FnOnce(&[i32]) -> T) -> Option<T> {
            Some(look(if are_sources { &[PROC_NULL, 3, PROC_NULL] } else { &[PROC_NULL] }))
        }
        fn is_null_message(&self, _: usize) -> bool {
            false
        }
        fn is_no_op(&self, _: usize) -> bool {
            false
        }
        fn external_size(&self, _: usize, _: u64, _: Datatype) -> Option<u64> {
            None
        }
        fn int(&self, array: usize, index: usize) -> Option<i32> {
            assert!([COUNTS, OFFSETS].contains(&array) && index < RANKS);
            Some(if array == COUNTS { i32::MAX * (index % 2) as i32 } else { -(index as i32) })
        }
        fn word(&self, _: usize, _: usize) -> Option<usize> {
            None
        }
    }

    /// What a rank's call does to its result: the flow, the bytes, and the lowest address.
    fn result(rank: usize, name: Name, words: &[usize]) -> Option<(Flow, u64, u64)> {
        let (mut bytes, mut lowest) = (0, u64::MAX);
        let usage = Arguments { call: name.call(), words, mpi: &Rank { rank, size: RANKS } }.describe(
            Parameter::Recv,
            |piece| {
                (bytes, lowest) = (bytes + piece.bytes(), lowest.min(piece.address));
            },
        );
        Some((usage?.flow, bytes, lowest))
    }

    #[test]
    fn only_the_root_of_a_gather_has_its_result_looked_at() {
        let words = |array: [usize; 3]| [BASE / 2, 1, 4, BASE, array[0], array[1], array[2], 7, 0];
        assert_eq!(result(6, Name::MPI_Gatherv, &words([GARBAGE; 3])), None);
        let (bytes, lowest) = (RANKS as u64 / 2 * i32::MAX as u64 * 4, (BASE - 4 * (RANKS - 1)) as u64);
        assert_eq!(
            result(7, Name::MPI_Gatherv, &words([COUNTS, OFFSETS, 4])),
            Some((Flow::Writes, bytes, lowest))
        );
    }

    #[test]
    fn a_reduce_scatter_in_place_reads_every_share() {
        let share = i32::MAX as u64 * 8;
        let of = |send| result(1, Name::MPI_Reduce_scatter, &[send, BASE, COUNTS, 8, 0, 0]);
        assert_eq!(of(BASE / 2), Some((Flow::Writes, share, BASE as u64)));
        assert_eq!(of(IN_PLACE), Some((Flow::Updates, RANKS as u64 / 2 * share, BASE as u64)));
    }

    #[test]
    fn nothing_is_used_for_a_null_rank() {
        const NULL: usize = PROC_NULL as usize;
        let uses = |name: Name, buffer, words: &[usize]| {
            let mut offsets = Vec::new();
            let usage = Arguments { call: name.call(), words, mpi: &Rank { rank: 0, size: RANKS } }
                .describe(buffer, |piece| offsets.push(piece.dense_offset));
            usage.map(|usage| (usage.flow, offsets))
        };
        assert_eq!(uses(Name::MPI_Bsend, Parameter::Send, &[BASE, 1, 4, NULL, 0, 0]), None);
        assert_eq!(uses(Name::MPI_Recv_init, Parameter::Recv, &[BASE, 1, 4, NULL, 0, 0, 0]), None);
        let replace = |to, from| {
            uses(Name::MPI_Sendrecv_replace, Parameter::Buffer, &[BASE, 1, 4, to, 0, from, 0, 0, 0])
                .map(|(flow, _)| flow)
        };
        assert_eq!(
            [replace(1, 1), replace(1, NULL), replace(NULL, 1), replace(NULL, NULL)],
            [Some(Flow::Updates), Some(Flow::Reads), Some(Flow::Receives), None]
        );
        let gather = |buffer| uses(Name::MPI_Neighbor_allgather, buffer, &[BASE / 2, 5, 4, BASE, 5, 4, 0]);
        assert_eq!(
            [gather(Parameter::Send), gather(Parameter::Recv)],
            [None, Some((Flow::Writes, vec![20]))]
        );
    }

    #[test]
    fn a_count_is_an_int_and_a_negative_one_is_left_to_open_mpi() {
        let of = |count: usize| result(0, Name::MPI_Recv, &[BASE, count, 4, 0, 0, 0, 0]);
        assert_eq!(of(GARBAGE << 32 | 3), Some((Flow::Receives, 12, BASE as u64)));
        assert_eq!(of(u32::MAX as usize), None);
    }
}
