//! Starts and ends the processes of a benchmark.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Makes sure that a process does not outlive the benchmark, however that ends.
pub fn tied_to_us(command: &mut Command, signal: Signal) -> &mut Command {
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(move || Ok(set_parent_process_death_signal(Some(signal))?)) }
}

/// Keeps a rank's process to so many of our cores, of which no other rank gets any.
pub fn pin(command: &mut Command, rank: usize, cores: usize) -> Result<()> {
    let (allowed, mut own) = (sched_getaffinity(None)?, CpuSet::new());
    let ours = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)));
    let share = ours.chunks_exact(cores).nth(rank);
    let share = share.with_context(|| format!("{} cores are too few for {cores} a rank", ours.len()))?;
    share.iter().for_each(|&core| own.set(core));
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &own)?)) };
    Ok(())
}

/// Waits for a process, but not for ever. True if it ended well.
pub fn ends_within(process: &mut Child, limit: Duration) -> bool {
    let deadline = Instant::now() + limit;
    while matches!(process.try_wait(), Ok(None)) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
    let _ = process.kill();
    process.wait().is_ok_and(|status| status.success())
}

/// A worker that takes its orders through this socket.
pub fn worker_command(orders: OwnedFd) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    tied_to_us(command.arg("bench-worker").stdin(orders), Signal::KILL);
    Ok(command)
}
