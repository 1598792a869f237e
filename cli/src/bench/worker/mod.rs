//! One rank of a benchmark. It takes its orders through the socket that is its standard input.

mod data;
mod idle;
mod nccl;
mod nccl_library;
mod plugin;
mod spinner;
mod tcp;

use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
pub use nccl::describe_gpu;
pub use nccl_library::{Nccl, find as find_nccl, of_pytorch as nccl_of_pytorch};
use rustix::time::{ClockId, clock_gettime};

use super::messages::{Batch, Carrier, IdleCost, Line, Request, Start, Timing};

/// Gives this rank's contact, and returns every rank's.
type Introduce<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>>;

trait Rank {
    /// What it runs on.
    fn describe(&self) -> String;

    fn time(&mut self, batch: Batch) -> Result<Timing>;

    fn idle(&mut self) -> Result<IdleCost> {
        Ok(IdleCost { cores: idle::cores()?, connections: None })
    }

    /// Closes the connections, which makes the plugin print its counters.
    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

pub fn main(is_remote: bool) -> Result<ExitCode> {
    let mut line = Line::new(std::io::stdin().as_fd().try_clone_to_owned()?);
    let start: Start = line.hear()?;
    let is_harmless =
        !matches!(start.carrier, Carrier::Nccl(_)) && start.rank == 1 && start.largest <= 1 << 30;
    ensure!(is_harmless || !is_remote, "the other side asked for a benchmark that is not run between hosts");
    let introduce = &mut |contact: &[u8]| line.say(&contact).and_then(|()| line.hear());
    let mut rank: Box<dyn Rank> = match &start.carrier {
        Carrier::Tcp => Box::new(tcp::TcpRank::join(&start, introduce)?),
        Carrier::Plugin { gpu } => Box::new(plugin::PluginRank::join(&start, *gpu, introduce)?),
        Carrier::Nccl(library) => Box::new(nccl::NcclRank::join(&start, library, introduce)?),
    };
    line.say(&rank.describe())?;
    loop {
        match line.hear()? {
            Request::Time(batch) => line.say(&rank.time(batch)?)?,
            Request::Idle => line.say(&rank.idle()?)?,
            Request::Finish => break,
        }
    }
    rank.finish()?;
    line.say(&())?;
    Ok(ExitCode::SUCCESS)
}

fn cpu_seconds(clock: ClockId) -> f64 {
    let time = clock_gettime(clock);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// Times some work, and the CPU that the whole process spends meanwhile.
fn timed(work: impl FnOnce() -> Result<()>) -> Result<Timing> {
    let (cpu, began) = (cpu_seconds(ClockId::ProcessCPUTime), Instant::now());
    work()?;
    let seconds = began.elapsed().as_secs_f64();
    Ok(Timing { seconds, cpu_seconds: cpu_seconds(ClockId::ProcessCPUTime) - cpu })
}
