//! Whole groups on a simulated network and a virtual clock.
//!
//! A rank gets progress only when its last progress asked for it or a message has arrived, as its thread does. So a
//! lost wake-up is a hang here.

mod joining;
mod network;

use fastrand::Rng;
use network::{LOST, View, World, buffer};
use putlane_core::Error;
use putlane_core::base::table::TableKey;
use putlane_core::base::time::{Duration, Instant};
use putlane_core::group::rma::{
    Addition, CLOSE_AFTER, MAX_COPIED, Need, PAUSE_AFTER, Payload, PeerRelay, Put, Receipt, RelayedPut,
    Signal,
};
use putlane_core::group::{
    CollectiveOp, Disagreement, GroupMessage, GroupProtocol, MAX_RANKS, PeerState, Vote, WindowPart, agree,
};
use putlane_core::link::liveness::LOSS_GRACE;
use putlane_core::memory::region::{MemoryKind, RegionKey, Span};

const TICK: Duration = Duration::from_micros(100);
/// Each rank puts to so many others. A window has a slot for each, and then its owner's source.
const FAN_OUT: usize = 3;
/// A slot is a signal and the data.
const SLOT: usize = 8 + LONGEST;
const LONGEST: usize = 2 * MAX_COPIED as usize;
const WINDOW: usize = FAN_OUT * SLOT + LONGEST;

/// A million relays would not fit in memory, and only those that are used are ever touched.
#[derive(Default)]
struct LazyRelay(Option<Box<PeerRelay>>);

impl AsMut<PeerRelay> for LazyRelay {
    fn as_mut(&mut self) -> &mut PeerRelay {
        self.0.get_or_insert_default()
    }
}

struct Rank {
    group: GroupProtocol<Vec<PeerState<LazyRelay>>>,
    need: Need,
    /// When it stopped, and the member that it blames with its error, if it failed.
    end: Option<(Instant, Option<(usize, Error)>)>,
}

struct Job {
    ranks: Vec<Rank>,
    world: World,
    rng: Rng,
}

impl Job {
    fn join(seed: u64, size: usize) -> Self {
        let (mut world, mut rng) = (World::new(seed, size), Rng::with_seed(seed));
        world.now = joining::join(&mut rng, size, world.now);
        let members = || (0..size).map(|_| PeerState::new(LazyRelay::default())).collect();
        let ranks = (0..size).map(|rank| Rank {
            group: GroupProtocol::new(rank, members()),
            need: Need::Now,
            end: None,
        });
        Self { ranks: ranks.collect(), world, rng }
    }

    /// Makes a call as one rank.
    fn call<T>(
        &mut self,
        rank: usize,
        call: impl FnOnce(&mut GroupProtocol<Vec<PeerState<LazyRelay>>>, &mut View) -> T,
    ) -> T {
        self.ranks[rank].need = Need::Now;
        call(&mut self.ranks[rank].group, &mut View { world: &mut self.world, rank })
    }

    fn tick(&mut self) {
        self.world.now = self.world.now + TICK;
        let now = self.world.now;
        for (rank, state) in self.ranks.iter_mut().enumerate().filter(|(_, state)| state.end.is_none()) {
            self.world.deliver(rank, |sender| {
                state.group.note_readable(sender);
                state.need = Need::Now;
            });
            if state.need <= Need::At(now) {
                match state.group.progress(&mut View { world: &mut self.world, rank }, now, &mut || ()) {
                    Ok(progress) => state.need = progress.need,
                    Err(fault) => state.end = Some((now, Some((fault.rank, fault.cause)))),
                }
            }
        }
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.world.now + time;
        while self.world.now < end {
            self.tick();
        }
    }

    /// Runs until `is_done` has once been true of each rank that has not stopped.
    #[track_caller]
    fn run_until(&mut self, mut is_done: impl FnMut(usize, &mut Rank) -> bool) {
        let (mut waiting, end): (Vec<usize>, _) =
            ((0..self.ranks.len()).collect(), self.world.now + 4 * CLOSE_AFTER);
        while !waiting.is_empty() {
            assert!(self.world.now < end, "rank {} is stuck", waiting[0]);
            self.tick();
            waiting.retain(|&rank| self.ranks[rank].end.is_none() && !is_done(rank, &mut self.ranks[rank]));
        }
    }

