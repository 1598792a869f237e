//! How a call is run: in one shot or two, through which mailboxes, and on how many threads.
//!
//! The limits here are where one way overtook the other on an H100.

use putlane_kernels::Grid;
use putlane_kernels::collective::{
    CHUNK_BYTES, Element, LONGEST_PART, OWN, Operation, Parts, Reduction, Seat, WARP, Work, most_threads,
};

use super::call::{Call, Collective};
use super::layout::{Layout, MailboxSet};
use crate::memory::region::MemoryKind;

/// The most blocks of a launch.
pub const MAX_BLOCKS: u32 = Layout::BLOCKS;

/// The most blocks that a rank may launch, given its caller's limit and, if ranks may share its GPU, that one's SMs.
///
/// Ranks whose blocks fill a GPU would wait for ever for one that finds no room. Half is left for another group's.
pub fn max_blocks(limit: u32, shared_multiprocessors: Option<u32>, ranks: u32) -> u32 {
    shared_multiprocessors.map_or(limit, |all| limit.min(all / 2 / ranks)).clamp(1, MAX_BLOCKS)
}

/// What the ranks have agreed on, and this one's place among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Team {
    pub seat: Seat,
    /// Where the mailboxes lie.
    pub medium: MemoryKind,
    /// From 1 to [`MAX_BLOCKS`].
    pub max_blocks: u32,
}

/// One launch of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub work: Work,
    /// The mailboxes of the second shot. The first always has [`MailboxSet::First`].
    pub sharing: MailboxSet,
}

impl Team {
    /// The launches that make up a call. Only one of over a gigabyte has several, and an empty one has none.
    pub fn launches(self, call: Call) -> impl Iterator<Item = Launch> {
        let (Self { seat, .. }, len) = (self, call.len);
        // The part, the strides of the input and the output, the first shot, and who sends in the second.
        let (part, strides, reduction, sharers) = match call.collective {
            // Among one rank, each collective is a copy.
            _ if seat.ranks == 1 => (len, [0, 0], None, OWN),
            Collective::AllReduce(reduction) if self.suits_one_shot(len) => (len, [0, 0], Some(reduction), 0),
            Collective::AllReduce(reduction) => {
                // No element may straddle two parts, and each part is to be as well aligned as the first.
                let part = len.div_ceil(seat.ranks.into()).next_multiple_of(16);
                (part, [part, part], Some(reduction), u8::MAX)
            }
            Collective::ReduceScatter(reduction) => (len, [len, 0], Some(reduction), 0),
            Collective::AllToAll => (len, [len, len], None, u8::MAX),
            Collective::AllGather => (len, [0, len], None, u8::MAX),
            Collective::Broadcast { root } if root == seat.rank => (len, [0, 0], None, OWN),
            Collective::Broadcast { root } => (len, [0, 0], None, 1 << seat.peer_of(root)),
        };
        let (mut lengths, deals) = (call.lengths(seat.ranks), call.collective == Collective::AllToAll);
        let sharing = if deals { MailboxSet::Second } else { self.sharing(part) };
        // A root that is in place has nothing to write, and its buffer may be read-only.
        if sharers == OWN && call.input == call.output {
            lengths[1] = 0;
        }
        (0..part).step_by(LONGEST_PART as usize).map(move |done| {
            let part_len = (part - done).min(LONGEST_PART.into()) as u32;
            let parts = |base: u64, side: usize| {
                Parts::new(
                    base.wrapping_add(done),
                    lengths[side].saturating_sub(done),
                    strides[side],
                    seat.ranks,
                )
            };
            let grid = self.grid(part_len, call.collective);
            let work = Work {
                grid,
                part_len,
                reduces: reduction.is_some(),
                reduction: reduction.unwrap_or(Reduction { element: Element::U8, operation: Operation::Sum }),
                sharers,
                deals,
                eager_polls: self.eager_polls(part_len, grid),
                seat,
                input: parts(call.input, 0),
                output: parts(call.output, 1),
            };
            Launch { work, sharing }
        })
    }

    /// In one shot every rank sends everything to every peer. That saves a round trip, and between two ranks costs only
    /// arithmetic.
    fn suits_one_shot(self, len: u64) -> bool {
        let most_sent = match (self.medium, self.seat.ranks) {
            (MemoryKind::Host, 2) => 256 << 10,
            (MemoryKind::Host, _) => 32 << 10,
            (MemoryKind::Gpu, 2) => 128 << 10,
            (MemoryKind::Gpu, _) => 384 << 10,
        };
        len <= most_sent / u64::from(self.seat.ranks - 1)
    }

    /// One copy for all readers saves the bus, but readers that poll the same line hold each other up.
    fn sharing(self, part: u64) -> MailboxSet {
        let copies = u64::from(self.seat.ranks - 1);
        let is_worth_it = self.medium == MemoryKind::Host && copies > 1 && part >= (256 << 10) / copies;
        if is_worth_it { MailboxSet::Common } else { MailboxSet::Second }
    }

