//! Orders for a copy kernel that stays on the GPU while copies keep coming.
//!
//! Starting a GPU copy costs more than a short copy takes. So the kernel's workers poll a ring of orders in pinned
//! memory, and report there too. Worker `w` serves the orders whose number is `w` modulo [`WORKERS`]. The kernel
//! leaves once it has been idle for a moment, and says so. Whoever then waits for an order launches it again.
//!
//! An order may also update a word, by an addition or a store. It carries its turn among the updates, and its worker
//! takes it only once the update before has been made.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release};

use crate::group::rma::{Effect, Update};

/// The kernel's blocks. It has this number, the ring's length and the layout of [`Board`] built in.
pub const WORKERS: u64 = 16;
const RING: u64 = 256;
/// The longest copy that can be ordered.
pub const LONGEST_COPY: u64 = 4 << 20;
/// A copy is shared among workers in multiples of this. A shorter piece would be done no sooner.
const PIECE: u64 = 16 << 10;
/// As many workers as this poll the ring at a time.
const MOST_PIECES: u64 = 4;
/// The kernel moves 16 bytes at a time.
const ALIGNMENT: u64 = 16;
const ADDRESS_BITS: u32 = 48;
const LENGTH_BITS: u32 = 12;
const LAP_SHIFT: u32 = ADDRESS_BITS + LENGTH_BITS;
/// In the first word of an order that updates a word.
const IS_UPDATE: u64 = 2;
/// Beside that bit, if the update is a store.
const IS_STORE: u64 = 4;
const TURN_SHIFT: u32 = 52;

/// The memory that the CPU and the kernel share. It starts as zeroes.
#[repr(C)]
pub struct Board {
    /// The destination and the source. Above its address each word has half of the length, and then the lap of the
    /// ring, so that the kernel can tell an order that is half written. The destination's lowest bit is its [`Scope`].
    /// An update has the low 60 bits of its number in the second word, and the rest and its turn above its address.
    orders: [[AtomicU64; 2]; RING as usize],
    /// How many orders each worker has finished.
    served: [AtomicU64; WORKERS as usize],
    /// The latest launch that has begun to leave.
    ended_launch: AtomicU64,
}

/// Who must see a copy's bytes once it is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The CPU, or another GPU.
    System = 0,
    /// Only the kernel's own GPU, whose fence takes a microsecond less.
    OwnGpu = 1,
}

/// The CPU's side of a [`Board`].
#[derive(Default)]
pub struct Orders {
    placed: u64,
    /// Every order before this one is known to be finished.
    finished: u64,
    launches: u64,
    /// The next update's turn. It wraps, but the ring cannot hold two with the same.
    turn: u8,
}

impl Orders {
    /// Whether a copy can be ordered at all.
    pub fn takes(to: u64, from: u64, len: u64) -> bool {
        let addresses = to | from;
        addresses.is_multiple_of(ALIGNMENT) && addresses >> ADDRESS_BITS == 0 && len <= LONGEST_COPY
    }

    /// Orders a copy that [`Self::takes`] accepts, and returns its ticket. `None` if the ring has no room yet.
    pub fn place(&mut self, board: &Board, to: u64, from: u64, len: u64, scope: Scope) -> Option<u32> {
        let piece = len.div_ceil(MOST_PIECES).max(1).next_multiple_of(PIECE);
        let end = self.placed + len.div_ceil(piece);
        if !self.have_finished(board, end.saturating_sub(RING)) {
            return None;
        }
        for offset in (0..len).step_by(piece as usize) {
            let part = piece.min(len - offset);
            let first = (to + offset) | scope as u64 | (part >> LENGTH_BITS) << ADDRESS_BITS;
            self.write(board, [first, (from + offset) | (part % (1 << LENGTH_BITS)) << ADDRESS_BITS]);
        }
        Some(end as u32)
    }

    /// Whether an update of this word can be ordered at all.
    pub fn takes_update(word: u64) -> bool {
        word.is_multiple_of(8) && word >> ADDRESS_BITS == 0
    }

    /// As [`Self::place`], for an update of a word on the kernel's own GPU. Updates are made in order.
    pub fn place_update(&mut self, board: &Board, update: Update) -> Option<u32> {
        if !self.have_finished(board, (self.placed + 1).saturating_sub(RING)) {
            return None;
        }
        let Update { word, value, effect } = update;
        let kind = if effect == Effect::Store { IS_UPDATE | IS_STORE } else { IS_UPDATE };
        let above = (value >> LAP_SHIFT) << ADDRESS_BITS | u64::from(self.turn) << TURN_SHIFT;
        self.write(board, [word | kind | Scope::OwnGpu as u64 | above, value % (1 << LAP_SHIFT)]);
        self.turn = self.turn.wrapping_add(1);
        Some(self.placed as u32)
    }

    /// Whether a copy has finished, and with it all that were ordered before.
    pub fn is_done(&mut self, board: &Board, ticket: u32) -> bool {
        let placed_since = (self.placed as u32).wrapping_sub(ticket);
        self.have_finished(board, self.placed.saturating_sub(placed_since.into()))
    }

    /// Whether every copy has finished.
    pub fn is_idle(&mut self, board: &Board) -> bool {
        self.have_finished(board, self.placed)
    }

