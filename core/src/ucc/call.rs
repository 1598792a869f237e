//! Who runs a collective, and which of its handles libucc gets to see.

use crate::ucc::exchange::ExchangePattern;

const ALLGATHER: u32 = 1 << 0;
const ALLTOALL: u32 = 1 << 3;
const ALLTOALLV: u32 = 1 << 4;

const FIELD_FLAGS: u64 = 1 << 0;
const FIELD_TAG: u64 = 1 << 1;
const FIELD_CALLBACK: u64 = 1 << 2;
const FIELD_ACTIVE_SET: u64 = 1 << 4;

const IN_PLACE: u64 = 1 << 0;
const PERSISTENT: u64 = 1 << 1;
const TIMEOUT: u64 = 1 << 6;

/// One of a collective's two buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CollectiveBuffer {
    /// `src`.
    Source = 0,
    /// `dst`.
    Target = 1,
}

impl CollectiveBuffer {
    /// Both, in the order of `ucc_coll_args_t`.
    pub const BOTH: [Self; 2] = [Self::Source, Self::Target];

    fn field(self) -> u64 {
        1 << (5 + self as u32)
    }

    fn global(self) -> u64 {
        1 << (8 + self as u32)
    }
}

/// What a buffer's `memh` field holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Nothing that counts.
    Absent,
    /// One handle.
    Local,
    /// An array with a handle for each rank.
    Global,
}

/// The words of `ucc_coll_args_t` that every rank must pass alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CollectiveCall {
    /// The fields that are set.
    pub mask: u64,
    /// `ucc_coll_type_t`.
    pub kind: u32,
    /// Zero unless the mask names them.
    pub flags: u64,
}

impl CollectiveCall {
    /// A plain allgather.
    pub const ALLGATHER: Self = Self { mask: 0, kind: ALLGATHER, flags: 0 };

    /// `flags` is called only if the mask says that they are set.
    pub fn new(mask: u64, kind: u32, flags: impl FnOnce() -> u64) -> Self {
        Self { mask, kind, flags: if mask & FIELD_FLAGS != 0 { flags() } else { 0 } }
    }

    /// Whether either `memh` field is set.
    pub fn has_handles(self) -> bool {
        CollectiveBuffer::BOTH.iter().any(|buffer| self.mask & buffer.field() != 0)
    }

    /// Whether the callback field is set.
    pub fn has_callback(self) -> bool {
        self.mask & FIELD_CALLBACK != 0
    }

    /// Whether the timeout field is set.
    pub fn has_timeout(self) -> bool {
        self.flags & TIMEOUT != 0
    }

    /// Whether there is no source.
    pub fn is_in_place(self) -> bool {
        self.flags & IN_PLACE != 0
    }

    /// Whether the request may be posted again.
    pub fn is_persistent(self) -> bool {
        self.flags & PERSISTENT != 0
    }

    /// What the caller says that a buffer's field holds.
    pub fn shape(self, buffer: CollectiveBuffer) -> Shape {
        match (self.mask & buffer.field(), self.flags & buffer.global()) {
            _ if buffer == CollectiveBuffer::Source && self.is_in_place() => Shape::Absent,
            (0, _) => Shape::Absent,
            (_, 0) => Shape::Local,
            _ => Shape::Global,
        }
    }

    /// The pattern, if this can run as puts. Tagged collectives cannot, since ranks may make them in any order.
    pub fn pattern(self) -> Option<ExchangePattern> {
        let is_plain = self.mask & (FIELD_TAG | FIELD_ACTIVE_SET) == 0;
        match self.kind {
            _ if !is_plain || self.shape(CollectiveBuffer::Target) != Shape::Global => None,
            ALLGATHER => Some(ExchangePattern::Allgather),
            ALLTOALL if !self.is_in_place() => Some(ExchangePattern::Alltoall),
            _ => None,
        }
    }

    /// What libucc gets in a buffer's field. Only its alltoall looks at the flags: its alltoallv takes any
    /// target for an array, and all else takes any field for one handle. What it would misread is left out.
    ///
    /// `is_handle` tells whether the field holds one handle, since callers of alltoallv need not flag an array.
    pub fn forwarded_shape(self, buffer: CollectiveBuffer, is_handle: impl FnOnce() -> bool) -> Shape {
        match (self.kind, buffer, self.shape(buffer)) {
            (ALLTOALL, _, shape) | (ALLTOALLV, CollectiveBuffer::Target, shape @ Shape::Global) => shape,
            (ALLTOALLV, CollectiveBuffer::Target, Shape::Local) if is_handle() => Shape::Absent,
            (ALLTOALLV, CollectiveBuffer::Target, Shape::Local) => Shape::Global,
            (_, _, Shape::Local) => Shape::Local,
            _ => Shape::Absent,
        }
    }

