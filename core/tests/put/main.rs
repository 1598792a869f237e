//! The put protocol as two peers on the simulated lane.

mod sim;
mod traffic;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use putlane_core::Error;
use putlane_core::put::ring::{MAX_INLINE, RingTerms};
use sim::{Completion, Pair, Shape, Slice, UNTOUCHED};
use traffic::{Group, Message};

/// Rings of a realistic size, whose counters wrap soon after the start.
fn roomy(seed: u64) -> Shape {
    let terms = RingTerms { staging_bytes: 256 << 10, first_id: u32::MAX - 100 };
    Shape { seed, terms, ring_lines: 256, pulls_allowed: usize::MAX }
}

/// Receives of one message each.
fn singles(count: usize, len: usize, completion: Completion) -> Vec<Group> {
    vec![Group { messages: vec![Message { len, offset: 0, spare: 0 }], completion }; count]
}

/// Polls until there is a value. A test that would hang fails instead.
#[track_caller]
fn eventually<T>(poll: impl FnMut() -> Option<T>) -> T {
    std::iter::repeat_with(poll).take(1_000_000).flatten().next().expect("stuck")
}

fn post(pair: &mut Pair, sinks: &[Slice]) -> u32 {
    eventually(|| pair.post(sinks, Completion::Required).unwrap())
}

/// Sends once the ready record has come, which takes calls on both sides.
fn send(pair: &mut Pair, source: Slice) -> Result<u32, Error> {
    eventually(|| {
        pair.drive_receiver();
        pair.send(source).transpose()
    })
}

fn wait_for_send(pair: &mut Pair, id: u32) {
    eventually(|| {
        pair.drive_receiver();
        pair.test_send(id).unwrap().then_some(())
    });
}

fn wait_for_receive(pair: &mut Pair, id: u32) -> Vec<usize> {
    eventually(|| pair.test_receive(id).unwrap())
}

#[test]
fn every_size_arrives_and_nothing_beside_it() {
    const SIZES: [usize; 14] =
        [0, 1, 2, 3, 8, 63, 4097, 32767, 65536, 65537, 200_000, 1 << 20, (1 << 20) + 19, (9 << 20) + 5];
    let messages = SIZES
        .into_iter()
        .flat_map(|len| [Message { len, offset: 256, spare: 0 }, Message { len, offset: 259, spare: 500 }]);
    let groups: Vec<_> =
        messages.map(|message| Group { messages: vec![message], completion: Completion::Required }).collect();
    traffic::run(roomy(0), &groups);
}

#[test]
fn tags_pick_buffers_within_the_oldest_group() {
    const ROOM: usize = 128 << 10;
    let mut pair = Pair::new(roomy(1));
    let sources: Vec<_> = (0..9).map(|tag| pair.buffer(tag * 16_001).tagged(tag)).collect();
    let sinks: Vec<_> = (0..9).map(|tag| pair.buffer(ROOM).tagged(tag)).collect();
    let sent: Vec<_> =
        sources.iter().zip(0..).map(|(&source, seed)| pair.write_pattern(source, seed)).collect();
    let group = post(&mut pair, &sinks[..8]);
    let single = post(&mut pair, &sinks[8..]);
    assert_eq!(pair.test_receive(group), Ok(None));
    for tag in [5, 0, 7, 2, 1, 6, 3, 4, 8] {
        if tag != 8 {
            assert_eq!(pair.send(sources[8]), Ok(None), "tag 8 belongs to the second receive");
        }
        let id = send(&mut pair, sources[tag]).unwrap();
        wait_for_send(&mut pair, id);
    }
    assert_eq!(wait_for_receive(&mut pair, group), [0, 1, 2, 3, 4, 5, 6, 7].map(|tag| tag * 16_001));
    assert_eq!(wait_for_receive(&mut pair, single), [8 * 16_001]);
    for (sink, bytes) in sinks.iter().zip(&sent) {
        pair.assert_holds(sink.part(0, bytes.len()), bytes);
    }
}

#[test]
fn only_the_last_request_needs_testing() {
    const LEN: usize = 70_000;
    let mut pair = Pair::new(roomy(2));
    let (from, to) = (pair.buffer(256 * LEN), pair.buffer(256 * LEN));
    let slices = |buffer: Slice| (0..256).map(move |index| buffer.part(index * LEN, LEN).tagged(index % 8));
    let sent = pair.write_pattern(from, 1);
    let sinks: Vec<_> = slices(to).collect();
    let receives: Vec<_> = sinks.chunks(8).map(|group| post(&mut pair, group)).collect();
    let sends: Vec<_> = slices(from).map(|source| send(&mut pair, source).unwrap()).collect();
    for id in sends.into_iter().rev() {
        wait_for_send(&mut pair, id);
    }
    for id in receives.into_iter().rev() {
        assert_eq!(wait_for_receive(&mut pair, id), [LEN; 8]);
    }
    pair.assert_holds(to, &sent);
}

