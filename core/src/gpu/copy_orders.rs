//! The CPU's side of the copy kernel: it cuts copies into orders, tells when those are done, and when the kernel must
//! be launched. [`putlane_kernels::polled`] has the kernel, the layouts and the protocol.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release};

use heapless::Deque;
use putlane_kernels::polled::{
    ADDRESS_BITS, ALIGNMENT, Board, CopyOrder, MOST_UPDATES, POLLERS, RING, UPDATES, WORKERS,
};
use putlane_kernels::{Bits, Scope};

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
    /// The updates that have been written to the table, and how many of the last of them no order names yet.
    updates: u64,
    gathered: u32,
    /// For each run that may be unfinished: the number of its first update, and that of its order.
    runs: Deque<[u64; 2], { UPDATES as usize / 2 }>,
}

impl Orders {
    /// Whether a copy can be ordered at all.
    pub fn takes(to: u64, from: u64, len: u64) -> bool {
        let addresses = to | from;
        addresses.is_multiple_of(ALIGNMENT) && addresses >> ADDRESS_BITS == 0 && len <= LONGEST_COPY
    }

    /// Orders a copy that [`Self::takes`] accepts, and returns its ticket. `None` if the ring has no room yet.
    pub fn place(&mut self, board: &Board, to: u64, from: u64, len: u64, scope: Scope) -> Option<u32> {
        self.order_gathered(board);
        let piece = len.div_ceil(POLLERS).max(1).next_multiple_of(PIECE);
        let end = self.placed + len.div_ceil(piece);
        if !self.have_finished(board, end.saturating_sub(RING)) {
            return None;
        }
        for offset in (0..len).step_by(piece as usize) {
            let len = piece.min(len - offset) as u32;
            self.write(
                board,
                CopyOrder::Copy { to: to + offset, from: from + offset, len, scope }.encode(self.placed),
            );
        }
        Some(end as u32)
    }

    /// Whether an update of this word can be ordered at all.
    pub fn takes_update(word: u64) -> bool {
        word.is_multiple_of(8) && word >> ADDRESS_BITS == 0
    }

    /// Takes an update of a word on the kernel's own GPU, to be made after all earlier orders, and returns its ticket. `None`
    /// if the ring has no room yet.
    ///
    /// Those that are taken together become one order, at the next call of any other method.
    pub fn place_update(&mut self, board: &Board, Update { word, value, effect }: Update) -> Option<u32> {
        if self.gathered == MOST_UPDATES {
            self.order_gathered(board);
        }
        while let Some(&[first, order]) = self.runs.front()
            && first + UPDATES <= self.updates
        {
            self.have_finished(board, order + 1).then(|| self.runs.pop_front())?;
        }
        if !self.have_finished(board, (self.placed + 1).saturating_sub(RING)) {
            return None;
        }
        let update = CopyOrder::Update { word, value, adds: effect == Effect::Add };
        store(&board.updates[(self.updates % UPDATES) as usize], update.encode(self.placed));
        (self.updates, self.gathered) = (self.updates + 1, self.gathered + 1);
        Some((self.placed + 1) as u32)
    }

    fn order_gathered(&mut self, board: &Board) {
        let count = core::mem::take(&mut self.gathered);
        let number = self.updates - u64::from(count);
        let first = (number % UPDATES) as u32;
        match count {
            0 => {}
            // The table would cost a second trip across the bus.
            1 => self.write(board, board.updates[first as usize].each_ref().map(|word| word.load(Acquire))),
            _ => {
                let _ = self.runs.push_back([number, self.placed]);
                self.write(board, CopyOrder::Run { first, count }.encode(self.placed));
            }
        }
    }

    /// Whether a copy has finished, and with it all that were ordered before.
    pub fn is_done(&mut self, board: &Board, ticket: u32) -> bool {
        self.order_gathered(board);
        let placed_since = (self.placed as u32).wrapping_sub(ticket);
        self.have_finished(board, self.placed.saturating_sub(placed_since.into()))
    }

