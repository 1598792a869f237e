//! A rank's place among the others, and arrays of their values that stay in registers.

use crate::Bits;

/// The most ranks that any instance of the kernel serves.
pub const MAX_RANKS: usize = 8;
/// In a set of peers, the bit that stands for this rank itself.
pub const OWN: u8 = 1 << (MAX_RANKS - 1);

/// One of up to [`MAX_RANKS`] ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Seat {
    /// Which one.
    pub rank: u32,
    /// How many there are.
    pub ranks: u32,
}

impl Seat {
    /// A bit for each peer.
    pub fn peers(self) -> u32 {
        (1 << (self.ranks - 1)) - 1
    }

    /// The rank of a peer.
    pub fn rank_of(self, peer: u32) -> u32 {
        peer + u32::from(peer >= self.rank)
    }

    /// Which peer another rank is.
    pub fn peer_of(self, rank: u32) -> u32 {
        rank - u32::from(rank > self.rank)
    }
}

/// Calls `visit` for each peer with a constant. An array that a loop indexes would leave the registers.
pub fn each_peer<const PEERS: usize>(mut visit: impl FnMut(usize)) {
    macro_rules! unrolled {
        ($($peer:literal)*) => {$(
            if $peer < PEERS {
                visit($peer);
            }
        )*};
    }
    unrolled!(0 1 2 3 4 5 6);
}

/// Takes the first value, moves the others down and appends one. That is how a loop gets at them without an index.
pub fn rotate<const PEERS: usize>(values: &mut [Bits; PEERS], last: Bits) -> Bits {
    let first = values[0];
    each_peer::<PEERS>(|peer| values[peer] = values.get(peer + 1).copied().unwrap_or(last));
    first
}

/// Chooses word by word. A choice between whole arrays would be one between their addresses, in memory.
pub fn choose(is_first: bool, first: Bits, second: Bits) -> Bits {
    let mask = u64::from(is_first).wrapping_neg();
    [0, 1].map(|word| first[word] & mask | second[word] & !mask)
}
