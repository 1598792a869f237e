//! The collectives' kernel on 1 to 8 ranks at once, whose launches take their steps in a seeded order.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use putlane_core::collective::{
    Call, Collective, Element, Layout, MailboxSet, Operation, Reduction, Seat, Team,
};
use putlane_core::memory::region::MemoryKind;
use putlane_kernels::collective::{Control, Exchange, PEER_LOST, RELEASED};
use putlane_kernels::gate::{Gate, GateWords};
use putlane_tests::collectives::{assert_reduced, reductions};

use super::Recorder;
use crate::launch::{Launch, Progress};

/// Around each buffer, which no call may touch.
const GUARD: usize = 48;
const SUM: Reduction = Reduction { element: Element::U8, operation: Operation::Sum };

struct Rank {
    team: Team,
    state: u64,
    control: u64,
    gate: Gate,
    queue: VecDeque<Launch>,
}

struct Machine {
    memory: Recorder,
    parts: Vec<u64>,
    ranks: Vec<Rank>,
    rng: Rng,
}

/// One rank's buffers for a call. They lie in one allocation, of which `before` is a copy.
struct Buffers {
    base: u64,
    before: Vec<u8>,
    call: Call,
}

fn bytes<'a>(address: u64, len: usize) -> &'a mut [u8] {
    // SAFETY: the recorder's addresses are the CPU's, and each slice is dropped before a launch takes another step.
    unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) }
}

impl Rank {
    fn control(&self) -> &Control {
        // SAFETY: zeroes are a valid `Control`, whose words are atomic, and the memory lives as long as the machine.
        unsafe { &*(self.control as *const Control) }
    }
}

impl Machine {
    fn new(seed: u64, ranks: u32, medium: MemoryKind, max_blocks: u32) -> Self {
        let (memory, layout) = (Recorder::unwatched(), Layout(Seat { rank: 0, ranks }));
        let parts = (0..ranks).map(|_| memory.in_host(layout.window_len(medium) as usize)).collect();
        let rank = |rank| Rank {
            team: Team { seat: Seat { rank, ranks }, medium, max_blocks },
            state: memory.on_gpu(layout.state_len() as usize),
            control: memory.in_host(size_of::<Control>()),
            gate: Gate::OPEN,
            queue: VecDeque::new(),
        };
        Self { ranks: (0..ranks).map(rank).collect(), memory, parts, rng: Rng::with_seed(seed) }
    }

    /// Each rank chooses its own alignment, and whether it works in place.
    fn queue(&mut self, rank: usize, collective: Collective, len: usize) -> Buffers {
        let (&mut Rank { team, ref state, ref control, gate, ref mut queue }, rng) =
            (&mut self.ranks[rank], &mut self.rng);
        let mut call = Call { collective, input: 0, output: 0, len: len as u64 };
        let room = (call.size(team.seat.ranks) as usize + GUARD).next_multiple_of(16);
        let base = self.memory.on_gpu(2 * room + GUARD);
        rng.fill(bytes(base, 2 * room + GUARD));
        [call.input, call.output] =
            [16, 16 + room as u64].map(|at| base + at + [0, 0, 4, rng.u64(..16)][rng.usize(..4)]);
        match collective {
            _ if rng.bool() => {}
            Collective::ReduceScatter(_) => call.output = call.input + (rank * len) as u64,
            Collective::AllGather => call.input = call.output + (rank * len) as u64,
            _ => call.output = call.input,
        }
        for launch in team.launches(call) {
            let layout = Layout(team.seat);
            macro_rules! with_peers {
                ($peers:literal) => {{
                    let [reducing, sharing] = [MailboxSet::First, launch.sharing]
                        .map(|set| layout.mailboxes(set, &self.parts, *state));
                    let (work, control, spoiled) = (launch.work, *control, *state + layout.spoiled());
                    self.memory.launch(
                        Exchange::<$peers> { work, reducing, sharing, control, spoiled, gate },
                        rng.u64(..1 << 20),
                    )
                }};
            }
            queue.push_back(match team.seat.ranks {
                ..=2 => with_peers!(1),
                3..=4 => with_peers!(3),
                _ => with_peers!(7),
            });
        }
        Buffers { base, before: bytes(base, 2 * room + GUARD).into(), call }
    }

    fn queue_on_all(&mut self, collective: Collective, len: usize) -> Vec<Buffers> {
        (0..self.ranks.len()).map(|rank| self.queue(rank, collective, len)).collect()
    }

