//! A long copy that the caller waits for, shared with the pool's threads.

use super::{CopyPool, HostCopy, Jobs, Stores};

/// Shorter copies are over before a sleeping thread could help.
const SHARED_FROM: usize = 512 << 10;
/// A copy this long would not stay in the cache, so its destination need not be read into it first.
const STREAMED_FROM: usize = 8 << 20;
const PIECES: usize = 16;
/// What each thread copies in one step of a copy that must not keep its caller.
const STEP_PER_THREAD: usize = 2 << 20;

/// Makes the first step of a copy, which takes about a millisecond at most, and leaves the rest in `copy`. True once
/// nothing is left.
///
/// # Safety
/// Both ranges must be valid for `len` bytes, and must not overlap.
pub unsafe fn copy_one_step(pool: &CopyPool, jobs: &mut Jobs, copy: &mut HostCopy) -> bool {
    copy.stores = stores_for(copy);
    let len = copy.len.min(STEP_PER_THREAD * (1 + pool.thread_count()));
    // SAFETY: the caller has promised two valid ranges that do not overlap.
    unsafe { copy_in_bulk(pool, jobs, HostCopy { len, ..*copy }) };
    (copy.to, copy.from) = (copy.to.wrapping_add(len), copy.from.wrapping_add(len));
    copy.len -= len;
    copy.len == 0
}

fn stores_for(copy: &HostCopy) -> Stores {
    if copy.len >= STREAMED_FROM && copy.may_stream() { Stores::Streaming } else { copy.stores }
}

/// Makes the whole copy.
///
/// # Safety
/// Both ranges must be valid for `len` bytes, and must not overlap.
pub unsafe fn copy_in_bulk(pool: &CopyPool, jobs: &mut Jobs, mut copy: HostCopy) {
    copy.stores = stores_for(&copy);
    if copy.len < SHARED_FROM || copy.stores == Stores::WholeWords || pool.thread_count() == 0 {
        // SAFETY: the caller has promised two valid ranges that do not overlap.
        return unsafe { copy.run() };
    }
    let step = copy.len.div_ceil(PIECES).next_multiple_of(64);
    let start = |at: usize| {
        let (to, from) = (copy.to.wrapping_add(at), copy.from.wrapping_add(at));
        // SAFETY: the piece lies within the caller's ranges, and is waited for below.
        unsafe { pool.start(jobs, HostCopy { to, from, len: step.min(copy.len - at), ..copy }) }
    };
    let slots: heapless::Vec<usize, PIECES> = (0..copy.len).step_by(step).filter_map(start).collect();
    for slot in slots.into_iter().rev() {
        while !pool.is_done(jobs, slot) {
            pool.help();
        }
    }
}
