//! A benchmark whose ranks are the tasks of mpirun or srun.
//!
//! Task 0 leads. It leaves its address in a file, and the others call it once for each case. The connection of each
//! then becomes that of a worker.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{Seek, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use putlane_platform::devices;
use putlane_platform::os::random;
use putlane_platform::settings::variable;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};

use super::cases::Case;
use super::messages::Line;
use super::process::{ends_within, worker_command};
use putlane_platform::launcher::LauncherTask;

/// Tasks start at different times, and a shared file system shows a new file late.
const START_PATIENCE: Duration = Duration::from_secs(120);
const GREETING_PATIENCE: Duration = Duration::from_secs(10);
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// They tell one job from another that starts in the same directory.
const JOB_NAMES: [&str; 4] = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID"];

/// Only the job's user can read it. Each side proves that it has, since a worker loads the library that it is told to.
#[derive(Clone, Serialize, Deserialize)]
struct LeaderContact {
    address: SocketAddr,
    follower_secret: [u8; 16],
    leader_secret: [u8; 16],
}

fn contact_file(directory: &Path) -> PathBuf {
    let job = BuildHasherDefault::<DefaultHasher>::default().hash_one(JOB_NAMES.map(variable));
    directory.join(format!(".putlane-bench-{job:016x}"))
}

/// The others end when this is dropped.
pub struct Leader {
    listener: TcpListener,
    contact: LeaderContact,
    file: PathBuf,
}

impl Leader {
    pub fn invite(directory: &Path) -> Result<Self> {
        let ip = devices::discover()?[0].address.context("NCCL_SOCKET_IFNAME selects no interface")?;
        let listener = TcpListener::bind((ip, 0)).with_context(|| format!("listening at {ip}"))?;
        let contact = LeaderContact {
            address: listener.local_addr()?,
            follower_secret: random()?,
            leader_secret: random()?,
        };
        let file = contact_file(directory);
        let write = || -> Result<()> {
            let mut draft = tempfile::NamedTempFile::new_in(directory)?;
            draft.write_all(&serde_json::to_vec(&contact)?)?;
            Ok(draft.persist(&file).map(drop)?)
        };
        write().with_context(|| format!("writing {}", file.display()))?;
        Ok(Self { listener, contact, file })
    }

    /// A socket to a new worker in each of the other tasks, by rank.
    pub fn workers(&self, case: &Case, ranks: usize) -> Result<Vec<TcpStream>> {
        let (deadline, mut sockets) =
            (Instant::now() + START_PATIENCE, Vec::from_iter((1..ranks).map(|_| None)));
        while let Some(absent) = sockets.iter().position(Option::is_none) {
            let advice =
                "all tasks must see the directory of --job, and reach the first's NCCL_SOCKET_IFNAME";
            ensure!(Instant::now() < deadline, "task {} did not call; {advice}", absent + 1);
            if rustix::io::retry_on_intr(|| {
                poll(&mut [PollFd::new(&self.listener, PollFlags::IN)], Some(&TICK))
            })? > 0
                && let Ok((socket, _)) = self.listener.accept()
                && let Ok(rank) = self.welcome(&socket, case, ranks)
            {
                sockets[rank - 1] = Some(socket);
            }
        }
        Ok(sockets.into_iter().flatten().collect())
    }

    /// Returns the caller's rank, once it has stopped reading, so that its worker misses nothing.
    fn welcome(&self, socket: &TcpStream, case: &Case, ranks: usize) -> Result<usize> {
        let mut line = Line::new(socket.try_clone()?.into());
        line.set_patience(GREETING_PATIENCE)?;
        let (secret, rank): ([u8; 16], usize) = line.hear()?;
        ensure!(secret == self.contact.follower_secret && (1..ranks).contains(&rank));
        line.say(&(self.contact.leader_secret, &case.name))?;
        line.hear::<()>().map(|()| rank)
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.file);
    }
}

/// Runs a worker for each case that the leader names, until that has gone.
pub fn follow(directory: &Path, task: LauncherTask, cases: &[Case]) -> Result<ExitCode> {
    let (file, deadline) = (contact_file(directory), Instant::now() + START_PATIENCE);
    // The file may be missing yet, or left over from a job that was killed.
    let first_call = || -> Result<_> {
        let contact: LeaderContact = serde_json::from_slice(&fs::read(&file)?)?;
        Ok((call(&contact, task, Some(GREETING_PATIENCE))?, contact))
    };
    let (mut order, contact) = loop {
        match first_call() {
            Ok(answer) => break answer,
            Err(cause) if Instant::now() > deadline => {
                bail!("reaching task 0 by {}: {cause:#}", file.display())
            }
            Err(_) => std::thread::sleep(Duration::from_millis(100)),
        }
    };
    loop {
        let (socket, name) = order;
        work(
            socket,
            cases.iter().find(|case| case.name == name).context("the tasks have different arguments")?,
        )?;
        let Ok(next) = call(&contact, task, None) else { return Ok(ExitCode::SUCCESS) };
        order = next;
    }
}

/// Returns the connection, and the name of its case.
fn call(
    contact: &LeaderContact,
    task: LauncherTask,
    patience: Option<Duration>,
) -> Result<(OwnedFd, String)> {
    let socket = TcpStream::connect_timeout(&contact.address, GREETING_PATIENCE)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    socket.set_read_timeout(patience)?;
    let mut line = Line::new(socket.try_clone()?.into());
    line.say(&(contact.follower_secret, task.rank))?;
    let (secret, name): ([u8; 16], String) = line.hear()?;
    ensure!(secret == contact.leader_secret, "another program listens at {}", contact.address);
    socket.set_read_timeout(None)?;
    line.say(&())?;
    Ok((socket.into(), name))
}

/// What the worker prints is shown only if it fails.
fn work(socket: OwnedFd, case: &Case) -> Result<()> {
    let (mut command, mut log) = (worker_command(socket.try_clone()?)?, tempfile::tempfile()?);
    command.envs(case.variables.iter().cloned()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    let mut worker = command.spawn().context("starting a worker")?;
    // A worker that waits inside NCCL does not notice that the leader has given the case up.
    let is_given_up =
        || poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&TICK)).is_ok_and(|ready| ready > 0);
    while worker.try_wait()?.is_none() && !is_given_up() {}
    if !ends_within(&mut worker, GREETING_PATIENCE) {
        log.rewind()?;
        std::io::copy(&mut log, &mut std::io::stderr())?;
    }
    Ok(())
}