    /// Whether every copy has finished.
    pub fn is_idle(&mut self, board: &Board) -> bool {
        self.order_gathered(board);
        self.have_finished(board, self.placed)
    }

    /// Takes back every order that no worker has fetched. None may be placed afterwards.
    pub fn withdraw(&mut self, board: &Board) {
        self.gathered = 0;
        for number in self.finished..self.placed {
            // Zeroes would be an order in every sixteenth lap.
            let of_next_lap = CopyOrder::Run { first: 0, count: 0 }.encode(number + RING);
            store(&board.orders[(number % RING) as usize], of_next_lap);
        }
    }

    /// The number of a launch that is due because orders wait and the kernel has left. It then counts as made.
    pub fn next_launch(&mut self, board: &Board) -> Option<u64> {
        self.order_gathered(board);
        if board.ended_launch.load(Acquire) != self.launches || self.is_idle(board) {
            return None;
        }
        self.launches += 1;
        Some(self.launches)
    }

    fn write(&mut self, board: &Board, words: Bits) {
        store(&board.orders[(self.placed % RING) as usize], words);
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

fn store(places: &[AtomicU64; 2], words: Bits) {
    places.iter().zip(words).for_each(|(place, word)| place.store(word, Release));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn board() -> Board {
        let word = |_| AtomicU64::new(0);
        Board {
            orders: core::array::from_fn(|_| core::array::from_fn(word)),
            updates: core::array::from_fn(|_| core::array::from_fn(word)),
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
    fn an_update_carries_its_whole_number_and_its_effect() {
        let (board, mut orders, word) = (board(), Orders::default(), (1 << 48) - 8);
        for (turn, value) in [1, u64::MAX, 1 << 60].repeat(100).into_iter().enumerate() {
            let (effect, adds) = [(Effect::Add, true), (Effect::Store, false)][turn % 2];
            let ticket = orders.place_update(&board, Update { word, value, effect }).unwrap();
            assert!(!orders.is_done(&board, ticket));
            let order = serve(&board, turn as u64 % WORKERS);
            assert_eq!(order, Some(CopyOrder::Update { word, value, adds }));
            assert!(orders.is_done(&board, ticket));
        }
    }

    #[test]
    fn updates_that_come_together_share_an_order_and_keep_their_place_in_the_table() {
        let (board, mut orders, update) =
            (board(), Orders::default(), Update { word: 8, value: 1, effect: Effect::Add });
        let tickets = Vec::from_iter(std::iter::from_fn(|| orders.place_update(&board, update)));
        assert_eq!((tickets.len() as u64, tickets[MOST_UPDATES as usize - 1]), (UPDATES, tickets[0]));
        assert_eq!(serve(&board, 0), Some(CopyOrder::Run { first: 0, count: MOST_UPDATES }));
        assert!(
            orders.is_done(&board, tickets[0]) && !orders.is_done(&board, tickets[MOST_UPDATES as usize])
        );
        assert_eq!(std::iter::from_fn(|| orders.place_update(&board, update)).count(), MOST_UPDATES as usize);
    }

    #[test]
    fn a_kernel_that_begins_late_finds_no_order_that_was_withdrawn() {
        let (board, mut orders) = (board(), Orders::default());
        orders.place(&board, 16, 32, LONGEST_COPY, Scope::OwnGpu).unwrap();
        assert!(serve(&board, 0).is_some());
        orders.withdraw(&board);
        assert!((0..WORKERS).all(|worker| serve(&board, worker).is_none()));
    }

    #[test]
    fn only_what_the_kernel_can_address_is_taken() {
        assert!(Orders::takes(16, 32, LONGEST_COPY));
        for (to, from, len) in [(8, 32, 8), (16, 1 << 48, 8), (16, 32, LONGEST_COPY + 1)] {
            assert!(!Orders::takes(to, from, len));
        }
    }
}
