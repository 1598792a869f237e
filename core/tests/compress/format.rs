//! The coded bytes themselves. If one of these tests must change, the protocol that carries them needs a new version.

use putlane_core::compress::{Effort, InstructionSet};

use crate::Codec;
use crate::data::{KINDS, stream};

const RAW: u8 = 0;
const CONSTANT: u8 = 5;
const ENTROPY_CODED: u8 = 6;
const WITH_OFFSETS: u8 = 7;

/// One stripe with its high halves rotated, and a byte on each side. Its planes have every form between them.
fn by_the_book() -> Vec<u8> {
    // Bytes 0 and 9 are escapes from a tier of one symbol.
    let first = [&[1, 0x11, RAW][..], &(!0x201u64).to_le_bytes(), &[RAW, 0x22, 0x33]].concat();
    // Masks of alternating bits give the codes 3 and 0 in turn.
    let second = [2, 0xa1, 0xa2, 0xa3, CONSTANT, 0x55, CONSTANT, 0x44];
    // Bytes 0 and 1 have a half each, so every byte takes one bit of a state. With all digits 0, each is byte 0.
    let table = [ENTROPY_CODED, 0x88, 0, 0x88, 0];
    let third = [&table[..], &[4, 0], &0x8000u32.to_le_bytes().repeat(4), &[0; 8]].concat();
    let fourth = [WITH_OFFSETS, 0x70, CONSTANT, 0x0f];
    [&[0x14, 0xee][..], &first, &second, &third, &fourth, &[0xdd]].concat()
}

#[test]
fn a_piece_that_follows_the_description_is_read() {
    let word = |at: usize| {
        let place = at % 16 * 4 + at / 16;
        let first =
            [(0, 0x22), (9, 0x33)].iter().find(|escape| escape.0 == place).map_or(0x11, |escape| escape.1);
        [first, [0xa3, 0x44][place % 2], 0x80, 0x3f]
    };
    let raw: Vec<u8> = [0xee].into_iter().chain((0..64).flat_map(word)).chain([0xdd]).collect();
    for set in InstructionSet::all() {
        assert_eq!(Codec::new().decode(set, &by_the_book(), raw.len()), Ok(raw.clone()));
    }
}

#[test]
fn tiers_that_nest_without_end_are_refused() {
    // Each tier passes on about three quarters of its bytes.
    let tier = |len: usize| {
        let masks = [vec![0; len * 3 / 32 / 8 * 8], vec![0xff; len / 8 - len * 3 / 32 / 8 * 8]].concat();
        [&[1, 0, RAW][..], &masks].concat()
    };
    let piece = |depth: usize| {
        let lens = std::iter::successors(Some(4096), |len| Some(len * 3 / 32 / 8 * 64));
        let tiers: Vec<u8> = lens.take(depth).flat_map(tier).collect();
        [&[0][..], &tiers, &[CONSTANT, 0].repeat(4)].concat()
    };
    for set in InstructionSet::all() {
        assert_eq!(Codec::new().decode(set, &piece(7), 4 * 4096), Ok(vec![0; 4 * 4096]));
        assert!(Codec::new().decode(set, &piece(8), 4 * 4096).is_err());
    }
}

/// This also fails if the encoder only chooses differently. Then the numbers change, and the version need not.
#[test]
fn every_platform_writes_the_same_bytes() {
    let mut codec = Codec::new();
    let digests = [Effort::Fast, Effort::Thorough].map(|effort| {
        let pieces =
            KINDS.map(|kind| codec.round_trips(&stream(kind, 70_001, 8), effort).unwrap_or_default());
        xxhash_rust::xxh3::xxh3_64(&pieces.concat())
    });
    assert_eq!(digests, [11182170268319318685, 7106042716396969269]);
}