    /// One step of a collective call, which all ranks must judge alike. Returns the votes and the verdict.
    fn vote(&mut self, ours: impl Fn(usize) -> Vote) -> (Vec<Vote>, Result<(), Disagreement>) {
        let expected: Vec<Vote> = (0..self.ranks.len()).map(ours).collect();
        for (rank, vote) in expected.iter().enumerate() {
            self.call(rank, |group, view| group.vote(view, vote.op, |_| vote.detail)).unwrap();
        }
        self.run_until(|_, rank| {
            rank.group
                .take_votes()
                .unwrap()
                .map(|votes| assert!(votes.eq(expected.iter().copied())))
                .is_some()
        });
        self.assert_nobody_has_failed();
        let verdict = agree(expected.iter().map(|vote| vote.op));
        (expected, verdict)
    }

    /// Returns each rank's region.
    fn register(&mut self) -> Vec<RegionKey> {
        for node in &mut self.world.nodes {
            (node.region, *node.window.get_mut()) = (self.rng.u64(1..), vec![0; WINDOW]);
        }
        let regions: Vec<u64> = self.world.nodes.iter().map(|node| node.region).collect();
        let op = CollectiveOp::Register(Some(WindowPart { size: WINDOW as u64, kind: MemoryKind::Host }));
        let (votes, verdict) = self.vote(|rank| Vote { op, detail: regions[rank] });
        assert_eq!(verdict, Ok(()));
        votes.iter().map(|vote| RegionKey::from_bits(vote.detail)).collect()
    }

    /// Each rank puts seeded bytes, with a signal, to a few others. They must be there as soon as the ticket is done.
    fn put_round(&mut self, regions: &[RegionKey], round: u64) {
        let size = self.ranks.len();
        let steps: [usize; FAN_OUT] = std::array::from_fn(|_| self.rng.usize(1..size));
        let mut pending = Vec::new();
        for rank in 0..size {
            let bytes: Vec<u8> = std::iter::repeat_with(|| self.rng.u8(..)).take(LONGEST).collect();
            self.world.nodes[rank].window.get_mut()[FAN_OUT * SLOT..].copy_from_slice(&bytes);
            for (slot, step) in steps.into_iter().enumerate() {
                let (target, at, len) =
                    ((rank + step) % size, (slot * SLOT) as u64, self.rng.usize(..=LONGEST));
                let put = Put {
                    offset: at + 8,
                    len: len as u64,
                    signal: Some(Signal { offset: at, value: round }),
                };
                let in_place = Payload::Buffer(buffer(Span { base: (FAN_OUT * SLOT) as u64, len: put.len }));
                let payload = if put.len <= MAX_COPIED { Payload::Copied(&bytes[..len]) } else { in_place };
                let mark = self.call(rank, |group, view| {
                    assert!(
                        group.put(view, target, &in_host(regions[target], put), payload).unwrap().is_some()
                    );
                    group.mark(target)
                });
                pending.push((
                    rank,
                    target,
                    mark,
                    at as usize,
                    [&round.to_le_bytes(), &bytes[..len]].concat(),
                ));
            }
        }
        let end = self.world.now + CLOSE_AFTER / 2;
        while !pending.is_empty() {
            assert!(self.world.now < end, "a put of rank {} is stuck", pending[0].0);
            self.tick();
            pending.retain(|(rank, target, mark, at, expected)| {
                let window = self.world.nodes[*target].window.borrow();
                let has_landed = self.ranks[*rank].group.is_over(*target, *mark).unwrap();
                let is_signalled = window[*at..][..8] == expected[..8];
                assert!(!(has_landed || is_signalled) || window[*at..][..expected.len()] == expected[..]);
                !has_landed
            });
        }
    }

    /// It exits, with or without a word.
    fn stop(&mut self, rank: usize) {
        self.world.hang_up(rank);
        self.ranks[rank].end = Some((self.world.now, None));
    }

    #[track_caller]
    fn assert_nobody_has_failed(&self) {
        assert_eq!(self.ranks.iter().find_map(|rank| rank.end?.1), None);
    }

