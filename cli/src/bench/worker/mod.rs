//! One rank of a benchmark. It takes its orders through the socket that is its standard input.

mod clock;
mod comms;
mod data;
mod gpu;
mod graph;
mod idle;
mod nccl;
mod plugin;
mod rank;
mod spinner;
mod tcp;

use std::os::fd::AsFd;
use std::process::ExitCode;

use anyhow::{Result, ensure};
pub use gpu::describe_gpu;
use putlane_core::memory::region::MemoryKind;

use self::rank::Rank;
use super::messages::{Carrier, Line, Start, WorkerRequest};

#[derive(clap::Args)]
pub struct Options {
    /// Its orders come from another machine
    #[arg(long)]
    remote: bool,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let mut line = Line::new(std::io::stdin().as_fd().try_clone_to_owned()?);
    let start: Start = line.hear()?;
    let is_harmless =
        !matches!(start.carrier, Carrier::Nccl(_)) && start.rank == 1 && start.largest <= 1 << 30;
    ensure!(
        is_harmless || !options.remote,
        "the other side asked for a benchmark that is not run between hosts"
    );
    let introduce = &mut |contact: &[u8]| line.say(&contact).and_then(|()| line.hear());
    let mut rank: Box<dyn Rank> = match &start.carrier {
        Carrier::Tcp => Box::new(tcp::TcpRank::join(&start, 1, introduce)?),
        Carrier::TcpSockets(count) => Box::new(tcp::TcpRank::join(&start, usize::from(*count), introduce)?),
        Carrier::Plugin { gpu } => {
            let memory = if *gpu { MemoryKind::Gpu } else { MemoryKind::Host };
            Box::new(plugin::PluginRank::join(&start, memory, introduce)?)
        }
        Carrier::Nccl(library) => Box::new(nccl::NcclRank::join(&start, library, introduce)?),
    };
    line.say(&rank.describe())?;
    loop {
        match line.hear()? {
            WorkerRequest::Time(batch) => line.say(&rank.time(batch)?)?,
            WorkerRequest::Idle => line.say(&rank.idle()?)?,
            WorkerRequest::Finish => break,
        }
    }
    rank.finish()?;
    line.say(&())?;
    Ok(ExitCode::SUCCESS)
}