#[test]
fn thousands_of_messages_keep_their_order() {
    traffic::run(roomy(3), &singles(1500, 512, Completion::Required));
}

#[test]
fn optional_completions_lose_nothing() {
    traffic::run(roomy(4), &singles(500, 512, Completion::Optional));
}

/// The traffic frees each source once its send is done, and stops calling the sender after the last.
#[test]
fn a_finished_send_needs_neither_its_source_nor_more_calls() {
    traffic::run(roomy(5), &singles(40, 100_000, Completion::Required));
    traffic::run(roomy(5), &singles(16, 60_000, Completion::Required));
}

#[test]
fn messages_take_every_route() {
    let groups = singles(1000, MAX_INLINE, Completion::Required);
    // With the first seed the receiver posts far ahead, and with the second one receive at a time.
    let [eager, lazy] = [8, 6].map(|seed| traffic::run(roomy(seed), &groups));
    for tally in [eager, lazy] {
        assert_eq!(tally.direct + tally.staged + tally.pulled + tally.inline, 1000, "{tally:?}");
    }
    assert!(
        ![eager.direct, eager.staged, eager.pulled, eager.inline, eager.flushes].contains(&0),
        "{eager:?}"
    );
    assert!((1..lazy.inline).contains(&lazy.inline_before_post), "{lazy:?}");
}

#[test]
fn messages_are_staged_from_the_first_refused_pull_on() {
    let message = Message { len: 3000, offset: 1, spare: 2 };
    let groups = vec![Group { messages: vec![message; 8], completion: Completion::Required }; 50];
    for seed in 0..24 {
        let tally = traffic::run(Shape { pulls_allowed: 3 * seed as usize, ..roomy(seed) }, &groups);
        assert_eq!(tally.refusals, 1, "{tally:?}");
    }
}

#[test]
fn an_oversized_send_fails_and_writes_nothing() {
    let mut pair = Pair::new(roomy(7));
    let (from, to) = (pair.buffer(100_001), pair.buffer(200_000));
    pair.write_pattern(from, 4);
    let id = post(&mut pair, &[to.part(0, 100_000)]);
    assert_eq!(send(&mut pair, from), Err(Error::SendTooLarge { send: 100_001, receive: 100_000 }));
    for _ in 0..100 {
        assert_eq!(pair.test_receive(id), Ok(None));
    }
    pair.assert_holds(to, &vec![UNTOUCHED; to.len]);
}

#[test]
fn an_inline_message_that_does_not_suit_its_buffer_fails_and_writes_nothing() {
    for (room, tag, error) in
        [(99, 0, Error::SendTooLarge { send: 100, receive: 99 }), (100, 1, Error::OutOfOrder)]
    {
        let mut pair = Pair::new(roomy(10));
        let (from, to) = (pair.buffer(100), pair.buffer(200));
        pair.write_pattern(from, 5);
        let id = eventually(|| pair.send_inline(from).unwrap());
        eventually(|| pair.test_send(id).unwrap().then_some(()));
        assert_eq!(eventually(|| pair.take_inline(to.part(0, room).tagged(tag)).transpose()), Err(error));
        pair.assert_holds(to, &[UNTOUCHED; 200]);
    }
}

fn groups() -> impl Strategy<Value = Vec<Group>> {
    let message = || {
        let len = prop_oneof![Just(0), 1..100usize, MAX_INLINE - 8..MAX_INLINE + 8, 1..3000usize];
        (len, 0..9usize, 0..3usize).prop_map(|(len, offset, spare)| Message { len, offset, spare })
    };
    let completion = prop_oneof![Just(Completion::Required), Just(Completion::Optional)];
    let group = prop_oneof![
        prop::collection::vec(message(), 1..=8)
            .prop_map(|messages| Group { messages, completion: Completion::Required }),
        (message(), completion)
            .prop_map(|(message, completion)| Group { messages: vec![message], completion }),
    ];
    // Runs of one kind fill the window and the rings.
    prop::collection::vec((group, prop_oneof![4 => 1..3usize, 1 => 60..90usize]), 1..10)
        .prop_map(|runs| runs.into_iter().flat_map(|(group, count)| vec![group; count]).collect())
}

fn shapes() -> impl Strategy<Value = Shape> {
    let first_id = prop_oneof![any::<u32>(), u32::MAX - 70..=u32::MAX, Just(0)];
    let pulls = prop_oneof![Just(usize::MAX), 0..40usize];
    (any::<u64>(), 8..14u32, first_id, 4..9u32, pulls).prop_map(|(seed, staging, first_id, lines, pulls)| {
        Shape {
            seed,
            terms: RingTerms { staging_bytes: 1 << staging, first_id },
            ring_lines: 1 << lines,
            pulls_allowed: pulls,
        }
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_message_arrives_whole_and_nothing_sticks(shape in shapes(), groups in groups()) {
        traffic::run(shape, &groups);
    }
}
