//! Splits words into byte planes, and joins them again.
//!
//! An fp32 or bf16 number begins with its sign, so its exponent straddles two bytes. Rotating its top 16 bits left by one
//! makes the exponent a byte, and puts the sign with the mantissa.
//!
//! Within a stripe of 64 words, byte `4 * i + j` of a plane comes from word `16 * j + i`. That order takes only shifts
//! and masks, which cost the same at every width of vector.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x64, u16x32, u32x16};

use super::cursor::DAMAGED;
use super::plan::Effort;
use super::sample::{self, SPOTS};
use super::sizes::{BLOCK, Block, STRIPE};
use crate::base::error::Error;

/// A sum of several bf16 numbers in fp32 has an empty lowest byte, and more values in the next than tiers can name.
/// Rotating the low half by this much shares those bits between the two planes.
const SUM_ROTATION: u8 = 3;

/// Where the exponents of a piece are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Whether the words begin at the second byte, since the piece begins in the middle of a 16-bit half.
    odd: bool,
    /// How many bits the low and the high half of each word are rotated to the left.
    rotations: [u8; 2],
}

impl Layout {
    /// Guesses it from a few of a piece's stripes.
    pub fn guess(level: Level, stripes: &[[u8; STRIPE]], effort: Effort) -> Self {
        let Votes { tops, long_sums } = dispatch!(level, simd => Votes::count(simd, stripes));
        let best = (0..4).max_by_key(|&byte| tops[byte]).unwrap_or(3);
        let odd = best % 2 == 0;
        let is_top = |byte| u8::from(byte == best || tops[byte] > tops[best] / 2);
        let mut rotations = if odd { [is_top(2), is_top(0)] } else { [is_top(1), is_top(3)] };
        if long_sums && !odd && rotations == [0, 1] && effort == Effort::Fast {
            rotations[0] = SUM_ROTATION;
        }
        Self { odd, rotations }
    }

    /// From the lowest bit on: two bits for each rotation, and one for an odd start.
    pub fn to_byte(self) -> u8 {
        self.rotations[0] | self.rotations[1] << 2 | u8::from(self.odd) << 4
    }

    pub fn from_byte(byte: u8) -> Result<Self, Error> {
        let layout = Self { odd: byte & 16 != 0, rotations: [byte & 3, byte >> 2 & 3] };
        if layout.to_byte() == byte { Ok(layout) } else { Err(DAMAGED) }
    }

    /// The number of bytes before the first word.
    pub fn head(self) -> usize {
        self.odd.into()
    }
}

/// What the sampled words look like.
struct Votes {
    /// For each byte of a word, how often it looked like the top of a number: but for the sign, it was not zero, and was
    /// close to that of a neighbour.
    tops: [u32; 4],
    /// Whether [`SUM_ROTATION`] would pay.
    long_sums: bool,
}

impl Votes {
    #[inline(always)]
    fn count<S: Simd>(simd: S, stripes: &[[u8; STRIPE]]) -> Self {
        let (mut tops, mut empty_bytes, mut short_sums) = (u32x16::splat(simd, 0), 0, 0);
        for stripe in sample::spots(stripes) {
            // Every other word of NCCL's LL format is a flag. So neighbours are two apart, and equal ones do not count.
            let words: u32x16<S> = u8x64::from_slice(simd, &stripe[..BLOCK]).bitcast();
            let others: u32x16<S> = u8x64::from_slice(simd, &stripe[8..][..BLOCK]).bitcast();
            let (ours, theirs) = (words.bitcast::<u8x64<S>>() & 0x7f, others.bitcast::<u8x64<S>>() & 0x7f);
            let close = (ours - theirs + 4).simd_le(8).select(ours.min(1), u8x64::splat(simd, 0));
            tops = words.simd_eq(others).select(tops, tops + close.bitcast::<u32x16<S>>());
            empty_bytes += (words & 0xff).simd_eq(0).to_bitmask().count_ones() as usize;
            short_sums += (words & (0xffff >> SUM_ROTATION)).simd_eq(0).to_bitmask().count_ones() as usize;
        }
        let (mut sums, words) = ([0; 4], SPOTS * BLOCK / 4);
        for (byte, sum) in sums.iter_mut().enumerate() {
            *sum = ((tops >> (8 * byte as u32)) & 0xff).reduce_sum();
        }
        Self { tops: sums, long_sums: empty_bytes > words * 3 / 4 && short_sums < words * 2 / 3 }
    }
}

