//! The table of MPI's calls that take buffers.

/// The most parameters that a call has.
pub const MOST_PARAMETERS: usize = 13;

/// What a parameter means. Each is an integer or a pointer, and is passed as one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    /// The buffer that the call reads.
    Send,
    /// The buffer that the call writes.
    Recv,
    /// A buffer that is read or written as the pattern says.
    Buffer,
    /// The second input of a compare-and-swap.
    Compare,
    /// The packed bytes of a pack or an unpack.
    Packed,
    /// The items of each buffer that has no count of its own.
    Count,
    /// A count of items, as an `MPI_Count`.
    LongCount,
    SendCount,
    RecvCount,
    /// An array with a count for each peer.
    SendCounts,
    RecvCounts,
    /// An array of displacements: in items, or in bytes if each peer has its own datatype.
    SendOffsets,
    RecvOffsets,
    /// An array of displacements in bytes, as `MPI_Aint`.
    SendLongOffsets,
    RecvLongOffsets,
    /// The datatype of each buffer that has none of its own.
    Type,
    SendType,
    RecvType,
    /// An array with a datatype for each peer.
    SendTypes,
    RecvTypes,
    Partitions,
    PackedSize,
    Position,
    /// The name of a data representation. With it, `PackedSize` and `Position` are `MPI_Aint`.
    Representation,
    Root,
    Target,
    TargetOffset,
    TargetCount,
    TargetType,
    Dest,
    Source,
    SendTag,
    RecvTag,
    Op,
    Offset,
    Info,
    Message,
    Comm,
    Window,
    File,
    Status,
    Request,
}

const KINDS_OF_PARAMETER: usize = Parameter::Request as usize + 1;

impl Parameter {
    pub const fn is_buffer(self) -> bool {
        matches!(self, Self::Send | Self::Recv | Self::Buffer | Self::Compare | Self::Packed)
    }
}

/// How a call uses its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    Message,
    /// A send through the attached buffer.
    Buffered,
    /// A send and a receive in one buffer.
    Replace,
    Partitioned,
    Bcast,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    NeighborAllgather,
    NeighborAlltoall,
    Reduce,
    /// An all-reduce or an inclusive scan: every rank gives and gets `Count` items.
    Allreduce,
    Exscan,
    ReduceScatter,
    ReduceLocal,
    Pack,
    Unpack,
    File,
    /// A put or a get.
    OneSided,
    /// A one-sided call that computes at the target.
    Atomic,
}

/// When a call is done with its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// When it returns.
    Blocking,
    /// When its request completes.
    Immediate,
    /// Each time that its request completes, after a start.
    Persistent,
    /// When its file's split collective is ended.
    Split,
    /// When its window is synchronised.
    Epoch,
}

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub name: &'static str,
    pub mode: Mode,
    pub pattern: Pattern,
    pub parameters: &'static [Parameter],
    /// By parameter.
    positions: [Option<u8>; KINDS_OF_PARAMETER],
}

impl Call {
    const fn new(name: &'static str, mode: Mode, pattern: Pattern, parameters: &'static [Parameter]) -> Self {
        let (mut positions, mut index) = ([None; KINDS_OF_PARAMETER], 0);
        while index < parameters.len() {
            positions[parameters[index] as usize] = Some(index as u8);
            index += 1;
        }
        Self { name, mode, pattern, parameters, positions }
    }

    #[inline]
    pub const fn position(&self, parameter: Parameter) -> Option<usize> {
        match self.positions[parameter as usize] {
            Some(index) => Some(index as usize),
            None => None,
        }
    }

    #[inline]
    pub const fn has(&self, parameter: Parameter) -> bool {
        self.position(parameter).is_some()
    }

    /// Whether it combines its buffers by an operator, which may be the program's own and follow their datatype.
    pub fn is_reduction(&self) -> bool {
        use Pattern::*;
        matches!(self.pattern, Reduce | Allreduce | Exscan | ReduceScatter | ReduceLocal)
    }

    pub fn is_blocking_reduction(&self) -> bool {
        self.mode == Mode::Blocking && self.is_reduction()
    }

    /// Whether it converts or computes on a buffer's elements, and does not only move their bytes.
    pub fn minds_elements(&self) -> bool {
        self.is_reduction()
            || matches!(self.pattern, Pattern::File | Pattern::Atomic)
            || self.has(Parameter::Representation)
    }

    pub fn buffers(&self) -> impl Iterator<Item = Parameter> {
        self.parameters.iter().copied().filter(|parameter| parameter.is_buffer())
    }
}