    /// Once the silence is long enough, nobody polls, no receive is open and nothing more is said.
    fn assert_it_falls_asleep(&mut self) {
        self.run_for(CLOSE_AFTER + 4 * PAUSE_AFTER);
        let messages = self.world.messages_sent;
        assert!(self.ranks.iter().all(|rank| rank.need == Need::Never));
        self.run_for(4 * PAUSE_AFTER);
        assert_eq!((self.world.open_receives(), self.world.messages_sent), (0, messages));
        self.assert_nobody_has_failed();
    }
}

fn in_host(region: RegionKey, put: Put) -> RelayedPut {
    RelayedPut { region, kind: MemoryKind::Host, put, addition: None }
}

const BARRIER: Vote = Vote { op: CollectiveOp::Barrier, detail: 0 };

#[test]
fn a_group_of_1024_joins_registers_puts_loses_a_rank_and_ends() {
    let mut job = Job::join(1, MAX_RANKS);
    assert_eq!(job.vote(|_| BARRIER).1, Ok(()));
    let regions = job.register();
    job.put_round(&regions, 1);
    job.put_round(&regions, 2);
    job.assert_it_falls_asleep();

    // The others are in a barrier when it dies, and must neither end that nor wait in it for ever.
    let (dead, died_at) = (job.rng.usize(..MAX_RANKS), job.world.now);
    job.stop(dead);
    for rank in (0..MAX_RANKS).filter(|&rank| rank != dead) {
        job.call(rank, |group, view| group.vote(view, BARRIER.op, |_| 0)).unwrap();
    }
    job.run_until(|_, rank| {
        assert!(rank.group.take_votes().unwrap().is_none());
        false
    });
    for (_, survivor) in job.ranks.iter().enumerate().filter(|&(rank, _)| rank != dead) {
        let (ended_at, blame) = survivor.end.unwrap();
        assert_eq!((blame, survivor.group.missing_voter()), (Some((dead, LOST)), Some(dead)));
        assert!((LOSS_GRACE..LOSS_GRACE + PAUSE_AFTER).contains(&(ended_at - died_at)));
    }
}

#[test]
fn puts_land_after_a_silence_of_any_length() {
    for seed in 0..20 {
        let mut job = Job::join(seed, 12);
        let regions = job.register();
        for round in 1..=12 {
            // The next put then races with the pause or the close that this silence brings.
            let edge = *job.rng.choice(&[Duration::ZERO, PAUSE_AFTER, CLOSE_AFTER]).unwrap();
            let silence = (edge + TICK * job.rng.u32(..20)).saturating_sub(TICK * 15);
            job.run_for(silence);
            job.put_round(&regions, round);
        }
        job.assert_it_falls_asleep();
    }
}

#[test]
fn many_ranks_add_to_one_word_behind_their_data_and_then_get_all_of_it() {
    const SIZE: usize = 65;
    const SOURCE: usize = FAN_OUT * SLOT;
    for seed in 0..10 {
        let mut job = Job::join(seed, SIZE);
        let region = job.register()[0];
        // Rank 0 has the sum in its first word, and then a word for each other rank. Each adds a bit of its own.
        for rank in 1..SIZE {
            job.world.nodes[rank].window.get_mut()[SOURCE] = rank as u8;
            let put = Put { offset: 8 * rank as u64, len: 8, signal: None };
            let data = Payload::Buffer(buffer(Span { base: SOURCE as u64, len: 8 }));
            let addition = Some(Addition { region, signal: Signal { offset: 0, value: 1 << (rank - 1) } });
            job.call(rank, |group, view| {
                group.put(view, 0, &RelayedPut { addition, ..in_host(region, put) }, data)
            })
            .unwrap()
            .unwrap();
        }
        let end = job.world.now + CLOSE_AFTER;
        while job.world.nodes[0].word(0) != u64::MAX {
            assert!(job.world.now < end);
            job.tick();
            let owner = &job.world.nodes[0];
            assert!(
                (1..SIZE)
                    .all(|rank| owner.word(0) >> (rank - 1) & 1 == 0 || owner.word(8 * rank) == rank as u64)
            );
        }
        let wanted = Span { base: 0, len: 8 * SIZE as u64 };
        let get = |rank| {
            job.call(rank, |group, view| group.get(view, 0, region, wanted, buffer(wanted))).unwrap().unwrap()
        };
        let receipts: Vec<_> = (1..SIZE).map(get).collect();
        job.run_until(|rank, state| rank == 0 || state.group.is_over(0, receipts[rank - 1]).unwrap());
        let held = |node: &network::Node| node.window.borrow()[..8 * SIZE].to_vec();
        assert!(job.world.nodes.iter().all(|node| held(node) == held(&job.world.nodes[0])));
        job.assert_it_falls_asleep();
    }
}