/// Writes one block of each plane for each stripe of `run`.
pub fn split(level: Level, layout: Layout, run: &[[u8; STRIPE]], planes: &mut [&mut [Block]; 4]) {
    dispatch!(level, simd => split_with(simd, layout, run, planes));
}

/// Undoes [`split`].
pub fn join(level: Level, layout: Layout, planes: [&[Block]; 4], run: &mut [[u8; STRIPE]]) {
    dispatch!(level, simd => join_with(simd, layout, planes, run));
}

#[inline(always)]
fn split_with<S: Simd>(simd: S, layout: Layout, run: &[[u8; STRIPE]], planes: &mut [&mut [Block]; 4]) {
    let [p0, p1, p2, p3] = planes;
    let (p0, p1) = (&mut p0[..run.len()], &mut p1[..run.len()]);
    let (p2, p3) = (&mut p2[..run.len()], &mut p3[..run.len()]);
    let [low, high] = layout.rotations.map(u32::from);
    for (at, stripe) in run.iter().enumerate() {
        let (raw, _) = stripe.as_chunks::<BLOCK>();
        let (low0, high0) = swap_halves(load(simd, &raw[0]), load(simd, &raw[2]));
        let (low1, high1) = swap_halves(load(simd, &raw[1]), load(simd, &raw[3]));
        store(swap_bytes(rotate(low0, low), rotate(low1, low)), &mut p0[at], &mut p1[at]);
        store(swap_bytes(rotate(high0, high), rotate(high1, high)), &mut p2[at], &mut p3[at]);
    }
}

#[inline(always)]
fn join_with<S: Simd>(simd: S, layout: Layout, planes: [&[Block]; 4], run: &mut [[u8; STRIPE]]) {
    let [p0, p1, p2, p3] = planes;
    let (p0, p1, p2, p3) = (&p0[..run.len()], &p1[..run.len()], &p2[..run.len()], &p3[..run.len()]);
    let [low, high] = layout.rotations.map(|left| (16 - u32::from(left)) % 16);
    for (at, stripe) in run.iter_mut().enumerate() {
        let [raw0, raw1, raw2, raw3] = bytemuck::cast_mut::<_, [Block; 4]>(stripe);
        let (low0, low1) = swap_bytes(load(simd, &p0[at]), load(simd, &p1[at]));
        let (high0, high1) = swap_bytes(load(simd, &p2[at]), load(simd, &p3[at]));
        store(swap_halves(rotate(low0, low), rotate(high0, high)), raw0, raw2);
        store(swap_halves(rotate(low1, low), rotate(high1, high)), raw1, raw3);
    }
}

#[inline(always)]
fn load<S: Simd>(simd: S, block: &Block) -> u16x32<S> {
    u8x64::load_array_ref(simd, block).bitcast()
}

#[inline(always)]
fn store<S: Simd>((a, b): (u16x32<S>, u16x32<S>), first: &mut Block, second: &mut Block) {
    a.bitcast::<u8x64<S>>().store_array(first);
    b.bitcast::<u8x64<S>>().store_array(second);
}

#[inline(always)]
fn rotate<S: Simd>(halves: u16x32<S>, left: u32) -> u16x32<S> {
    if left != 0 { (halves << left) | (halves >> (16 - left)) } else { halves }
}

/// Exchanges the high half of each word of `a` with the low half of the same word of `b`.
#[inline(always)]
fn swap_halves<S: Simd>(a: u16x32<S>, b: u16x32<S>) -> (u16x32<S>, u16x32<S>) {
    let (a, b): (u32x16<S>, u32x16<S>) = (a.bitcast(), b.bitcast());
    (((a & 0xffff) | (b << 16)).bitcast(), ((a >> 16) | (b & 0xffff_0000)).bitcast())
}

/// Exchanges the high byte of each half of `a` with the low byte of the same half of `b`.
#[inline(always)]
fn swap_bytes<S: Simd>(a: u16x32<S>, b: u16x32<S>) -> (u16x32<S>, u16x32<S>) {
    ((a & 0xff) | (b << 8), (a >> 8) | (b & 0xff00))
}