    /// The number of a launch that is due because orders wait and the kernel has left. It then counts as made.
    pub fn next_launch(&mut self, board: &Board) -> Option<u64> {
        if board.ended_launch.load(Acquire) != self.launches || self.is_idle(board) {
            return None;
        }
        self.launches += 1;
        Some(self.launches)
    }

    fn write(&mut self, board: &Board, words: [u64; 2]) {
        let lap = self.placed / RING + 1;
        for (place, word) in board.orders[(self.placed % RING) as usize].iter().zip(words) {
            place.store(word | lap << LAP_SHIFT, Release);
        }
        self.placed += 1;
    }

    fn have_finished(&mut self, board: &Board, orders: u64) -> bool {
        while self.finished < orders {
            if board.served[(self.finished % WORKERS) as usize].load(Acquire) <= self.finished / WORKERS {
                return false;
            }
            self.finished += 1;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn board() -> Board {
        let word = |_| AtomicU64::new(0);
        Board {
            orders: core::array::from_fn(|_| core::array::from_fn(word)),
            served: core::array::from_fn(word),
            ended_launch: word(0),
        }
    }

    /// Serves a worker's next order as the kernel does, and returns its destination, source and length.
    fn serve(board: &Board, worker: u64) -> Option<[u64; 3]> {
        let served = &board.served[worker as usize];
        let number = served.load(Acquire) * WORKERS + worker;
        let words = board.orders[(number % RING) as usize].each_ref().map(|word| word.load(Acquire));
        if words.iter().any(|word| word >> 60 != (number / RING + 1) % 16) {
            return None;
        }
        served.fetch_add(1, Release);
        let ([to, from], [high, low]) =
            (words.map(|word| word << 16 >> 16), words.map(|word| word << 4 >> 52));
        Some([to, from, high << 12 | low])
    }

    #[test]
    fn the_pieces_cover_a_copy_once_for_many_laps() {
        let (board, mut orders, to) = (board(), Orders::default(), (1 << 48) - 2 * LONGEST_COPY);
        for len in [1, 17, PIECE, PIECE + 1, 300_000, LONGEST_COPY - 1, LONGEST_COPY].repeat(200) {
            let ticket = orders.place(&board, to, 64, len, Scope::System).unwrap();
            assert!(!orders.is_done(&board, ticket));
            let mut pieces: Vec<_> = (0..WORKERS).filter_map(|worker| serve(&board, worker)).collect();
            pieces.sort();
            let covered = pieces.iter().fold(0, |covered, &[piece_to, from, len]| {
                assert_eq!([piece_to, from], [to + covered, 64 + covered]);
                covered + len
            });
            assert!(covered == len && orders.is_done(&board, ticket));
        }
    }

    #[test]
    fn a_slow_worker_keeps_its_order_from_being_overwritten() {
        let (board, mut orders) = (board(), Orders::default());
        let tickets: Vec<_> = std::iter::from_fn(|| orders.place(&board, 16, 32, 8, Scope::OwnGpu)).collect();
        assert_eq!(tickets.len() as u64, RING);
        (1..WORKERS).for_each(|worker| while serve(&board, worker).is_some() {});
        assert!(
            orders.place(&board, 16, 32, 8, Scope::OwnGpu).is_none() && !orders.is_done(&board, tickets[1])
        );
        serve(&board, 0);
        assert!(
            orders.place(&board, 16, 32, 8, Scope::OwnGpu).is_some() && orders.is_done(&board, tickets[1])
        );
    }

    #[test]
    fn the_kernel_is_launched_only_once_it_has_left_orders_behind() {
        let (board, mut orders) = (board(), Orders::default());
        assert_eq!(orders.next_launch(&board), None);
        orders.place(&board, 16, 32, 8, Scope::OwnGpu);
        assert_eq!([orders.next_launch(&board), orders.next_launch(&board)], [Some(1), None]);
        board.ended_launch.store(1, Release);
        assert_eq!(orders.next_launch(&board), Some(2));
        serve(&board, 0);
        board.ended_launch.store(2, Release);
        assert_eq!(orders.next_launch(&board), None);
    }

    #[test]
    fn an_update_carries_its_whole_number_its_effect_and_its_turn() {
        let (board, mut orders, word) = (board(), Orders::default(), (1 << 48) - 8);
        for (turn, value) in [1, u64::MAX, 1 << 60].repeat(100).into_iter().enumerate() {
            let (effect, bits) = [(Effect::Add, 3), (Effect::Store, 7)][turn % 2];
            let ticket = orders.place_update(&board, Update { word, value, effect }).unwrap();
            let [to, low, middle] = serve(&board, turn as u64 % WORKERS).unwrap();
            assert_eq!([to, middle >> 16], [word | bits, turn as u64 % 256]);
            assert!(low | (middle & 0xffff) << 48 == value && orders.is_done(&board, ticket));
        }
    }

    #[test]
    fn only_what_the_kernel_can_address_is_taken() {
        assert!(Orders::takes(16, 32, LONGEST_COPY));
        for (to, from, len) in [(8, 32, 8), (16, 1 << 48, 8), (16, 32, LONGEST_COPY + 1)] {
            assert!(!Orders::takes(to, from, len));
        }
    }
}
