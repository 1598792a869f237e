//! The CPU's side of the copy kernel: it cuts copies into orders, tells when those are done, and when the kernel must
//! be launched. [`putlane_kernels::polled`] has the kernel, the layouts and the protocol.

use core::sync::atomic::Ordering::{Acquire, Release};

use putlane_kernels::Scope;
use putlane_kernels::polled::{ADDRESS_BITS, ALIGNMENT, Board, CopyOrder, POLLERS, RING, WORKERS};

use crate::group::rma::{Effect, Update};

/// The longest copy that can be ordered.
pub const LONGEST_COPY: u64 = 4 << 20;
/// A copy is shared among workers in multiples of this. A shorter piece would be done no sooner.
const PIECE: u64 = 16 << 10;

/// The CPU's side of a [`Board`].
#[derive(Default)]
pub struct Orders {
    placed: u64,
    /// Every order before this one is known to be finished.
    finished: u64,
    launches: u64,
    /// The next update's turn.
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
        let piece = len.div_ceil(POLLERS).max(1).next_multiple_of(PIECE);
        let end = self.placed + len.div_ceil(piece);
        if !self.have_finished(board, end.saturating_sub(RING)) {
            return None;
        }
        for offset in (0..len).step_by(piece as usize) {
            let len = piece.min(len - offset) as u32;
            self.write(board, CopyOrder::Copy { to: to + offset, from: from + offset, len, scope });
        }
        Some(end as u32)
    }

    /// Whether an update of this word can be ordered at all.
    pub fn takes_update(word: u64) -> bool {
        word.is_multiple_of(8) && word >> ADDRESS_BITS == 0
    }

    /// Orders an update of a word on the kernel's own GPU, after all earlier updates, and returns its ticket. `None` if
    /// the ring has no room yet.
    pub fn place_update(&mut self, board: &Board, update: Update) -> Option<u32> {
        if !self.have_finished(board, (self.placed + 1).saturating_sub(RING)) {
            return None;
        }
        let Update { word, value, effect } = update;
        self.write(board, CopyOrder::Update { word, value, adds: effect == Effect::Add, turn: self.turn });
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

    fn write(&mut self, board: &Board, order: CopyOrder) {
        for (place, word) in board.orders[(self.placed % RING) as usize].iter().zip(order.encode(self.placed))
        {
            place.store(word, Release);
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
    use core::sync::atomic::AtomicU64;

    use super::*;

    fn board() -> Board {
        let word = |_| AtomicU64::new(0);
        Board {
            orders: core::array::from_fn(|_| core::array::from_fn(word)),
            served: core::array::from_fn(word),
            ended_launch: word(0),
        }
    }

    /// Takes a worker's next order, and reports it as served.
    fn serve(board: &Board, worker: u64) -> Option<CopyOrder> {
        let served = &board.served[worker as usize];
        let number = served.load(Acquire) * WORKERS + worker;
        let words = board.orders[(number % RING) as usize].each_ref().map(|word| word.load(Acquire));
        CopyOrder::decode(words, number).inspect(|_| _ = served.fetch_add(1, Release))
    }

    #[test]
    fn the_pieces_cover_a_copy_once_for_many_laps() {
        let (board, mut orders, to) = (board(), Orders::default(), (1 << 48) - 2 * LONGEST_COPY);
        for len in [1, 17, PIECE, PIECE + 1, 300_000, LONGEST_COPY - 1, LONGEST_COPY].repeat(200) {
            let ticket = orders.place(&board, to, 64, len, Scope::System).unwrap();
            assert!(!orders.is_done(&board, ticket));
            let piece = |order| match order {
                CopyOrder::Copy { to, from, len, scope: Scope::System } => [to, from, len.into()],
                _ => panic!("{order:?}"),
            };
            let mut pieces: Vec<_> =
                (0..WORKERS).filter_map(|worker| serve(&board, worker)).map(piece).collect();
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
            let (effect, adds) = [(Effect::Add, true), (Effect::Store, false)][turn % 2];
            let ticket = orders.place_update(&board, Update { word, value, effect }).unwrap();
            let order = serve(&board, turn as u64 % WORKERS);
            assert_eq!(order, Some(CopyOrder::Update { word, value, adds, turn: turn as u8 }));
            assert!(orders.is_done(&board, ticket));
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