    /// Gives a random rank a burst of steps, so that some run as far ahead as they can. False once none has work.
    fn advance(&mut self) -> bool {
        let busy = Vec::from_iter(self.ranks.iter_mut().filter(|rank| !rank.queue.is_empty()));
        let Some(rank) = self.rng.choice(busy) else { return false };
        for _ in 0..1 << self.rng.u32(..6) {
            match rank.queue.front_mut().map(Launch::step) {
                Some(Progress::Running) => {}
                Some(Progress::Ended) => drop(rank.queue.pop_front()),
                fault => assert_eq!(fault, None),
            }
        }
        true
    }

    #[track_caller]
    fn run_until(&mut self, is_over: impl Fn(&Self) -> bool) {
        assert!(
            (0..1_000_000).any(|_| is_over(self) || !self.advance()) && is_over(self),
            "the kernels hang"
        );
    }

    #[track_caller]
    fn finish(&mut self) {
        self.run_until(|machine| machine.ranks.iter().all(|rank| rank.queue.is_empty()));
    }
}

/// Every output must be right and have the same bits, and nothing else may have changed.
#[track_caller]
fn check(all: &[Buffers]) {
    let (Call { collective, len, .. }, ranks) = (all[0].call, all.len() as u32);
    let [input_len, output_len] = all[0].call.lengths(ranks).map(|len| len as usize);
    let inputs = Vec::from_iter(
        all.iter().map(|rank| &rank.before[(rank.call.input - rank.base) as usize..][..input_len]),
    );
    for (rank, Buffers { base, before, call }) in all.iter().enumerate() {
        let (output, mut expected) = (&*bytes(call.output, output_len), before.clone());
        match collective {
            Collective::AllReduce(_) if rank > 0 => assert!(output == bytes(all[0].call.output, output_len)),
            Collective::AllReduce(reduction) => assert_reduced(reduction, &inputs, output),
            Collective::ReduceScatter(reduction) => assert_reduced(
                reduction,
                &Vec::from_iter(inputs.iter().map(|input| &input[rank * len as usize..])),
                output,
            ),
            Collective::AllToAll => {
                let parts = inputs.iter().map(|input| &input[rank * len as usize..][..len as usize]);
                assert!(output == Vec::from_iter(parts).concat(), "{call:?}");
            }
            Collective::AllGather => assert!(output == inputs.concat(), "{call:?}"),
            Collective::Broadcast { root } => assert!(output == inputs[root as usize], "{call:?}"),
        }
        expected[(call.output - base) as usize..][..output_len].copy_from_slice(output);
        assert!(bytes(*base, before.len()) == expected, "{call:?} wrote outside its output");
    }
}

/// A warp's epoch wraps after 8 turns, which the first warps take many times over, and later ones at other rates.
#[test]
fn seeded_calls_are_exact_with_the_ranks_out_of_step() {
    let (every, seeds) =
        (Vec::from_iter(reductions()), std::env::var("SCENARIOS").map_or(16, |count| count.parse().unwrap()));
    for seed in 0..seeds {
        let (ranks, medium) = (1 + seed as u32 % 8, [MemoryKind::Host, MemoryKind::Gpu][seed as usize % 2]);
        let mut machine = Machine::new(seed, ranks, medium, 1 + seed as u32 % 3);
        let mut queue = |&reduction: &Reduction| {
            let (root, rng) = (machine.rng.u32(..ranks), &mut machine.rng);
            let kinds = [
                Collective::AllReduce(reduction),
                Collective::ReduceScatter(reduction),
                Collective::AllToAll,
                Collective::AllGather,
            ];
            let collective = kinds.get(rng.usize(..6) % 5).copied().unwrap_or(Collective::Broadcast { root });
            let most = 4 << rng.u32(..13);
            let len = rng.usize(1..=most).next_multiple_of(reduction.element.size() as usize);
            machine.queue_on_all(collective, len)
        };
        let calls = Vec::from_iter(every.iter().map(&mut queue));
        machine.finish();
        calls.iter().for_each(|call| check(call));
    }
}

#[test]
fn long_calls_pass_through_the_common_mailbox_and_in_two_shots() {
    for (ranks, medium) in
        [(2, MemoryKind::Host), (3, MemoryKind::Host), (5, MemoryKind::Host), (3, MemoryKind::Gpu)]
    {
        let mut machine = Machine::new(ranks.into(), ranks, medium, 2);
        let calls = [
            (Collective::Broadcast { root: 1 }, 140_001),
            (Collective::AllReduce(SUM), 400_003),
            (Collective::Broadcast { root: 0 }, 132_000),
            (Collective::AllGather, 131_072),
        ];
        let calls = calls.map(|(collective, len)| machine.queue_on_all(collective, len));
        machine.finish();
        calls.iter().for_each(|call| check(call));
    }
}

