//! Where staged pieces lie. Both ends run the same arithmetic, so no position ever crosses the wire.

use super::{PIECE_ALIGN, RingTerms};

/// Positions are multiples of [`PIECE_ALIGN`], which leaves this bit of the receiver's credit free. It says that nothing
/// beyond that position is pulled.
pub const PULLS_REFUSED: u32 = 1;

/// A cursor in the staging ring, as a wrapping count of bytes.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub position: u32,
    capacity: u32,
}

impl Cursor {
    pub fn new(terms: RingTerms) -> Self {
        Self { position: terms.first_id & !(PIECE_ALIGN - 1), capacity: terms.staging_bytes }
    }

    /// A quarter of the ring: the longest piece, and the most room that the receiver may owe.
    /// With a skipped tail shorter than a piece, the next piece then always fits in an idle ring.
    pub fn quarter(self) -> u32 {
        self.capacity / 4
    }

    /// Places a piece of at most a quarter: its offset in the ring, and the cursor behind it.
    pub fn place(self, len: u32) -> (u32, Self) {
        let room = len.next_multiple_of(PIECE_ALIGN);
        let offset = self.position & (self.capacity - 1);
        let (offset, skipped) =
            if offset + room > self.capacity { (0, self.capacity - offset) } else { (offset, 0) };
        (offset, Self { position: self.position.wrapping_add(skipped + room), ..self })
    }

    /// Whether the receiver, which has come as far as `freed`, is done with everything before `position`.
    pub fn has_passed(self, freed: u32, position: u32) -> bool {
        self.position.wrapping_sub(freed) <= self.position.wrapping_sub(position)
    }

    /// Whether everything from `freed` up to this cursor fits in the ring.
    pub fn fits_after(self, freed: u32) -> bool {
        self.position.wrapping_sub(freed) <= self.capacity
    }
}
