//! A code of fixed width for the commonest bytes, which passes all others on.
//!
//! A tier of width `w` gives the codes from 1 to `2^w - 1` to as many bytes, its symbols. Any other byte has code 0, and
//! is appended to the escapes. For each block, the codes are stored as `w` masks of 64 bits, from the lowest bit on.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, mask8x64, u8x16, u8x64};

use super::ahead::Ahead;
use super::escapes::Escapes;
use super::sizes::{BLOCK, Block, Mask};

pub const WIDEST: u8 = 4;

/// The number of symbols that a tier of this width has.
pub const fn symbols(width: u8) -> usize {
    (1 << width) - 1
}

#[derive(Clone, Copy, Debug)]
pub struct Tier {
    width: u8,
    /// The byte of each code. The first entry is not used.
    table: [u8; 16],
}

impl Tier {
    /// Takes the first of `bytes` as its symbols. Codes for which none is left repeat the first symbol.
    pub fn new(width: u8, bytes: &[u8]) -> Self {
        let (mut table, len) = ([bytes.first().copied().unwrap_or(0); 16], bytes.len().min(symbols(width)));
        table[1..=len].copy_from_slice(&bytes[..len]);
        Self { width, table }
    }

    pub fn width(&self) -> u8 {
        self.width
    }

    pub fn symbols(&self) -> &[u8] {
        &self.table[1..=symbols(self.width)]
    }

    /// The bytes of masks that `len` bytes take.
    pub fn masks_len(&self, len: usize) -> usize {
        len.div_ceil(BLOCK) * size_of::<Mask>() * usize::from(self.width)
    }

    /// Fills `masks`, and notes which bytes are no symbols.
    pub fn encode(
        &self,
        level: Level,
        blocks: &[Block],
        masks: &mut [u8],
        escapes: &mut Escapes,
        ahead: &mut Ahead,
    ) {
        let ahead = ahead.take(blocks.len());
        let (masks, _) = masks.as_chunks_mut();
        dispatch!(level, simd => match self.width {
            1 => encode::<_, 1>(simd, &self.table, blocks, masks, escapes, ahead),
            2 => encode::<_, 2>(simd, &self.table, blocks, masks, escapes, ahead),
            3 => encode::<_, 3>(simd, &self.table, blocks, masks, escapes, ahead),
            _ => encode::<_, 4>(simd, &self.table, blocks, masks, escapes, ahead),
        });
    }

    /// Writes the symbols into `blocks`, and notes where other bytes belong.
    pub fn decode(&self, level: Level, masks: &[u8], blocks: &mut [Block], escapes: &mut Escapes) {
        let (masks, _) = masks.as_chunks();
        dispatch!(level, simd => match self.width {
            1 => decode::<_, 1>(simd, &self.table, masks, blocks, escapes),
            2 => decode::<_, 2>(simd, &self.table, masks, blocks, escapes),
            3 => decode::<_, 3>(simd, &self.table, masks, blocks, escapes),
            _ => decode::<_, 4>(simd, &self.table, masks, blocks, escapes),
        });
    }
}

#[inline(always)]
fn encode<S: Simd, const WIDTH: usize>(
    simd: S,
    table: &[u8; 16],
    blocks: &[Block],
    masks: &mut [Mask],
    escapes: &mut Escapes,
    ahead: Ahead,
) {
    let finder = Finder::<S, WIDTH>::new(simd, table);
    let masks = &mut masks.as_chunks_mut::<WIDTH>().0[..blocks.len()];
    escapes.note(
        blocks.len(),
        #[inline(always)]
        |at| {
            ahead.fetch(simd, at);
            let (found, mut named) = (finder.masks(u8x64::load_array_ref(simd, &blocks[at])), 0);
            for bit in 0..WIDTH {
                masks[at][bit] = found[bit].to_le_bytes();
                named |= found[bit];
            }
            !named
        },
    );
}

