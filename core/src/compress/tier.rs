//! A code of fixed width for the commonest bytes, which passes all others on.
//!
//! A tier of width `w` gives the codes from 1 to `2^w - 1` to as many bytes, its symbols. Any other byte has code 0, and
//! is appended to the escapes. For each block, the codes are stored as `w` masks of 64 bits, from the lowest bit on.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, mask8x64, u8x16, u8x64, u64x2, u64x8};

use super::{BLOCK, Block, DAMAGED};
use crate::base::error::Error;

pub const WIDEST: u8 = 4;

type Mask = [u8; BLOCK / 8];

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
    /// Takes the symbols from `bytes`. Codes for which none is left repeat the first symbol.
    pub fn new(width: u8, bytes: &mut impl Iterator<Item = u8>) -> Self {
        let mut table = [bytes.next().unwrap_or(0); 16];
        table[2..=symbols(width)].iter_mut().zip(bytes).for_each(|(symbol, byte)| *symbol = byte);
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

    /// Fills `masks`, and returns the number of escapes. `escapes` needs room for all of `bytes`, in whole blocks.
    pub fn encode(&self, level: Level, bytes: &[u8], masks: &mut [u8], escapes: &mut [u8]) -> usize {
        let (masks, _) = masks.as_chunks_mut();
        dispatch!(level, simd => match self.width {
            1 => encode::<_, 1>(simd, &self.table, bytes, masks, escapes),
            2 => encode::<_, 2>(simd, &self.table, bytes, masks, escapes),
            3 => encode::<_, 3>(simd, &self.table, bytes, masks, escapes),
            _ => encode::<_, 4>(simd, &self.table, bytes, masks, escapes),
        })
    }

    /// Fills `out`, and returns the number of escapes that it took. A block of any bytes must follow the last escape.
    pub fn decode(
        &self,
        level: Level,
        masks: &[u8],
        escapes: &[u8],
        out: &mut [Block],
    ) -> Result<usize, Error> {
        let (masks, _) = masks.as_chunks();
        dispatch!(level, simd => match self.width {
            1 => decode::<_, 1>(simd, &self.table, masks, escapes, out),
            2 => decode::<_, 2>(simd, &self.table, masks, escapes, out),
            3 => decode::<_, 3>(simd, &self.table, masks, escapes, out),
            _ => decode::<_, 4>(simd, &self.table, masks, escapes, out),
        })
    }
}

#[inline(always)]
fn encode<S: Simd, const WIDTH: usize>(
    simd: S,
    table: &[u8; 16],
    bytes: &[u8],
    masks: &mut [Mask],
    escapes: &mut [u8],
) -> usize {
    let finder = Finder::<S, WIDTH>::new(simd, table);
    let (blocks, rest) = bytes.as_chunks();
    let (masks, _) = masks.as_chunks_mut::<WIDTH>();
    let mut count = 0;
    for (block, masks) in blocks.iter().zip(&mut *masks) {
        count += finder.encode(block, masks, &mut escapes[count..]);
    }
    if let Some(masks) = masks.get_mut(blocks.len()) {
        // A symbol fills the last block, since it adds no escape.
        let mut block = [table[1]; BLOCK];
        block[..rest.len()].copy_from_slice(rest);
        count += finder.encode(&block, masks, &mut escapes[count..]);
    }
    count
}

#[inline(always)]
fn decode<S: Simd, const WIDTH: usize>(
    simd: S,
    table: &[u8; 16],
    masks: &[Mask],
    escapes: &[u8],
    out: &mut [Block],
) -> Result<usize, Error> {
    let (table, zero) = (repeated(simd, table), u8x64::splat(simd, 0));
    let mut rest = escapes;
    for (block, masks) in out.iter_mut().zip(masks.as_chunks::<WIDTH>().0) {
        let (mut codes, mut escaped) = (zero, u64::MAX);
        for (bit, mask) in masks.iter().enumerate() {
            let mask = u64::from_le_bytes(*mask);
            codes |= mask8x64::from_bitmask(simd, mask).select(u8x64::splat(simd, 1 << bit), zero);
            escaped &= !mask;
        }
        let spread = spread(simd, rest.first_chunk().ok_or(DAMAGED)?, escaped);
        codes.simd_eq(zero).select(spread, table.swizzle_dyn_within_blocks(codes)).store_array(block);
        rest = &rest[escaped.count_ones() as usize..];
    }
    Ok(escapes.len() - rest.len())
}

