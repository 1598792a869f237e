//! Hands out room in a buffer that only one side uses.

use crate::put::ring::PIECE_ALIGN;

/// Bytes that a [`Ring`] has handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub at: u32,
    /// The bytes that it takes, with the tail that was skipped to reach it.
    taken: u32,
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

    /// What [`Self::take`] would give.
    pub fn peek(&self, len: u32) -> Option<Room> {
        let (cost, tail) = (Self::cost(len), self.capacity - self.next);
        let room = if cost <= tail {
            Room { at: self.next, taken: cost }
        } else {
            Room { at: 0, taken: tail + cost }
        };
        (room.taken <= self.capacity - self.used).then_some(room)
    }

    /// `None` if `len` bytes do not fit now.
    pub fn take(&mut self, len: u32) -> Option<Room> {
        let room = self.peek(len)?;
        self.used += room.taken;
        self.next = room.at + Self::cost(len);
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