#[inline(always)]
fn decode<S: Simd, const WIDTH: usize>(
    simd: S,
    table: &[u8; 16],
    masks: &[Mask],
    blocks: &mut [Block],
    escapes: &mut Escapes,
) {
    let (symbols, zero) = (repeated(simd, table), u8x64::splat(simd, 0));
    let masks = &masks.as_chunks::<WIDTH>().0[..blocks.len()];
    escapes.note(
        blocks.len(),
        #[inline(always)]
        |at| {
            let (mut codes, mut named) = (zero, 0);
            for (bit, mask) in masks[at].iter().enumerate() {
                let mask = u64::from_le_bytes(*mask);
                codes |= mask8x64::from_bitmask(simd, mask).select(u8x64::splat(simd, 1 << bit), zero);
                named |= mask;
            }
            let bytes = if WIDTH == 1 {
                u8x64::splat(simd, table[1])
            } else {
                symbols.swizzle_dyn_within_blocks(codes)
            };
            bytes.store_array(&mut blocks[at]);
            !named
        },
    );
}

/// A table of 16 bytes, in every 16 bytes of a vector.
#[inline(always)]
fn repeated<S: Simd>(simd: S, table: &[u8; 16]) -> u8x64<S> {
    u8x64::block_splat(u8x16::load_array_ref(simd, table))
}

/// Finds the codes of a block's bytes.
struct Finder<S: Simd, const WIDTH: usize> {
    /// The first three symbols. Narrow tiers compare with each.
    symbols: [u8x64<S>; 3],
    /// Wide tiers look up each byte's low and high four bits, in a pair of tables for every eight codes. An entry has a
    /// bit for each code whose symbol has those four bits, so the two entries share only the bit of the byte's own code.
    nibbles: [[u8x64<S>; 2]; 2],
}

impl<S: Simd, const WIDTH: usize> Finder<S, WIDTH> {
    #[inline(always)]
    fn new(simd: S, table: &[u8; 16]) -> Self {
        let mut nibbles = [[[0; 16]; 2]; 2];
        for (code, &symbol) in table[..1 << WIDTH].iter().enumerate().skip(1) {
            if code == 1 || symbol != table[1] {
                nibbles[code / 8][0][usize::from(symbol & 15)] |= 1 << (code % 8);
                nibbles[code / 8][1][usize::from(symbol >> 4)] |= 1 << (code % 8);
            }
        }
        let [[a, b], [c, d]] = &nibbles;
        Self {
            symbols: [
                u8x64::splat(simd, table[1]),
                u8x64::splat(simd, table[2]),
                u8x64::splat(simd, table[3]),
            ],
            nibbles: [[repeated(simd, a), repeated(simd, b)], [repeated(simd, c), repeated(simd, d)]],
        }
    }

    #[inline(always)]
    fn masks(&self, bytes: u8x64<S>) -> [u64; 4] {
        if WIDTH <= 2 {
            let [one, two, three] = self.symbols;
            if WIDTH == 1 {
                return [bytes.simd_eq(one).to_bitmask(), 0, 0, 0];
            }
            let (one, two, three) = (bytes.simd_eq(one), bytes.simd_eq(two), bytes.simd_eq(three));
            return [(one | three).to_bitmask(), (two | three).to_bitmask(), 0, 0];
        }
        let (low, high) = (bytes & 15, bytes >> 4);
        let [[a, b], [c, d]] = self.nibbles;
        let first = a.swizzle_dyn_within_blocks(low) & b.swizzle_dyn_within_blocks(high);
        let second = c.swizzle_dyn_within_blocks(low) & d.swizzle_dyn_within_blocks(high);
        let either = if WIDTH == 4 { first | second } else { first };
        [nonzero(either & 0xaa), nonzero(either & 0xcc), nonzero(either & 0xf0), nonzero(second)]
    }
}

#[inline(always)]
fn nonzero<S: Simd>(bytes: u8x64<S>) -> u64 {
    !bytes.simd_eq(0).to_bitmask()
}
