//! The put protocol as two peers on the simulated lane.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use putlane_core::put::Terms;
use putlane_tests::conformance::{CASES, End, Slice, UNTOUCHED};
use putlane_tests::pattern;
use putlane_tests::sim::{self, Shape};

#[test]
fn the_simulated_lane_conforms() {
    for (seed, (name, case)) in (0..).zip(CASES) {
        eprintln!("case: {name}");
        let terms = Terms { staging_bytes: 256 << 10, first_id: u32::MAX - 100 };
        let (mut sender, mut receiver) = sim::connect(Shape { seed, terms, ring_lines: 256 });
        std::thread::scope(|scope| {
            scope.spawn(|| case(&mut sender, true));
            case(&mut receiver, false);
        });
    }
}

#[derive(Clone, Debug)]
struct Group {
    /// The size of each message, and the room to spare in its buffer.
    messages: Vec<(usize, usize)>,
    completion_optional: bool,
}

fn groups() -> impl Strategy<Value = Vec<Group>> {
    let message = || (prop_oneof![Just(0), 1..100usize, 1..3000usize], 0..3usize);
    let group = prop_oneof![
        (prop::collection::vec(message(), 1..=8))
            .prop_map(|messages| Group { messages, completion_optional: false }),
        (message(), any::<bool>())
            .prop_map(|(m, completion_optional)| Group { messages: vec![m], completion_optional }),
    ];
    // Runs of one kind fill the window and the rings.
    prop::collection::vec((group, prop_oneof![4 => 1..3usize, 1 => 60..90usize]), 1..10)
        .prop_map(|runs| runs.into_iter().flat_map(|(group, count)| vec![group; count]).collect())
}

fn shapes() -> impl Strategy<Value = Shape> {
    let first_id = prop_oneof![any::<u32>(), u32::MAX - 70..=u32::MAX, Just(0)];
    (any::<u64>(), 8..14u32, first_id, 4..9u32).prop_map(|(seed, staging, first_id, lines)| Shape {
        seed,
        terms: Terms { staging_bytes: 1 << staging, first_id },
        ring_lines: 1 << lines,
    })
}

/// Each side is called in random bursts, and only while it has work, as NCCL calls a plugin.
fn run(shape: Shape, groups: &[Group]) {
    let (mut sender, mut receiver) = sim::connect(shape);
    let mut rng = fastrand::Rng::with_seed(shape.seed);
    let (mut unsent, mut unposted, mut expected) = (VecDeque::new(), VecDeque::new(), Vec::new());
    for group in groups {
        let (mut sources, mut sinks) = (Vec::new(), Vec::new());
        for (tag, &(len, spare)) in group.messages.iter().enumerate() {
            let (source, sink) = (sender.buffer(len).tagged(tag), receiver.buffer(len + spare).tagged(tag));
            let bytes = pattern(rng.u64(..), len);
            sender.write(source, &bytes);
            expected.push((sink, [bytes, vec![UNTOUCHED; spare]].concat()));
            sources.push(source);
            sinks.push(sink);
        }
        rng.shuffle(&mut sources);
        unsent.extend(sources);
        unposted.push_back((group, sinks));
    }
    let check = |receiver: &mut sim::SimEnd, sink: Slice| {
        assert_eq!(receiver.read(sink), expected.iter().find(|(s, _)| s.buffer == sink.buffer).unwrap().1);
    };
    let (mut sends, mut receives) = (VecDeque::new(), VecDeque::new());
    let (mut steps, mut sender_runs) = (0, false);
    while unsent.len() + unposted.len() + sends.len() + receives.len() > 0 {
        steps += 1;
        assert!(steps < 5_000_000, "stuck");
        sender_runs ^= rng.u8(..if shape.seed.is_multiple_of(2) { 2 } else { 200 }) == 0;
        match (sender_runs, rng.bool()) {
            (true, true) if !unsent.is_empty() => {
                sends.extend(
                    sender.try_send(unsent[0]).unwrap().map(|request| (request, unsent.pop_front().unwrap())),
                );
            }
            (true, false) if !sends.is_empty() && sender.test(sends[0].0).unwrap().is_some() => {
                // A copy that still read the source would now fail.
                sender.release(sends.pop_front().unwrap().1);
            }
            (false, true) if !unposted.is_empty() => {
                let request =
                    receiver.try_receive(&unposted[0].1, unposted[0].0.completion_optional).unwrap();
                receives.extend(request.map(|request| (request, unposted.pop_front().unwrap())));
            }
            (false, false) if !receives.is_empty() => {
                let Some(sizes) = receiver.test(receives[0].0).unwrap() else { continue };
                let (_, (group, sinks)) = receives.pop_front().unwrap();
                if !group.completion_optional {
                    assert_eq!(sizes, group.messages.iter().map(|&(len, _)| len).collect::<Vec<_>>());
                    sinks.into_iter().for_each(|sink| check(&mut receiver, sink));
                }
            }
            _ => {}
        }
    }
    expected.iter().for_each(|&(sink, _)| check(&mut receiver, sink));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_message_arrives_whole_and_nothing_sticks(shape in shapes(), groups in groups()) {
        run(shape, &groups);
    }
}