    /// This call with no handle for one buffer.
    #[must_use]
    pub fn without(self, buffer: CollectiveBuffer) -> Self {
        Self { mask: self.mask & !buffer.field(), flags: self.flags & !buffer.global(), ..self }
    }
}

/// The size of a predefined `ucc_datatype_t`, which UCC has no public call for.
pub fn element_size(datatype: u64) -> Option<u64> {
    const SIZES: [u8; 18] = [1, 2, 4, 8, 16, 1, 2, 4, 8, 16, 2, 4, 8, 2, 16, 8, 16, 32];
    // The low three bits hold the class, which is zero for these.
    let index = usize::try_from(datatype >> 3).ok().filter(|_| datatype & 7 == 0)?;
    SIZES.get(index).map(|&size| size.into())
}

/// The tag of a collective's blocks, from its number among the team's and the ids of its target mappings. Ranks
/// that disagree on either then fail, rather than take a block for another's.
pub fn tag(label: u64, targets: &[u64]) -> i32 {
    let mix = |digest: u64, &id: &u64| (digest.rotate_left(32) ^ id).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((targets.iter().fold(0, mix) >> 32) ^ label) as i32
}

#[cfg(test)]
mod tests {
    use super::CollectiveBuffer::{Source, Target};
    use super::*;

    const MAPPED_BUFFERS: u64 = 1 << 7;

    fn with_arrays(kind: u32) -> CollectiveCall {
        CollectiveCall::new(FIELD_FLAGS | Source.field() | Target.field(), kind, || {
            Source.global() | Target.global()
        })
    }

    #[test]
    fn only_an_array_of_targets_selects_puts() {
        let alltoall = with_arrays(ALLTOALL);
        assert_eq!(alltoall.without(Source).pattern(), Some(ExchangePattern::Alltoall));
        let in_place = |call: CollectiveCall| CollectiveCall { flags: call.flags | IN_PLACE, ..call };
        assert_eq!(in_place(with_arrays(ALLGATHER)).pattern(), Some(ExchangePattern::Allgather));
        for call in [
            alltoall.without(Target),
            in_place(alltoall),
            with_arrays(ALLTOALLV),
            CollectiveCall { mask: alltoall.mask | FIELD_TAG, ..alltoall },
            CollectiveCall { mask: alltoall.mask | FIELD_ACTIVE_SET, ..alltoall },
            CollectiveCall { mask: FIELD_FLAGS, flags: MAPPED_BUFFERS, ..alltoall },
            CollectiveCall::new(Target.field(), ALLTOALL, || unreachable!()),
        ] {
            assert_eq!(call.pattern(), None, "{call:?}");
        }
    }

    #[test]
    fn libucc_never_gets_a_shape_that_it_would_misread() {
        let shapes = |call: CollectiveCall, is_handle| {
            CollectiveBuffer::BOTH.map(|buffer| call.forwarded_shape(buffer, || is_handle))
        };
        let unflagged = |kind| CollectiveCall { flags: 0, ..with_arrays(kind) };
        assert_eq!(shapes(with_arrays(ALLTOALL), false), [Shape::Global; 2]);
        assert_eq!(shapes(with_arrays(ALLGATHER), false), [Shape::Absent; 2]);
        assert_eq!(shapes(unflagged(ALLGATHER), true), [Shape::Local; 2]);
        assert_eq!(shapes(with_arrays(ALLTOALLV), false), [Shape::Absent, Shape::Global]);
        assert_eq!(shapes(unflagged(ALLTOALLV), false), [Shape::Local, Shape::Global]);
        assert_eq!(shapes(unflagged(ALLTOALLV), true), [Shape::Local, Shape::Absent]);
    }

    #[test]
    fn only_predefined_datatypes_have_a_size() {
        assert_eq!([0, 17 << 3, 18 << 3, 9].map(element_size), [Some(1), Some(32), None, None]);
    }

    #[test]
    fn the_tag_depends_on_the_label_and_on_each_mapping_in_its_place() {
        for other in [tag(1, &[7, 8]), tag(0, &[8, 7]), tag(0, &[7, 9]), tag(0, &[6, 8])] {
            assert_ne!(other, tag(0, &[7, 8]));
        }
    }
}
