//! Starts and ends the processes of a benchmark.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{Signal, set_parent_process_death_signal};

/// Makes sure that a process does not outlive the benchmark, however that ends.
pub fn tied_to_us(command: &mut Command, signal: Signal) -> &mut Command {
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(move || Ok(set_parent_process_death_signal(Some(signal))?)) }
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
