//! Times work, by the wall clock and in CPU time.

use std::time::Instant;

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

use crate::bench::messages::Timing;

pub fn cpu_seconds(clock: ClockId) -> f64 {
    let time = clock_gettime(clock);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// Times some work, and the CPU that the whole process spends meanwhile.
pub fn timed(work: impl FnOnce() -> Result<()>) -> Result<Timing> {
    let (cpu, began) = (cpu_seconds(ClockId::ProcessCPUTime), Instant::now());
    work()?;
    let seconds = began.elapsed().as_secs_f64();
    Ok(Timing { seconds, cpu_seconds: cpu_seconds(ClockId::ProcessCPUTime) - cpu })
}
