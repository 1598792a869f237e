//! One block's copy of contiguous memory.

use crate::{Bits, Thread, Width};

/// The loads that each thread has in flight together.
const LOADS: usize = 4;
const UNIT: u32 = Width::Sixteen as u32;

/// This thread's share of a copy by a block of `threads`. The addresses and the length are multiples of 16.
///
/// The loads are fresh, because the source may have changed since a long launch last read it.
pub fn copy_units(thread: impl Thread, threads: u32, to: u64, from: u64, len: u32) {
    let stride = threads * UNIT;
    let mut first = thread.index() * UNIT;
    while first < len {
        let (to, from, left) = (to + u64::from(first), from + u64::from(first), len - first);
        let mut units = [Bits::default(); LOADS];
        for (index, unit) in units.iter_mut().enumerate() {
            let offset = index as u32 * stride;
            if offset < left {
                *unit = thread.load_fresh(from + u64::from(offset), Width::Sixteen);
            }
        }
        for (index, unit) in units.iter().enumerate() {
            let offset = index as u32 * stride;
            if offset < left {
                thread.store(to + u64::from(offset), Width::Sixteen, *unit);
            }
        }
        first += LOADS as u32 * stride;
    }
}
