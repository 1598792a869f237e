//! What the library and its helper say to each other. Both come from one installation.

use putlane_core::base::codec::Format;
use putlane_core::base::sync::AtomicU64;
use putlane_core::group::rma::{Effect, Update};
use putlane_core::put::ring::channel::{self, Wire};

use crate::cuda::{Direction, GpuCopy};
use crate::host::{Segment, Side};

pub const FORMAT: Format = Format { name: "message of putlane-helper", magic: *b"PLhp", version: 3 };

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

/// One piece of work for the helper.
#[derive(Clone, Copy)]
pub enum Order {
    Copy(GpuCopy),
    Update(Update),
}

/// It stands where a copy has its direction.
const UPDATE: u64 = 3;

pub fn encode(order: Order) -> [u64; 4] {
    match order {
        Order::Copy(copy) => [copy.to, copy.from, copy.len, copy.direction as u64],
        Order::Update(Update { word, value, effect }) => {
            [word, value, (effect == Effect::Store).into(), UPDATE]
        }
    }
}

pub fn decode(order: &[u64]) -> Option<Order> {
    let &[to, from, len, direction] = order else { return None };
    if direction == UPDATE {
        let effect = if len == 0 { Effect::Add } else { Effect::Store };
        return Some(Order::Update(Update { word: to, value: from, effect }));
    }
    let direction =
        [Direction::In, Direction::Out, Direction::Across].into_iter().find(|&d| d as u64 == direction)?;
    Some(Order::Copy(GpuCopy { to, from, len, direction }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_three_has_these_words_and_tags() {
        let copy = GpuCopy { to: 1, from: 2, len: 3, direction: Direction::Across };
        assert_eq!((FORMAT.version, FORMAT.magic, encode(Order::Copy(copy))), (3, *b"PLhp", [1, 2, 3, 2]));
        assert_eq!(encode(Order::Update(Update { word: 8, value: 5, effect: Effect::Store })), [8, 5, 1, 3]);
        assert_eq!([START, ATTACH, DETACH, WAKE, ATTACHED, REFUSED], [0, 1, 2, 3, 4, 5]);
    }
}