#[test]
fn after_a_death_at_any_moment_no_call_ends_wrongly_and_a_release_ends_them_all() {
    for seed in 0..14 {
        let mut machine = Machine::new(seed, 2 + seed as u32 % 7, MemoryKind::Host, 1);
        let calls =
            [40, 2000, 40, 40, 40, 40].map(|len| machine.queue_on_all(Collective::AllReduce(SUM), len));
        let left = machine.rng.usize(4..=calls.len());
        machine.run_until(|machine| machine.ranks[0].queue.len() <= left);
        (0..machine.rng.u32(..4)).for_each(|_| _ = machine.ranks[0].queue.front_mut().map(Launch::step));
        machine.ranks[0].queue.clear();
        machine.ranks.iter().for_each(|rank| rank.control().order.store(PEER_LOST, SeqCst));
        machine.run_until(|machine| {
            machine.ranks[1..].iter().all(|rank| rank.control().is_stuck.load(SeqCst) == 1)
        });
        for (rank, Rank { queue, .. }) in machine.ranks.iter().enumerate().skip(1) {
            for call in &calls[..calls.len() - queue.len()] {
                let inputs = Vec::from_iter(
                    call.iter().map(|rank| &rank.before[(rank.call.input - rank.base) as usize..]),
                );
                assert_reduced(SUM, &inputs, bytes(call[rank].call.output, call[rank].call.len as usize));
            }
        }
        machine.ranks.iter().for_each(|rank| rank.control().order.store(RELEASED, SeqCst));
        machine.finish();
    }
}

#[test]
fn launches_that_are_turned_back_touch_nothing_however_late_they_begin() {
    let mut machine = Machine::new(1, 3, MemoryKind::Gpu, 2);
    let gates = [(); 3].map(|()| machine.memory.in_host(size_of::<GateWords>()));
    // SAFETY: zeroes are valid words, which are atomic, and the memory lives as long as the machine.
    let words = gates.map(|address| unsafe { &*(address as *const GateWords) });
    let [turned_back, admitted] = [1, 2].map(|launch| {
        machine.ranks.iter_mut().zip(gates).for_each(|(rank, words)| {
            rank.gate = Gate { words, relay: rank.state + Layout(rank.team.seat).gate_relay(), launch }
        });
        machine.queue_on_all(Collective::AllReduce(SUM), 20_000)
    });
    let late = std::mem::take(&mut machine.ranks[2].queue);
    machine.run_until(|_| words[..2].iter().all(|words| words.have_arrived(1, 2)));
    assert!(!words[2].have_arrived(1, 1));
    words.iter().for_each(|words| words.decide(1, false));
    machine.ranks[2].queue = late;
    machine.run_until(|_| words.iter().all(|words| words.have_arrived(2, 2)));
    words.iter().for_each(|words| words.decide(2, true));
    machine.finish();
    assert!(turned_back.iter().all(|rank| bytes(rank.base, rank.before.len()) == rank.before));
    check(&admitted);
}

#[test]
fn a_rank_that_was_released_sends_nothing_more() {
    let mut machine = Machine::new(1, 2, MemoryKind::Host, 1);
    let mut first = vec![machine.queue(0, Collective::AllReduce(SUM), 100)];
    machine.queue(0, Collective::AllReduce(SUM), 100);
    machine.ranks[0].control().order.store(RELEASED, SeqCst);
    machine.finish();
    // The late rank gets the first call's packets, and not the second's in their place.
    first.push(machine.queue(1, Collective::AllReduce(SUM), 100));
    machine.finish();
    let inputs =
        Vec::from_iter(first.iter().map(|rank| &rank.before[(rank.call.input - rank.base) as usize..]));
    assert_reduced(SUM, &inputs, bytes(first[1].call.output, 100));
}

#[test]
fn a_rank_that_leaves_after_its_last_call_leaves_nobody_stuck() {
    for seed in 0..20 {
        let mut machine = Machine::new(seed, 4, MemoryKind::Host, 1);
        let call = machine.queue_on_all(Collective::AllReduce(SUM), 20_000);
        machine.run_until(|machine| machine.ranks.iter().any(|rank| rank.queue.is_empty()));
        machine.ranks.iter().for_each(|rank| rank.control().order.store(PEER_LOST, SeqCst));
        machine.finish();
        assert!(machine.ranks.iter().all(|rank| rank.control().is_stuck.load(SeqCst) == 0));
        check(&call);
    }
}
