//! Fetches the next run into the cache while this one is coded.
//!
//! A piece has often just been written by a GPU, so reading it takes nearly as long as coding it. The encoder's loops
//! over blocks each ask for one cache line a turn, which lets the two overlap.

use fearless_simd::Simd;

use super::sizes::Block;

/// The cache lines that are yet to be asked for.
#[derive(Clone, Copy)]
pub struct Ahead<'a>(pub &'a [Block]);

impl Ahead<'_> {
    /// Splits off the lines for a loop of so many turns.
    pub fn take(&mut self, turns: usize) -> Self {
        let (taken, rest) = self.0.split_at(turns.min(self.0.len()));
        self.0 = rest;
        Self(taken)
    }

    #[inline(always)]
    pub fn fetch<S: Simd>(self, simd: S, turn: usize) {
        if let Some(line) = self.0.get(turn) {
            prefetch(simd, line);
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[rustversion::since(1.95)]
#[inline(always)]
fn prefetch<S: Simd>(simd: S, line: &Block) {
    use core::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

    fearless_simd::kernel!(
        #[inline(always)]
        fn into_second_level(_sse2: Sse2, line: &Block) {
            _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast());
        }
    );
    if let Some(sse2) = simd.level().as_sse2() {
        into_second_level(sse2, line);
    }
}

/// Safe code cannot ask on other CPUs, nor with the oldest compilers that we support. An ordinary read gains nothing.
#[rustversion::attr(since(1.95), cfg(not(target_arch = "x86_64")))]
#[inline(always)]
fn prefetch<S: Simd>(_: S, _: &Block) {}
