//! The worker processes of one case.

use std::io::{Read, Seek};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::cases::Case;
use super::job::Leader;
use super::link::{CappedLink, LinkRate};
use super::messages::{Line, Start, WorkerRequest};
use super::mps::Mps;
use super::payload::Payload;
use super::process::{ends_within, pin, worker_command};
use super::remote::Remote;

/// How long a worker may take over one answer.
pub const PATIENCE: Duration = Duration::from_secs(60);

const REPORTING: [(&str, &str); 3] = [("NCCL_DEBUG", "WARN"), ("PUTLANE_STATS", "1"), ("PUTLANE_QUIET", "1")];

struct Worker {
    /// It is `None` for a worker on another host.
    process: Option<Child>,
    line: Line,
}

/// Dropping it ends the workers.
pub struct Workers {
    workers: Vec<Worker>,
    /// The workers print into this file.
    log: std::fs::File,
    address: IpAddr,
    /// Without MPS, the ranks on a GPU get their turns in the order in which they opened it. That order changes a ring's
    /// time by more than twice, so it must be the same in every case.
    starts_in_order: bool,
}

/// Where the workers run.
#[derive(Clone, Copy)]
pub enum Venue<'a> {
    Here(Option<&'a Mps>),
    /// Each rank is on a machine of that link.
    Across(&'a CappedLink, Option<&'a Mps>),
    /// Rank 1 is on that host.
    With(&'a Remote),
    /// Each rank is in the task of a launcher.
    Job(&'a Leader),
}

impl Venue<'_> {
    /// The rate of the link, if the benchmark has capped it.
    pub fn cap(self) -> Option<LinkRate> {
        if let Self::Across(link, _) = self { Some(link.rate) } else { None }
    }
}

/// Makes NCCL take a rank for a machine, and so send everything through its network. The plugin reports what it sent.
pub fn as_own_machine<'a>(command: &'a mut Command, rank: usize, mps: Option<&Mps>) -> &'a mut Command {
    command.env("NCCL_HOSTID", format!("putlane-bench-{rank}")).envs(REPORTING);
    command.envs(mps.into_iter().flat_map(Mps::variables))
}

impl Workers {
    /// Each of them gets so many `cores` of its own, or else may use all.
    pub fn spawn(case: &Case, ranks: usize, cores: Option<usize>, venue: Venue) -> Result<Self> {
        let mut team = Self {
            workers: Vec::new(),
            log: tempfile::tempfile()?,
            address: Ipv4Addr::LOCALHOST.into(),
            starts_in_order: matches!(venue, Venue::Here(None) | Venue::Across(_, None)),
        };
        if let Venue::Across(..) = venue {
            team.address = CappedLink::address(1);
        }
        let mut followers = Vec::new().into_iter();
        if let Venue::Job(leader) = venue {
            let sockets = leader.workers(case, ranks)?;
            team.address = sockets[0].peer_addr()?.ip();
            followers = sockets.into_iter();
        }
        for rank in 0..ranks {
            let (socket, process) = match venue {
                Venue::Job(_) if rank > 0 => (followers.next().context("a task is missing")?.into(), None),
                Venue::With(remote) if rank == 1 => {
                    team.address = remote.ip().unwrap_or(team.address);
                    (remote.worker()?, None)
                }
                _ => team.start(case, rank, cores, venue)?,
            };
            team.workers.push(Worker { process, line: Line::new(socket) });
        }
        team.set_patience(PATIENCE)?;
        Ok(team)
    }

    pub fn set_patience(&self, limit: Duration) -> Result<()> {
        self.workers.iter().try_for_each(|worker| worker.line.set_patience(limit))
    }

    fn start(
        &self,
        case: &Case,
        rank: usize,
        cores: Option<usize>,
        venue: Venue,
    ) -> Result<(OwnedFd, Option<Child>)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = worker_command(theirs.into())?;
        command.stdout(self.log.try_clone()?).stderr(self.log.try_clone()?);
        match venue {
            Venue::Here(mps) => as_own_machine(&mut command, rank, mps),
            Venue::Across(link, mps) => as_own_machine(link.place(&mut command, rank)?, rank, mps),
            Venue::With(_) => as_own_machine(&mut command, rank, None),
            Venue::Job(_) => command.envs(REPORTING),
        };
        if let Some(cores) = cores {
            pin(&mut command, rank, cores)?;
        }
        command.env("PUTLANE_VERBOSE", "1").envs(case.variables.iter().cloned());
        Ok((ours.into(), Some(command.spawn().context("starting a worker")?)))
    }

    /// Connects the workers, and returns how the first describes what it runs on.
    pub fn connect(&mut self, case: &Case, largest: usize, payload: Payload) -> Result<String> {
        let (ranks, address) = (self.workers.len(), self.address);
        let mut contacts: Vec<Vec<u8>> = Vec::new();
        for rank in 0..ranks {
            let start = Start { carrier: case.carrier.clone(), rank, ranks, largest, payload, address };
            self.workers[rank].line.say(&start)?;
            if self.starts_in_order {
                contacts.extend(self.answers(rank..rank + 1)?);
            }
        }
        contacts.extend(self.answers(contacts.len()..ranks)?);
        Ok(self.ask(&contacts)?.swap_remove(0))
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &impl Serialize) -> Result<Vec<T>> {
        self.workers.iter_mut().try_for_each(|worker| worker.line.say(request))?;
        self.answers(0..self.workers.len())
    }

    fn answers<T: DeserializeOwned>(&mut self, ranks: Range<usize>) -> Result<Vec<T>> {
        let hear = |rank: usize| {
            self.workers[rank].line.hear().with_context(|| format!("rank {rank} gave no answer"))
        };
        ranks.map(hear).collect()
    }

    pub fn finish(&mut self) -> Result<()> {
        self.ask::<()>(&WorkerRequest::Finish)?;
        for process in self.workers.iter_mut().filter_map(|worker| worker.process.as_mut()) {
            ensure!(ends_within(process, PATIENCE), "a worker did not end well");
        }
        Ok(())
    }

    /// Ends the workers, and returns what they printed.
    pub fn into_log(mut self) -> Result<String> {
        self.kill();
        let mut bytes = Vec::new();
        self.log.rewind()?;
        self.log.read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    fn kill(&mut self) {
        for mut process in self.workers.drain(..).filter_map(|worker| worker.process) {
            ends_within(&mut process, Duration::ZERO);
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.kill();
    }
}
