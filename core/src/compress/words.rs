//! Splits words into byte planes, and joins them again.
//!
//! An fp32 or bf16 number begins with its sign, so its exponent straddles two bytes. Rotating its top 16 bits left by one
//! makes the exponent a byte, and puts the sign with the mantissa.
//!
//! Within a stripe of 64 words, byte `4 * i + j` of a plane comes from word `16 * j + i`. That order takes only shifts
//! and masks, which cost the same at every width of vector.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x64, u16x32, u32x16};

use super::{BLOCK, Block, DAMAGED, STRIPE};
use crate::base::error::Error;

/// Where the exponents of a piece are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Whether the words begin at the second byte, since the piece begins in the middle of a 16-bit half.
    odd: bool,
    /// Whether the low and the high half of each word are rotated.
    rotated: [bool; 2],
}

impl Layout {
    /// Finds the bytes of a word that behave like the top of a number: they are not zero, and but for the sign they are
    /// close to those of a neighbour. `raw` must be at least a stripe long.
    pub fn guess(raw: &[u8]) -> Self {
        const SPOTS: usize = 16;
        let (words, _) = raw.as_chunks::<4>();
        let mut votes = [0u8; 4];
        for spot in words.windows(8).step_by(words.len() / SPOTS) {
            // Every other word of NCCL's LL format is a flag. So neighbours are two apart, and equal ones do not count.
            for (word, neighbour) in spot.iter().zip(&spot[2..]).filter(|(word, other)| word != other) {
                for (votes, (ours, theirs)) in votes.iter_mut().zip(word.iter().zip(neighbour)) {
                    *votes += u8::from((ours & 0x7f != 0) & ((ours & 0x7f).abs_diff(theirs & 0x7f) <= 4));
                }
            }
        }
        let best = (0..4).max_by_key(|&byte| votes[byte]).unwrap_or(3);
        let odd = best % 2 == 0;
        let tops = if odd { [2, 0] } else { [1, 3] };
        Self { odd, rotated: tops.map(|byte| byte == best || votes[byte] > votes[best] / 2) }
    }

    pub fn to_byte(self) -> u8 {
        u8::from(self.rotated[0]) | u8::from(self.rotated[1]) << 1 | u8::from(self.odd) << 2
    }

    pub fn from_byte(byte: u8) -> Result<Self, Error> {
        let layout = Self { odd: byte & 4 != 0, rotated: [byte & 1 != 0, byte & 2 != 0] };
        if layout.to_byte() == byte { Ok(layout) } else { Err(DAMAGED) }
    }

    /// The number of bytes before the first word.
    pub fn head(self) -> usize {
        self.odd.into()
    }

    /// The byte that a word gives to each plane.
    pub fn split_word(self, [a, b, c, d]: [u8; 4]) -> [u8; 4] {
        let [a, b] = u16::from_le_bytes([a, b]).rotate_left(self.rotated[0].into()).to_le_bytes();
        let [c, d] = u16::from_le_bytes([c, d]).rotate_left(self.rotated[1].into()).to_le_bytes();
        [a, b, c, d]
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
    for (at, stripe) in run.iter().enumerate() {
        let (raw, _) = stripe.as_chunks::<BLOCK>();
        let (low0, high0) = swap_halves(load(simd, &raw[0]), load(simd, &raw[2]));
        let (low1, high1) = swap_halves(load(simd, &raw[1]), load(simd, &raw[3]));
        let [low, high] = layout.rotated;
        store(swap_bytes(rotate(low0, low, 1), rotate(low1, low, 1)), &mut p0[at], &mut p1[at]);
        store(swap_bytes(rotate(high0, high, 1), rotate(high1, high, 1)), &mut p2[at], &mut p3[at]);
    }
}

#[inline(always)]
fn join_with<S: Simd>(simd: S, layout: Layout, planes: [&[Block]; 4], run: &mut [[u8; STRIPE]]) {
    let [p0, p1, p2, p3] = planes;
    let (p0, p1, p2, p3) = (&p0[..run.len()], &p1[..run.len()], &p2[..run.len()], &p3[..run.len()]);
    for (at, stripe) in run.iter_mut().enumerate() {
        let [raw0, raw1, raw2, raw3] = bytemuck::cast_mut::<_, [Block; 4]>(stripe);
        let (low0, low1) = swap_bytes(load(simd, &p0[at]), load(simd, &p1[at]));
        let (high0, high1) = swap_bytes(load(simd, &p2[at]), load(simd, &p3[at]));
        let [low, high] = layout.rotated;
        store(swap_halves(rotate(low0, low, 15), rotate(high0, high, 15)), raw0, raw2);
        store(swap_halves(rotate(low1, low, 15), rotate(high1, high, 15)), raw1, raw3);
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
fn rotate<S: Simd>(halves: u16x32<S>, wanted: bool, left: u32) -> u16x32<S> {
    if wanted { (halves << left) | (halves >> (16 - left)) } else { halves }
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
