//! The names of the first release still give the bytes of the first release.
#![allow(deprecated)]

use putlane_core::greeting::{Introduction, Notice};
use putlane_core::handle::Exported;
use putlane_core::lane::{Lane, LaneSet};
use putlane_core::region::{MemoryKind, Span};
use putlane_core::table::Key;
use putlane_core::window::{Ballot, Card, Disagreement, Motion, Parcel, agree};

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn handles_and_greetings_keep_their_bodies() {
    let (span, allocation) = (Span { base: 3, len: 4 }, Span { base: 5, len: 6 });
    let keys: [&[u8]; Lane::COUNT] = [&[1, 2], &[], &[], &[3]];
    let handle = Exported {
        owner: 1,
        region: Key::from_bits(2),
        kind: MemoryKind::Gpu,
        span,
        allocation,
        buffer_id: 7,
        keys,
    };
    let bytes = handle.encode(&mut [0; 256]).unwrap().to_vec();
    assert!(hex(&bytes).ends_with("00000200010203010003f56d82d2d8e6cd94"));
    assert_eq!(Exported::decode(&bytes), Ok(handle));
    let hello = Notice::Hello(Introduction { name: "a:1", ucx_address: &[5] });
    let bytes = hello.encode(&mut [0; 256]).unwrap().to_vec();
    assert_eq!(
        (hex(&bytes).as_str(), Notice::decode(&bytes)),
        ("504c677202001900020300613a31010005b604fdaafac620ea", Ok(hello))
    );
}

#[test]
fn a_groups_messages_stay_at_version_one() {
    let card = Card { rank: 0, ranks: 1, id: 7, invitation: None };
    assert_eq!((&card.encode()[..6], Card::decode(&card.encode(), 0, 1)), (&b"PLgc\x01\0"[..], Ok(card)));
    let ballots = [Motion::Barrier, Motion::Deregister(4)].map(|motion| Ballot { motion, detail: 9 });
    let bytes = Parcel::Ballot(ballots[1]).encode(&mut [0; Parcel::BYTES]).unwrap().to_vec();
    assert!(hex(&bytes).starts_with("504c677001002200000504000000000000000900000000000000"));
    assert_eq!(
        (Parcel::decode(&bytes), agree(&ballots)),
        (Ok(Parcel::Ballot(ballots[1])), Err(Disagreement::OutOfStep(1)))
    );
}

#[test]
fn the_four_lanes_keep_their_names_and_sets() {
    assert_eq!(Lane::ALL.map(Lane::name), ["cuda", "cuda-staged", "shm", "ucx"]);
    let set = LaneSet::default().with(Lane::staged(MemoryKind::Gpu, MemoryKind::Host));
    assert_eq!(Lane::ALL.map(|lane| set.has(lane)), [false, true, false, false]);
}
