//! The caller's buffers, read and written 16 bytes a thread, at any address and without touching their neighbours.

use super::packets::{VECTOR, WARP};
use super::peers::{Seat, choose, each_peer, rotate};
use crate::{Bits, Thread, Width};

/// A buffer that has one part for each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Parts {
    base: u64,
    len: u64,
    stride: u64,
    /// Up to here, every part takes accesses of 16 bytes.
    aligned_len: u32,
}

/// The bytes of each part that one thread handles in one pass.
#[derive(Clone, Copy)]
pub(super) struct Place {
    start: u32,
    end: u32,
}

impl Place {
    /// It is empty beyond the part, and in a warp's first lane.
    pub fn new(number: u32, chunk: u32, part_len: u32) -> Self {
        let end = chunk + number % WARP * VECTOR;
        Self { start: if end == chunk { part_len } else { end - VECTOR }, end: end.min(part_len) }
    }

    pub fn has_data(self) -> bool {
        self.start < self.end
    }
}

impl Parts {
    /// Parts that lie `stride` apart, of which `len` may cut the last ones short. With a stride of 0, one part serves all ranks.
    pub fn new(base: u64, len: u64, stride: u64, ranks: u32) -> Self {
        let shortest = len.saturating_sub(stride * u64::from(ranks - 1)).min(u32::MAX.into()) as u32;
        let is_aligned = (base | stride).is_multiple_of(VECTOR.into());
        Self { base, len, stride, aligned_len: if is_aligned { shortest } else { 0 } }
    }

    fn is_whole(self, place: Place) -> bool {
        place.start + VECTOR <= place.end.min(self.aligned_len)
    }

    fn address(self, rank: u32, place: Place) -> u64 {
        self.base + self.stride * u64::from(rank) + u64::from(place.start)
    }

    /// The addresses of a place that has data.
    fn range(self, rank: u32, place: Place) -> (u64, u32) {
        let address = self.address(rank, place);
        (address, (self.base + self.len).saturating_sub(address).min((place.end - place.start).into()) as u32)
    }

    /// This rank's bytes and its peers', with zeroes beyond the end. Whole ones are not waited for until they are used.
    pub(super) fn read<const PEERS: usize>(
        self,
        thread: impl Thread,
        seat: Seat,
        place: Place,
    ) -> (Bits, [Bits; PEERS]) {
        let (mut own, mut theirs, is_whole) = ([0; 2], [[0; 2]; PEERS], self.is_whole(place));
        thread.load_if(is_whole, self.address(seat.rank, place), &mut own);
        each_peer::<PEERS>(|peer| {
            let (exists, rank) = (peer as u32 + 1 < seat.ranks, seat.rank_of(peer as u32));
            thread.load_if(is_whole && exists, self.address(rank, place), &mut theirs[peer]);
        });
        if place.has_data() && !is_whole {
            own = gather(thread, self.range(seat.rank, place));
            theirs = [own; PEERS];
            for peer in 0..if self.stride == 0 { 0 } else { seat.ranks - 1 } {
                let bits = gather(thread, self.range(seat.rank_of(peer), place));
                each_peer::<PEERS>(|at| theirs[at] = choose(at as u32 == peer, bits, theirs[at]));
            }
        }
        (own, theirs)
    }

    pub(super) fn write_own(self, thread: impl Thread, seat: Seat, place: Place, bits: Bits) {
        if self.is_whole(place) {
            thread.store(self.address(seat.rank, place), Width::Sixteen, bits);
        } else if place.has_data() {
            scatter(thread, self.range(seat.rank, place), bits);
        }
    }

    /// Writes the parts of the peers that have a bit in `peers`.
    pub(super) fn write_theirs<const PEERS: usize>(
        self,
        thread: impl Thread,
        seat: Seat,
        place: Place,
        peers: u32,
        mut theirs: [Bits; PEERS],
    ) {
        if self.is_whole(place) {
            each_peer::<PEERS>(|peer| {
                if peers >> peer & 1 == 1 {
                    thread.store(
                        self.address(seat.rank_of(peer as u32), place),
                        Width::Sixteen,
                        theirs[peer],
                    );
                }
            });
        } else if place.has_data() {
            for peer in 0..seat.ranks - 1 {
                let bits = rotate(&mut theirs, [0; 2]);
                if peers >> peer & 1 == 1 {
                    scatter(thread, self.range(seat.rank_of(peer), place), bits);
                }
            }
        }
    }
}

fn gather(thread: impl Thread, (address, len): (u64, u32)) -> Bits {
    let by = |width: Width| {
        let (mut bits, mut left) = (0u128, len);
        while left > 0 {
            left -= width as u32;
            bits = bits << (8 * width as u32) | u128::from(thread.load(address + u64::from(left), width)[0]);
        }
        [bits as u64, (bits >> 64) as u64]
    };
    if is_in_fours(address, len) { by(Width::Four) } else { by(Width::One) }
}

fn scatter(thread: impl Thread, (address, len): (u64, u32), [low, high]: Bits) {
    let by = |width: Width| {
        let (mut bits, mut done) = (u128::from(high) << 64 | u128::from(low), 0);
        while done < len {
            thread.store(address + u64::from(done), width, [bits as u64, 0]);
            (bits, done) = (bits >> (8 * width as u32), done + width as u32);
        }
    };
    if is_in_fours(address, len) { by(Width::Four) } else { by(Width::One) }
}

fn is_in_fours(address: u64, len: u32) -> bool {
    (address as u32 | len).is_multiple_of(Width::Four as u32)
}
