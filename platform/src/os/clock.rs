//! The time that the core is handed.

use putlane_core::base::time::Instant;
use rustix::time::{ClockId, clock_gettime};

#[inline]
pub fn now() -> Instant {
    read(ClockId::Monotonic)
}

/// The monotonic clock as of the kernel's last tick, which is a few milliseconds old at most and cheaper to read.
#[inline]
pub fn last_tick() -> Instant {
    read(ClockId::MonotonicCoarse)
}

#[inline]
fn read(clock: ClockId) -> Instant {
    let time = clock_gettime(clock);
    Instant::from_nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}