/// A table of 16 bytes, in every 16 bytes of a vector.
#[inline(always)]
fn repeated<S: Simd>(simd: S, table: &[u8; 16]) -> u8x64<S> {
    u8x64::block_splat(u8x16::load_array_ref(simd, table))
}

/// Finds the codes of a block's bytes.
struct Finder<S: Simd, const WIDTH: usize> {
    simd: S,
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
            simd,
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

    /// Codes one block, and returns the number of its escapes.
    #[inline(always)]
    fn encode(&self, block: &Block, masks: &mut [Mask; WIDTH], escapes: &mut [u8]) -> usize {
        let found = self.masks(u8x64::load_array_ref(self.simd, block));
        let mut escaped = u64::MAX;
        for bit in 0..WIDTH {
            masks[bit] = found[bit].to_le_bytes();
            escaped &= !found[bit];
        }
        gather(self.simd, block, escaped, &mut escapes[..BLOCK]);
        escaped.count_ones() as usize
    }
}

#[inline(always)]
fn nonzero<S: Simd>(bytes: u8x64<S>) -> u64 {
    !bytes.simd_eq(0).to_bitmask()
}

/// Of the instruction sets, only AVX-512 has vectors as long as a block, and only it can gather and spread bytes by a
/// mask. The others shuffle eight bytes at a time, by a table.
#[inline(always)]
fn moves_bytes_by_mask<S: Simd>() -> bool {
    S::u8s::LEN == BLOCK
}

/// For each mask of eight bits, the positions of its ones, and for each position the number of ones before it.
static SHUFFLES: ([[u8; 16]; 256], [[u8; 8]; 256]) = {
    let (mut positions, mut ranks) = ([[0; 16]; 256], [[0; 8]; 256]);
    let mut entry = 0;
    while entry < 256 * 8 {
        let (mask, bit) = (entry / 8, entry % 8);
        let rank = (mask & ((1usize << bit) - 1)).count_ones();
        positions[mask][rank as usize] = bit as u8;
        ranks[mask][bit] = rank as u8;
        entry += 1;
    }
    (positions, ranks)
};

/// Writes the bytes that `mask` selects to the start of `out`, and any bytes to the rest of that block.
#[inline(always)]
fn gather<S: Simd>(simd: S, block: &Block, mask: u64, out: &mut [u8]) {
    if moves_bytes_by_mask::<S>() {
        return u8x64::load_array_ref(simd, block)
            .compress(mask8x64::from_bitmask(simd, mask))
            .store_slice(out);
    }
    let mut at = 0;
    for (eight, bytes) in block.as_chunks().0.iter().enumerate() {
        let mask = (mask >> (8 * eight)) as usize & 0xff;
        let bytes: u8x16<S> = u64x2::load_array(simd, [u64::from_le_bytes(*bytes), 0]).bitcast();
        let gathered = bytes.swizzle_dyn_within_blocks(u8x16::load_array_ref(simd, &SHUFFLES.0[mask]));
        out[at..at + 8].copy_from_slice(&gathered.bitcast::<u64x2<S>>()[0].to_le_bytes());
        at += mask.count_ones() as usize;
    }
}

/// Moves the first bytes of `packed` to the positions that `mask` selects. The others get any bytes.
#[inline(always)]
fn spread<S: Simd>(simd: S, packed: &Block, mask: u64) -> u8x64<S> {
    if moves_bytes_by_mask::<S>() {
        return u8x64::load_array_ref(simd, packed).expand(mask8x64::from_bitmask(simd, mask));
    }
    let (mut bytes, mut ranks, mut at) = ([0; 8], [0; 8], 0);
    for eight in 0..8 {
        let mask = (mask >> (8 * eight)) as usize & 0xff;
        bytes[eight] = bytemuck::pod_read_unaligned(&packed[at..at + 8]);
        ranks[eight] = u64::from_le_bytes(SHUFFLES.1[mask]);
        at += mask.count_ones() as usize;
    }
    // A shuffle reaches over 16 bytes, so every second group of eight has its source in the upper half.
    let upper = repeated(simd, &[0, 0, 0, 0, 0, 0, 0, 0, 8, 8, 8, 8, 8, 8, 8, 8]);
    let ranks = u64x8::load_array(simd, ranks).bitcast::<u8x64<S>>() | upper;
    u64x8::load_array(simd, bytes).bitcast::<u8x64<S>>().swizzle_dyn_within_blocks(ranks)
}
