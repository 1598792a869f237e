//! Moves the bytes that a mask selects out of their blocks and into a dense row, and back.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, i8x64, mask8x64, u8x64, u64x2, u64x8};

use super::ahead::Ahead;
use super::sizes::{BLOCK, Block, Mask, PLANE};

/// The most blocks of a sequence. One byte can number them.
const BLOCKS: usize = PLANE / BLOCK;
const _: () = assert!(BLOCKS <= 256);

/// Where a sequence has its escapes. Only blocks with any are listed, so the others cost neither work nor a branch.
pub struct Escapes {
    blocks: [u8; BLOCKS],
    masks: [Mask; BLOCKS],
    listed: usize,
    count: usize,
}

impl Escapes {
    pub const NONE: Self = Self { blocks: [0; BLOCKS], masks: [[0; 8]; BLOCKS], listed: 0, count: 0 };

    /// Asks `mask_of` for the escapes of each of `blocks` blocks, in order.
    #[inline(always)]
    pub fn note(&mut self, blocks: usize, mut mask_of: impl FnMut(usize) -> u64) {
        let (mut listed, mut count) = (0, 0);
        for block in 0..blocks {
            let mask = mask_of(block);
            self.blocks[listed % BLOCKS] = block as u8;
            self.masks[listed % BLOCKS] = mask.to_le_bytes();
            listed += usize::from(mask != 0);
            count += mask.count_ones() as usize;
        }
        (self.listed, self.count) = (listed, count);
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Copies the escapes to the start of `row`, which must have a block to spare.
    pub fn gather(&self, level: Level, blocks: &[Block], row: &mut [u8], ahead: &mut Ahead) {
        let ahead = ahead.take(self.listed);
        dispatch!(level, simd => {
            let mut row = row;
            for (at, mask) in self.masks[..self.listed].iter().enumerate() {
                let Some(out) = row.first_chunk_mut() else { break };
                ahead.fetch(simd, at);
                gather(simd, &blocks[usize::from(self.blocks[at])], mask, out);
                row = &mut row[ones(mask)..];
            }
        });
    }

    /// Undoes [`Self::gather`].
    pub fn spread(&self, level: Level, row: &[u8], blocks: &mut [Block]) {
        dispatch!(level, simd => {
            let mut row = row;
            for (at, mask) in self.masks[..self.listed].iter().enumerate() {
                let Some(packed) = row.first_chunk() else { break };
                spread(simd, packed, mask, &mut blocks[usize::from(self.blocks[at])]);
                row = &row[ones(mask)..];
            }
        });
    }
}

#[inline(always)]
fn ones(mask: &Mask) -> usize {
    u64::from_le_bytes(*mask).count_ones() as usize
}

/// The ones in the first `bytes` bytes of `mask`, which must not be all of them.
#[inline(always)]
fn ones_before(mask: &Mask, bytes: usize) -> usize {
    (u64::from_le_bytes(*mask) & ((1 << (8 * bytes)) - 1)).count_ones() as usize
}

/// Of the instruction sets, only AVX-512 has vectors as long as a block, and only it can gather and spread bytes by a
/// mask. The others shuffle eight bytes at a time, by [`SHUFFLES`].
#[inline(always)]
fn moves_bytes_by_mask<S: Simd>() -> bool {
    S::u8s::LEN == BLOCK
}

/// What is known of each mask of eight bits.
struct Shuffles {
    /// The positions of its ones.
    positions: [[u8; 8]; 256],
    /// For each one, the number of ones before it. Each zero has a negative byte.
    ranks: [[u8; 8]; 256],
}

static SHUFFLES: Shuffles = {
    let mut all = Shuffles { positions: [[0; 8]; 256], ranks: [[0x80; 8]; 256] };
    let mut entry = 0;
    while entry < 256 * 8 {
        let (mask, bit) = (entry / 8, entry % 8);
        if mask >> bit & 1 == 1 {
            let rank = (mask & ((1usize << bit) - 1)).count_ones();
            all.positions[mask][rank as usize] = bit as u8;
            all.ranks[mask][bit] = rank as u8;
        }
        entry += 1;
    }
    all
};

/// The entries of `table` for the bytes of `mask`, as the indices of one shuffle.
#[inline(always)]
fn shuffle<S: Simd>(simd: S, table: &[[u8; 8]; 256], mask: &Mask) -> u8x64<S> {
    let mut entries = [0; 8];
    for eight in 0..8 {
        entries[eight] = u64::from_le_bytes(table[usize::from(mask[eight])]);
    }
    // A shuffle reaches over 16 bytes, so every second group of eight has its source in the upper half.
    let upper = u64x8::block_splat(u64x2::load_array(simd, [0, u64::from_le_bytes([8; 8])]));
    (u64x8::load_array(simd, entries) | upper).bitcast()
}

/// Writes the bytes that `mask` selects to the start of `out`, and any bytes to the rest.
#[inline(always)]
fn gather<S: Simd>(simd: S, block: &Block, mask: &Mask, out: &mut Block) {
    if moves_bytes_by_mask::<S>() {
        let mask = mask8x64::from_bitmask(simd, u64::from_le_bytes(*mask));
        return u8x64::load_array_ref(simd, block).compress(mask).store_array(out);
    }
    let gathered: u64x8<S> = u8x64::load_array_ref(simd, block)
        .swizzle_dyn_within_blocks(shuffle(simd, &SHUFFLES.positions, mask))
        .bitcast();
    for eight in 0..8 {
        if let Some(out) = out[ones_before(mask, eight)..].first_chunk_mut() {
            *out = gathered[eight].to_le_bytes();
        }
    }
}

/// Moves the first bytes of `packed` to the positions that `mask` selects.
#[inline(always)]
fn spread<S: Simd>(simd: S, packed: &Block, mask: &Mask, block: &mut Block) {
    let kept = u8x64::load_array_ref(simd, block);
    if moves_bytes_by_mask::<S>() {
        let mask = mask8x64::from_bitmask(simd, u64::from_le_bytes(*mask));
        return u8x64::load_array_ref(simd, packed).expand_merge(mask, kept).store_array(block);
    }
    let mut bytes = [0; 8];
    for (eight, bytes) in bytes.iter_mut().enumerate() {
        *bytes =
            packed[ones_before(mask, eight)..].first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
    }
    let ranks = shuffle(simd, &SHUFFLES.ranks, mask);
    let spread = u64x8::load_array(simd, bytes).bitcast::<u8x64<S>>().swizzle_dyn_within_blocks(ranks);
    ranks.bitcast::<i8x64<S>>().simd_lt(0).select(kept, spread).store_array(block);
}
