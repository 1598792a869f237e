//! Hands out room in a buffer that only one side uses.

use crate::put::ring::PIECE_ALIGN;

/// Bytes that a [`Ring`] has handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub at: u32,
    /// The bytes that it takes, with the tail that was skipped to reach it.
    taken: u32,
}

/// A place for `len` bytes below `limit`, beside the places and lengths that are `taken`, oldest first. It serves a buffer
/// whose room is given back in any order.
///
/// It prefers the place behind the newest. A GPU's copy into memory that a core has only just read is slower.
pub fn next_fit(taken: impl Iterator<Item = (u32, u32)> + Clone, len: u32, limit: u32) -> Option<u32> {
    let is_free = |&at: &u32| {
        at + len <= limit && taken.clone().all(|(other, its_len)| other + its_len <= at || at + len <= other)
    };
    let behind_each = taken.clone().map(|(at, len)| at + Ring::cost(len));
    behind_each.clone().last().filter(is_free).or_else(|| behind_each.chain([0]).filter(is_free).min())
}

/// Room is given back in the order of taking. An empty ring starts again at its beginning, which is still in the cache.
pub struct Ring {
    capacity: u32,
    next: u32,
    used: u32,
}

impl Ring {
    pub fn new(capacity: u32) -> Self {
        Self { capacity, next: 0, used: 0 }
    }

    /// The room that `len` bytes take.
    pub(super) fn cost(len: u32) -> u32 {
        len.next_multiple_of(PIECE_ALIGN)
    }

    /// `None` if `len` bytes do not fit now.
    pub fn take(&mut self, len: u32) -> Option<Room> {
        let (cost, tail) = (Self::cost(len), self.capacity - self.next);
        let room = if cost <= tail {
            Room { at: self.next, taken: cost }
        } else {
            Room { at: 0, taken: tail + cost }
        };
        if room.taken > self.capacity - self.used {
            return None;
        }
        (self.used, self.next) = (self.used + room.taken, room.at + cost);
        Some(room)
    }

    pub fn give_back(&mut self, room: Room) {
        self.used -= room.taken;
        if self.used == 0 {
            self.next = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_place_behind_the_newest_is_taken_and_else_the_first_gap() {
        let fit = |len| next_fit([(384, 250), (832, 100)].into_iter(), len, 1024);
        assert_eq!([64, 65, 384, 385].map(fit), [Some(960), Some(0), Some(0), None]);
    }

    #[test]
    fn room_never_wraps_and_never_overlaps() {
        let mut ring = Ring::new(1024);
        let [first, second] = [500, 300].map(|len| ring.take(len).unwrap());
        assert_eq!((first.at, second.at, ring.take(200)), (0, 512, None));
        ring.give_back(first);
        let third = ring.take(512).unwrap();
        assert_eq!((third.at, ring.take(1)), (0, None));
        [second, third].into_iter().for_each(|room| ring.give_back(room));
        assert_eq!(ring.take(1024).map(|room| room.at), Some(0));
    }
}
