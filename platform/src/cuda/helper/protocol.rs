//! What the library and its helper say to each other. Both come from one installation.

use putlane_core::channel::{self, Wire};
use putlane_core::codec::Format;
use putlane_core::sync::AtomicU64;

use crate::cuda::{Direction, GpuCopy};
use crate::host::{Segment, Side};

pub const FORMAT: Format = Format { name: "message of putlane-helper", magic: *b"PLhp", version: 1 };

// The first byte of a message.
pub const START: u8 = 0;
pub const ATTACH: u8 = 1;
pub const DETACH: u8 = 2;
pub const WAKE: u8 = 3;
pub const ATTACHED: u8 = 4;
pub const REFUSED: u8 = 5;

/// The segment's flag while the helper sleeps.
pub const ASLEEP: u64 = 1;

pub struct Orders {
    pub segment: Segment,
    pub side: Side,
}

impl Wire for Orders {
    fn inbox(&self) -> &[AtomicU64] {
        self.segment.inbox(self.side)
    }

    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        channel::store(self.segment.inbox(self.side.other()), at, record);
        true
    }
}

pub fn encode(copy: GpuCopy) -> [u64; 4] {
    [copy.to, copy.from, copy.len, copy.direction as u64]
}

pub fn decode(order: &[u64]) -> Option<GpuCopy> {
    let &[to, from, len, direction] = order else { return None };
    let direction =
        [Direction::In, Direction::Out, Direction::Across].into_iter().find(|&d| d as u64 == direction)?;
    Some(GpuCopy { to, from, len, direction })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_one_has_these_words_and_tags() {
        let copy = GpuCopy { to: 1, from: 2, len: 3, direction: Direction::Across };
        assert_eq!((FORMAT.version, FORMAT.magic, encode(copy)), (1, *b"PLhp", [1, 2, 3, 2]));
        assert_eq!([START, ATTACH, DETACH, WAKE, ATTACHED, REFUSED], [0, 1, 2, 3, 4, 5]);
    }
}