#[test]
fn the_additions_behind_many_puts_do_not_wait_for_each_other() {
    const PUTS: u64 = 16;
    const SOURCE: usize = FAN_OUT * SLOT;
    let mut job = Job::join(1, 8);
    let region = job.register()[0];
    job.world.addition_time = Duration::from_millis(50);
    job.world.nodes[1].window.get_mut()[SOURCE] = 1;
    for number in 1..=PUTS {
        let put = in_host(region, Put { offset: 8 * number, len: 8, signal: None });
        let put =
            RelayedPut { addition: Some(Addition { region, signal: Signal { offset: 0, value: 1 } }), ..put };
        let data = Payload::Buffer(buffer(Span { base: SOURCE as u64, len: 8 }));
        job.call(1, |group, view| group.put(view, 0, &put, data)).unwrap().unwrap();
    }
    let end = job.world.now + job.world.addition_time;
    while job.world.nodes[0].word(0) < PUTS {
        assert!(job.world.now < end, "only {} have begun", job.world.nodes[0].word(0));
        job.tick();
        let target = &job.world.nodes[0];
        assert!((1..=target.word(0)).all(|number| target.word(8 * number as usize) == 1));
    }
}

#[test]
fn short_puts_between_gpus_share_a_message_and_are_counted_only_behind_their_data() {
    const PUTS: u64 = 100;
    const SOURCE: usize = FAN_OUT * SLOT;
    for seed in 0..10 {
        let mut job = Job::join(seed, 8);
        let (region, len) = (job.register()[0], job.rng.u64(1..80));
        job.world.gpu_time = Some(TICK * job.rng.u32(..4));
        // Two origins share the target's few copies. Each has a word of its own to count in, and a part of the window.
        let place = |origin: u64, number: u64| 16 + ((origin - 1) * PUTS + number) * len;
        let sources = [1, 2].map(|origin| {
            job.rng.fill(&mut job.world.nodes[origin].window.get_mut()[SOURCE..]);
            job.world.nodes[origin].window.borrow()[SOURCE..].to_vec()
        });
        let (mut queued, end) = ([0; 2], job.world.now + CLOSE_AFTER);
        while [0, 8].iter().any(|&word| job.world.nodes[0].word(word) < PUTS) {
            assert!(job.world.now < end);
            for (index, number) in queued.iter_mut().enumerate() {
                let addition =
                    Some(Addition { region, signal: Signal { offset: 8 * index as u64, value: 1 } });
                let mut offer = |number| {
                    let put = Put { offset: place(index as u64 + 1, number), len, signal: None };
                    let put = RelayedPut { region, kind: MemoryKind::Gpu, put, addition };
                    let data = Payload::Buffer(buffer(Span { base: SOURCE as u64 + number * len, len }));
                    job.call(index + 1, |group, view| group.put(view, 0, &put, data)).unwrap().is_some()
                };
                *number += (*number..PUTS).take_while(|&number| offer(number)).count() as u64;
            }
            job.tick();
            for (index, source) in sources.iter().enumerate() {
                let (target, first) = (&job.world.nodes[0], place(index as u64 + 1, 0) as usize);
                let counted = (target.word(8 * index) * len) as usize;
                assert_eq!(target.window.borrow()[first..][..counted], source[..counted]);
            }
        }
        assert!(job.world.data_messages_sent <= 2 * 2, "{}", job.world.data_messages_sent);
        job.assert_it_falls_asleep();
    }
}

