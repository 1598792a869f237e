//! Where the arguments that describe one buffer stand among those of its call.

use super::calls::{Call, Parameter};

/// Each is an index among a call's arguments, or `None` if the call has no such argument for the buffer.
#[derive(Clone, Copy, Debug)]
pub struct Positions {
    pub buffer: usize,
    /// An `int`.
    pub count: Option<usize>,
    /// An array with a count for each peer.
    pub counts: Option<usize>,
    /// An array of `int`: in items, or in bytes if each peer has its own datatype.
    pub offsets: Option<usize>,
    /// An array of `MPI_Aint`, in bytes.
    pub long_offsets: Option<usize>,
    pub datatype: Option<usize>,
    /// An array with a datatype for each peer.
    pub datatypes: Option<usize>,
}

impl Positions {
    /// `None` if the call has no such buffer.
    #[inline]
    pub const fn of(call: &Call, buffer: Parameter) -> Option<Self> {
        use Parameter::*;
        const fn either(call: &Call, own: Parameter, shared: Parameter) -> Option<usize> {
            if call.has(own) { call.position(own) } else { call.position(shared) }
        }
        let [count, counts, offsets, long_offsets, datatype, datatypes] = match buffer {
            Recv => [RecvCount, RecvCounts, RecvOffsets, RecvLongOffsets, RecvType, RecvTypes],
            _ => [SendCount, SendCounts, SendOffsets, SendLongOffsets, SendType, SendTypes],
        };
        let Some(buffer) = call.position(buffer) else { return None };
        Some(Self {
            buffer,
            count: either(call, count, Count),
            counts: call.position(counts),
            offsets: call.position(offsets),
            long_offsets: call.position(long_offsets),
            datatype: either(call, datatype, Type),
            datatypes: call.position(datatypes),
        })
    }

    /// Those of each buffer that a call has.
    pub const fn of_each_buffer(call: &Call) -> [Option<Self>; 3] {
        let (mut all, mut found, mut index) = ([None; 3], 0, 0);
        while index < call.parameters.len() {
            if call.parameters[index].is_buffer() {
                all[found] = Self::of(call, call.parameters[index]);
                found += 1;
            }
            index += 1;
        }
        all
    }

    /// Whether each peer's share lies at a displacement of its own.
    #[inline]
    pub const fn has_offsets(&self) -> bool {
        self.offsets.is_some() || self.long_offsets.is_some()
    }
}