/// Gives the table to the macro `$then`, as rows of `name: Mode Pattern (Parameter, ...);`.
///
/// A collective is written once, under the names of its blocking form, its immediate form, and its persistent form in
/// Open MPI 5 and 4.
#[macro_export]
macro_rules! ompi_calls {
    ($then:ident) => { $crate::ompi_calls! { @expand $then;
        collectives {
            MPI_Bcast MPI_Ibcast MPI_Bcast_init MPIX_Bcast_init:
                Bcast (Buffer, Count, Type, Root, Comm);
            MPI_Gather MPI_Igather MPI_Gather_init MPIX_Gather_init:
                Gather (Send, SendCount, SendType, Recv, RecvCount, RecvType, Root, Comm);
            MPI_Gatherv MPI_Igatherv MPI_Gatherv_init MPIX_Gatherv_init:
                Gather (Send, SendCount, SendType, Recv, RecvCounts, RecvOffsets, RecvType, Root, Comm);
            MPI_Scatter MPI_Iscatter MPI_Scatter_init MPIX_Scatter_init:
                Scatter (Send, SendCount, SendType, Recv, RecvCount, RecvType, Root, Comm);
            MPI_Scatterv MPI_Iscatterv MPI_Scatterv_init MPIX_Scatterv_init:
                Scatter (Send, SendCounts, SendOffsets, SendType, Recv, RecvCount, RecvType, Root, Comm);
            MPI_Allgather MPI_Iallgather MPI_Allgather_init MPIX_Allgather_init:
                Allgather (Send, SendCount, SendType, Recv, RecvCount, RecvType, Comm);
            MPI_Allgatherv MPI_Iallgatherv MPI_Allgatherv_init MPIX_Allgatherv_init:
                Allgather (Send, SendCount, SendType, Recv, RecvCounts, RecvOffsets, RecvType, Comm);
            MPI_Alltoall MPI_Ialltoall MPI_Alltoall_init MPIX_Alltoall_init:
                Alltoall (Send, SendCount, SendType, Recv, RecvCount, RecvType, Comm);
            MPI_Alltoallv MPI_Ialltoallv MPI_Alltoallv_init MPIX_Alltoallv_init:
                Alltoall (Send, SendCounts, SendOffsets, SendType, Recv, RecvCounts, RecvOffsets, RecvType, Comm);
            MPI_Alltoallw MPI_Ialltoallw MPI_Alltoallw_init MPIX_Alltoallw_init:
                Alltoall (Send, SendCounts, SendOffsets, SendTypes, Recv, RecvCounts, RecvOffsets, RecvTypes, Comm);
            MPI_Neighbor_allgather MPI_Ineighbor_allgather
            MPI_Neighbor_allgather_init MPIX_Neighbor_allgather_init:
                NeighborAllgather (Send, SendCount, SendType, Recv, RecvCount, RecvType, Comm);
            MPI_Neighbor_allgatherv MPI_Ineighbor_allgatherv
            MPI_Neighbor_allgatherv_init MPIX_Neighbor_allgatherv_init:
                NeighborAllgather (Send, SendCount, SendType, Recv, RecvCounts, RecvOffsets, RecvType, Comm);
            MPI_Neighbor_alltoall MPI_Ineighbor_alltoall
            MPI_Neighbor_alltoall_init MPIX_Neighbor_alltoall_init:
                NeighborAlltoall (Send, SendCount, SendType, Recv, RecvCount, RecvType, Comm);
            MPI_Neighbor_alltoallv MPI_Ineighbor_alltoallv
            MPI_Neighbor_alltoallv_init MPIX_Neighbor_alltoallv_init:
                NeighborAlltoall (Send, SendCounts, SendOffsets, SendType, Recv, RecvCounts, RecvOffsets, RecvType,
                    Comm);
            MPI_Neighbor_alltoallw MPI_Ineighbor_alltoallw
            MPI_Neighbor_alltoallw_init MPIX_Neighbor_alltoallw_init:
                NeighborAlltoall (Send, SendCounts, SendLongOffsets, SendTypes, Recv, RecvCounts, RecvLongOffsets,
                    RecvTypes, Comm);
            MPI_Reduce MPI_Ireduce MPI_Reduce_init MPIX_Reduce_init:
                Reduce (Send, Recv, Count, Type, Op, Root, Comm);
            MPI_Allreduce MPI_Iallreduce MPI_Allreduce_init MPIX_Allreduce_init:
                Allreduce (Send, Recv, Count, Type, Op, Comm);
            MPI_Scan MPI_Iscan MPI_Scan_init MPIX_Scan_init:
                Allreduce (Send, Recv, Count, Type, Op, Comm);
            MPI_Exscan MPI_Iexscan MPI_Exscan_init MPIX_Exscan_init:
                Exscan (Send, Recv, Count, Type, Op, Comm);
            MPI_Reduce_scatter MPI_Ireduce_scatter MPI_Reduce_scatter_init MPIX_Reduce_scatter_init:
                ReduceScatter (Send, Recv, RecvCounts, Type, Op, Comm);
            MPI_Reduce_scatter_block MPI_Ireduce_scatter_block
            MPI_Reduce_scatter_block_init MPIX_Reduce_scatter_block_init:
                ReduceScatter (Send, Recv, Count, Type, Op, Comm);
        }
        Blocking {
            MPI_Send: Message (Send, Count, Type, Dest, SendTag, Comm);
            MPI_Ssend: Message (Send, Count, Type, Dest, SendTag, Comm);
            MPI_Rsend: Message (Send, Count, Type, Dest, SendTag, Comm);
            MPI_Bsend: Buffered (Send, Count, Type, Dest, SendTag, Comm);
            MPI_Recv: Message (Recv, Count, Type, Source, RecvTag, Comm, Status);
            MPI_Mrecv: Message (Recv, Count, Type, Message, Status);
            MPI_Sendrecv: Message (Send, SendCount, SendType, Dest, SendTag, Recv, RecvCount, RecvType, Source,
                RecvTag, Comm, Status);
            MPI_Sendrecv_replace: Replace (Buffer, Count, Type, Dest, SendTag, Source, RecvTag, Comm, Status);
            MPI_Reduce_local: ReduceLocal (Send, Recv, Count, Type, Op);
            MPI_Pack: Pack (Send, Count, Type, Packed, PackedSize, Position, Comm);
            MPI_Unpack: Unpack (Packed, PackedSize, Position, Recv, Count, Type, Comm);
            MPI_Pack_external: Pack (Representation, Send, Count, Type, Packed, PackedSize, Position);
            MPI_Unpack_external: Unpack (Representation, Packed, PackedSize, Position, Recv, Count, Type);
            MPI_File_read: File (File, Recv, Count, Type, Status);
            MPI_File_read_all: File (File, Recv, Count, Type, Status);
            MPI_File_read_shared: File (File, Recv, Count, Type, Status);
            MPI_File_read_ordered: File (File, Recv, Count, Type, Status);
            MPI_File_read_at: File (File, Offset, Recv, Count, Type, Status);
            MPI_File_read_at_all: File (File, Offset, Recv, Count, Type, Status);
            MPI_File_write: File (File, Send, Count, Type, Status);
            MPI_File_write_all: File (File, Send, Count, Type, Status);
            MPI_File_write_shared: File (File, Send, Count, Type, Status);
            MPI_File_write_ordered: File (File, Send, Count, Type, Status);
            MPI_File_write_at: File (File, Offset, Send, Count, Type, Status);
            MPI_File_write_at_all: File (File, Offset, Send, Count, Type, Status);
        }
        Immediate {
            MPI_Isend: Message (Send, Count, Type, Dest, SendTag, Comm, Request);
            MPI_Issend: Message (Send, Count, Type, Dest, SendTag, Comm, Request);
            MPI_Irsend: Message (Send, Count, Type, Dest, SendTag, Comm, Request);
            MPI_Ibsend: Buffered (Send, Count, Type, Dest, SendTag, Comm, Request);
            MPI_Irecv: Message (Recv, Count, Type, Source, RecvTag, Comm, Request);
            MPI_Imrecv: Message (Recv, Count, Type, Message, Request);
            MPI_Isendrecv: Message (Send, SendCount, SendType, Dest, SendTag, Recv, RecvCount, RecvType, Source,
                RecvTag, Comm, Request);
            MPI_Isendrecv_replace: Replace (Buffer, Count, Type, Dest, SendTag, Source, RecvTag, Comm, Request);
            MPI_File_iread: File (File, Recv, Count, Type, Request);
            MPI_File_iread_all: File (File, Recv, Count, Type, Request);
            MPI_File_iread_shared: File (File, Recv, Count, Type, Request);
            MPI_File_iread_at: File (File, Offset, Recv, Count, Type, Request);
            MPI_File_iread_at_all: File (File, Offset, Recv, Count, Type, Request);
            MPI_File_iwrite: File (File, Send, Count, Type, Request);
            MPI_File_iwrite_all: File (File, Send, Count, Type, Request);
            MPI_File_iwrite_shared: File (File, Send, Count, Type, Request);
            MPI_File_iwrite_at: File (File, Offset, Send, Count, Type, Request);
            MPI_File_iwrite_at_all: File (File, Offset, Send, Count, Type, Request);
            MPI_Rput: OneSided (Send, Count, Type, Target, TargetOffset, TargetCount, TargetType, Window, Request);
            MPI_Rget: OneSided (Recv, Count, Type, Target, TargetOffset, TargetCount, TargetType, Window, Request);
            MPI_Raccumulate: Atomic (Send, Count, Type, Target, TargetOffset, TargetCount, TargetType, Op, Window,
                Request);
            MPI_Rget_accumulate: Atomic (Send, SendCount, SendType, Recv, RecvCount, RecvType, Target, TargetOffset,
                TargetCount, TargetType, Op, Window, Request);
        }
        Persistent {
            MPI_Send_init: Message (Send, Count, Type, Dest, SendTag, Comm, Request);
            MPI_Ssend_init: Message (Send, Count, Type, Dest, SendTag, Comm, Request);
            MPI_Rsend_init: Message (Send, Count, Type, Dest, SendTag, Comm, Request);
            MPI_Bsend_init: Buffered (Send, Count, Type, Dest, SendTag, Comm, Request);
            MPI_Recv_init: Message (Recv, Count, Type, Source, RecvTag, Comm, Request);
            MPI_Psend_init: Partitioned (Send, Partitions, LongCount, Type, Dest, SendTag, Comm, Info, Request);
            MPI_Precv_init: Partitioned (Recv, Partitions, LongCount, Type, Source, RecvTag, Comm, Info, Request);
        }
        Split {
            MPI_File_read_all_begin: File (File, Recv, Count, Type);
            MPI_File_read_ordered_begin: File (File, Recv, Count, Type);
            MPI_File_read_at_all_begin: File (File, Offset, Recv, Count, Type);
            MPI_File_write_all_begin: File (File, Send, Count, Type);
            MPI_File_write_ordered_begin: File (File, Send, Count, Type);
            MPI_File_write_at_all_begin: File (File, Offset, Send, Count, Type);
        }
        Epoch {
            MPI_Put: OneSided (Send, Count, Type, Target, TargetOffset, TargetCount, TargetType, Window);
            MPI_Get: OneSided (Recv, Count, Type, Target, TargetOffset, TargetCount, TargetType, Window);
            MPI_Accumulate: Atomic (Send, Count, Type, Target, TargetOffset, TargetCount, TargetType, Op, Window);
            MPI_Get_accumulate: Atomic (Send, SendCount, SendType, Recv, RecvCount, RecvType, Target, TargetOffset,
                TargetCount, TargetType, Op, Window);
            MPI_Fetch_and_op: Atomic (Send, Recv, Type, Target, TargetOffset, Op, Window);
            MPI_Compare_and_swap: Atomic (Send, Compare, Recv, Type, Target, TargetOffset, Window);
        }
    } };
    (@expand $then:ident;
        collectives {
            $($blocking:ident $immediate:ident $persistent:ident $extension:ident:
                $collective:ident ($($shared:ident),*);)*
        }
        $($mode:ident { $($name:ident: $pattern:ident $parameters:tt;)* })*
    ) => { $then! {
        $($($name: $mode $pattern $parameters;)*)*
        $($blocking: Blocking $collective ($($shared),*);)*
        $($immediate: Immediate $collective ($($shared,)* Request);)*
        $($persistent: Persistent $collective ($($shared,)* Info, Request);)*
        $($extension: Persistent $collective ($($shared,)* Info, Request);)*
    } };
}

macro_rules! list {
    ($($name:ident: $mode:ident $pattern:ident ($($parameter:ident),*);)*) => {
        /// The table.
        pub const CALLS: &[Call] =
            &[$(Call::new(stringify!($name), Mode::$mode, Pattern::$pattern, &[$(Parameter::$parameter),*])),*];

        /// The calls by name. Each stands for its row's index.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug)]
        pub enum Name {
            $($name),*
        }
    };
}
ompi_calls!(list);

impl Name {
    pub const fn call(self) -> &'static Call {
        &CALLS[self as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_call_has_what_its_mode_needs() {
        for call in CALLS {
            let has_request = matches!(call.mode, Mode::Immediate | Mode::Persistent);
            assert_eq!(call.has(Parameter::Request), has_request, "{}", call.name);
            assert!(call.mode != Mode::Split || call.has(Parameter::File), "{}", call.name);
            assert!(call.mode != Mode::Epoch || call.has(Parameter::Window), "{}", call.name);
            assert!((1..=3).contains(&call.buffers().count()), "{}", call.name);
        }
        assert_eq!(CALLS.iter().map(|call| call.parameters.len()).max(), Some(MOST_PARAMETERS));
    }
}