#[test]
fn additions_to_one_word_that_follow_each_other_become_one() {
    let mut job = Job::join(1, 8);
    let region = job.register()[0];
    let receipts = [(0, 1), (0, 2), (8, 4), (0, 8), (0, 16)].map(|(offset, value)| {
        let addition = Some(Addition { region, signal: Signal { offset, value } });
        let put = RelayedPut { addition, ..in_host(region, Put { offset: 0, len: 0, signal: None }) };
        job.call(1, |group, view| group.put(view, 0, &put, Payload::Copied(&[]))).unwrap().unwrap()
    });
    assert_eq!(receipts, [1, 1, 2, 3, 3].map(Receipt::Sent));
    job.run_for(PAUSE_AFTER);
    assert_eq!([0, 8].map(|offset| job.world.nodes[0].word(offset)), [27, 4]);
}

#[test]
fn only_the_ranks_that_ask_become_importers() {
    let mut job = Job::join(2, 64);
    let regions = job.register();
    let mut ask = |rank, region| {
        job.call(rank, |group, view| group.request(view, 0, GroupMessage::ImportRequest(region)))
    };
    assert_eq!([ask(5, regions[0]), ask(9, RegionKey::from_bits(!regions[0].to_bits()))], [Ok(1); 2]);
    job.run_until(|rank, state| ![5, 9].contains(&rank) || state.group.has_reply(0, 1).unwrap());
    assert!(job.world.nodes[0].importers.iter().eq(&[5]));
}

#[test]
fn a_rank_that_says_farewell_is_not_lost_and_ends_only_collective_calls() {
    let mut job = Job::join(3, 64);
    let regions = job.register();
    job.put_round(&regions, 1);
    job.call(7, |group, view| group.say_farewell(view)).unwrap();
    job.stop(7);
    job.run_for(2 * LOSS_GRACE);
    job.assert_nobody_has_failed();
    assert_eq!(job.call(0, |group, view| group.vote(view, BARRIER.op, |_| 0)), Err(Error::Left(7)));
    assert_eq!(job.ranks[1].group.take_votes().err(), Some(Error::Left(7)));
}

#[test]
fn a_farewell_with_a_put_still_on_its_way_is_a_failure() {
    let mut job = Job::join(4, 16);
    let regions = job.register();
    let put = Put { offset: 0, len: 1, signal: None };
    let queued =
        job.call(0, |group, view| group.put(view, 7, &in_host(regions[7], put), Payload::Copied(&[1])));
    assert!(queued.unwrap().is_some());
    job.call(7, |group, view| group.say_farewell(view)).unwrap();
    job.stop(7);
    job.run_for(PAUSE_AFTER);
    assert_eq!(job.ranks[0].end.unwrap().1, Some((7, Error::LeftEarly)));
}

#[test]
fn a_refused_registration_leaves_the_ranks_in_step() {
    let mut job = Job::join(5, 64);
    let offer = |rank| Vote {
        op: CollectiveOp::Register((rank != 40).then_some(WindowPart { size: 8, kind: MemoryKind::Host })),
        detail: 0,
    };
    assert_eq!(job.vote(offer).1, Err(Disagreement::Unable(40)));
    let regions = job.register();
    job.put_round(&regions, 1);
}

#[test]
fn a_member_that_ends_after_its_barrier_fails_nobody_who_is_still_in_it() {
    let mut job = Job::join(1, 3);
    let vote = |job: &mut Job, rank| {
        job.call(rank, |group, view| group.vote(view, CollectiveOp::Barrier, |_| 0)).unwrap()
    };
    // Rank 2 stands for one whose vote to rank 0 is being sent again.
    job.ranks[2].end = Some((job.world.now, None));
    [0, 1].into_iter().for_each(|rank| vote(&mut job, rank));
    job.ranks[1].end = Some((job.world.now, None));
    job.world.hang_up(1);
    job.run_for(4 * LOSS_GRACE);
    vote(&mut job, 2);
    job.run_until(|_, rank| rank.group.take_votes().unwrap().is_some_and(|votes| votes.count() == 3));
    assert_eq!(job.ranks[0].end, None);
    job.run_for(LOSS_GRACE);
    assert_eq!(job.ranks[0].end.unwrap().1, Some((1, LOST)));
}
