//! Takes the local scale out of a plane of exponents.
//!
//! The rows of a gradient differ in scale. Subtracting the mean of each few hundred exponents leaves fewer values to code.
//! The offsets are stored as they are, one byte for every four blocks or part of them. All sums wrap around.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x64, u16x32};

use super::sizes::{BLOCK, Block};

/// The blocks that share an offset. Their sum fits 16 bits.
pub const GROUP: usize = 4;

/// Subtracts from each `group` blocks their mean, and notes that in `offsets`.
pub fn subtract(level: Level, blocks: &mut [Block], group: usize, offsets: &mut [u8]) {
    dispatch!(level, simd => {
        for (at, blocks) in blocks.chunks_mut(group).enumerate() {
            let mut sums = u16x32::splat(simd, 0);
            for block in &*blocks {
                let pairs: u16x32<_> = u8x64::load_array_ref(simd, block).bitcast();
                sums += (pairs & 0xff) + (pairs >> 8);
            }
            let len = (blocks.len() * BLOCK) as u16;
            offsets[at] = ((sums.reduce_sum() + len / 2) / len) as u8;
            shift(simd, blocks, offsets[at].wrapping_neg());
        }
    });
}

/// Undoes [`subtract`] for groups of [`GROUP`].
pub fn add(level: Level, blocks: &mut [Block], offsets: &[u8]) {
    dispatch!(level, simd => {
        for (at, blocks) in blocks.chunks_mut(GROUP).enumerate() {
            shift(simd, blocks, offsets[at]);
        }
    });
}

#[inline(always)]
fn shift<S: Simd>(simd: S, blocks: &mut [Block], by: u8) {
    for block in blocks {
        (u8x64::load_array_ref(simd, block) + by).store_array(block);
    }
}
