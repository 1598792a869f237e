//! A private MPS daemon, without which ranks on one GPU take turns of milliseconds.

use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use putlane_platform::settings::variable;
use rustix::process::Signal;
use tempfile::TempDir;

use super::process::{ends_within, tied_to_us};

const PATIENCE: Duration = Duration::from_secs(10);

/// Dropping it stops the daemon.
pub struct Mps {
    daemon: Child,
    folder: TempDir,
}

fn variables(folder: &Path) -> [(&'static str, &Path); 2] {
    [("CUDA_MPS_PIPE_DIRECTORY", folder), ("CUDA_MPS_LOG_DIRECTORY", folder)]
}

/// Whether the user runs a daemon, which then has a control socket in its pipe directory.
pub fn is_running() -> bool {
    let pipes = Some(variable("CUDA_MPS_PIPE_DIRECTORY")).filter(|folder| !folder.is_empty());
    Path::new(pipes.as_deref().unwrap_or("/tmp/nvidia-mps")).join("control").exists()
}

fn control(folder: &Path) -> Command {
    let mut command = Command::new("nvidia-cuda-mps-control");
    command.envs(variables(folder)).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

impl Mps {
    /// `None` if the user runs a daemon already, or this machine has no MPS.
    pub fn start() -> Result<Option<Self>> {
        if is_running() {
            return Ok(None);
        }
        let folder = tempfile::Builder::new().prefix("putlane-mps").tempdir()?;
        let daemon = match tied_to_us(control(folder.path()).arg("-f"), Signal::TERM).spawn() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                eprintln!(
                    "putlane: there is no nvidia-cuda-mps-control, so ranks on one GPU will take turns"
                );
                return Ok(None);
            }
            spawned => spawned.context("starting MPS")?,
        };
        let (mut mps, deadline) = (Self { daemon, folder }, Instant::now() + PATIENCE);
        while !mps.folder.path().join("control").exists() {
            let is_starting = mps.daemon.try_wait()?.is_none() && Instant::now() < deadline;
            ensure!(is_starting, "the MPS daemon did not start; --no-mps runs without one");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(Some(mps))
    }

    pub fn variables(&self) -> [(&'static str, &Path); 2] {
        variables(self.folder.path())
    }
}

impl Drop for Mps {
    fn drop(&mut self) {
        if let Ok(mut client) = control(self.folder.path()).stdin(Stdio::piped()).spawn() {
            if let Some(mut input) = client.stdin.take() {
                let _ = input.write_all(b"quit -t 3\n");
            }
            ends_within(&mut client, PATIENCE);
        }
        ends_within(&mut self.daemon, PATIENCE);
    }
}