    /// A poll that fails is wasted on the link, which matters once a call's time is the link's and not a round trip's.
    fn eager_polls(self, part_len: u32, grid: Grid) -> u8 {
        match part_len.div_ceil(grid.blocks * grid.threads / WARP * CHUNK_BYTES) {
            _ if self.medium == MemoryKind::Host && self.seat.ranks == 2 && part_len > 48 << 10 => 1,
            ..=2 => 16,
            _ => 2,
        }
    }

    fn grid(self, part_len: u32, collective: Collective) -> Grid {
        let (needed, ranks) = (part_len.div_ceil(CHUNK_BYTES), self.seat.ranks);
        let (warps, least_in_block) = match self.medium {
            MemoryKind::Gpu => (needed, 4),
            MemoryKind::Host => {
                // These fill the bus, and more would only queue for it. A few more are better than a second pass.
                let enough = match collective {
                    Collective::Broadcast { .. } => 192,
                    _ if ranks == 2 => 128,
                    _ => 64,
                };
                (if needed <= enough * 3 / 2 { needed } else { enough }, 8)
            }
        };
        let blocks = warps.div_ceil(least_in_block).min(self.max_blocks);
        Grid { blocks, threads: (warps.div_ceil(blocks) * WARP).min(most_threads(ranks as usize)) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SUM: Reduction = Reduction { element: Element::U8, operation: Operation::Sum };

    fn launches(team: Team, collective: Collective, address: u64, len: u64) -> Vec<Launch> {
        team.launches(Call { collective, input: address, output: address, len }).collect()
    }

    proptest! {
        #[test]
        fn ranks_agree_whatever_their_addresses_and_stay_within_the_limits(
            ranks in 1..=8u32, max_blocks in 1..=MAX_BLOCKS, is_on_gpu: bool, which in 0..5usize, bits in 0..35u32, random: u64
        ) {
            let collectives =
                [Collective::AllReduce(SUM), Collective::ReduceScatter(SUM), Collective::AllToAll, Collective::AllGather, Collective::Broadcast { root: ranks / 2 }];
            let (medium, len) = (if is_on_gpu { MemoryKind::Gpu } else { MemoryKind::Host }, random % (1 << bits));
            let shape = |rank| {
                let team = Team { seat: Seat { rank, ranks }, medium, max_blocks };
                let launches = launches(team, collectives[which], 4096 + u64::from(rank), len).into_iter();
                Vec::from_iter(launches.map(|Launch { work, sharing }| (work.grid, work.part_len, work.reduces, work.sharers != 0, sharing)))
            };
            let first = shape(0);
            prop_assert!((1..ranks).all(|rank| shape(rank) == first));
            let covered: u64 = first.iter().map(|launch| u64::from(launch.1)).sum();
            let is_divided = first.iter().any(|launch| launch.2 && launch.3);
            let is_whole = if is_divided { covered * u64::from(ranks) >= len } else { covered == len };
            prop_assert!(is_whole);
            for (Grid { blocks, threads }, part_len, .., sharing) in first {
                prop_assert!((1..=max_blocks).contains(&blocks) && part_len <= LONGEST_PART);
                prop_assert!((WARP..=most_threads(ranks as usize)).contains(&threads) && threads % WARP == 0);
                prop_assert!(sharing == MailboxSet::Second || !is_on_gpu);
            }
        }
    }

    #[test]
    fn a_root_in_place_writes_nothing() {
        let team = Team { seat: Seat { rank: 1, ranks: 8 }, medium: MemoryKind::Gpu, max_blocks: MAX_BLOCKS };
        let output = |root| launches(team, Collective::Broadcast { root }, 4096, 100)[0].work.output;
        assert_eq!([1, 0, 7].map(output), [0, 100, 100].map(|len| Parts::new(4096, len, 0, 8)));
    }

    #[test]
    fn ranks_on_one_gpu_leave_each_other_room() {
        let cases = [(64, None, 8), (2, None, 2), (16, Some(132), 4), (16, Some(24), 4), (16, Some(8), 8)];
        assert_eq!(cases.map(|(limit, shared, ranks)| max_blocks(limit, shared, ranks)), [16, 2, 16, 3, 1]);
    }

    #[test]
    fn an_all_reduce_takes_two_shots_sooner_among_more_ranks() {
        let has_two = |ranks, len| {
            let team =
                Team { seat: Seat { rank: 0, ranks }, medium: MemoryKind::Host, max_blocks: MAX_BLOCKS };
            launches(team, Collective::AllReduce(SUM), 0, len)[0].work.sharers != 0
        };
        assert_eq!([2, 4, 8].map(|ranks| has_two(ranks, 8 << 10)), [false, false, true]);
        assert_eq!([2, 4, 8].map(|ranks| has_two(ranks, 64 << 10)), [false, true, true]);
        assert!(has_two(2, 1 << 20));
    }
}
