//! Runs the ranks of one job, started as a user would start them, and gathers their figures.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::setups::{JobMode, NCCL_SHM, RankLayout};
use crate::bench::cases::{LOOPBACK, NEVER_IMPORTS, ON_ONE_MACHINE};
use crate::bench::measure::{bytes_by_lane, check_transport};
use crate::bench::mps::Mps;
use crate::bench::process::{ends_within, tied_to_us};
use crate::bench::team::as_own_machine;

const PROGRAM: &str = include_str!("rank.py");
/// The time for starting PyTorch, and for one step of every workload.
const PATIENCE: [Duration; 2] = [Duration::from_secs(120), Duration::from_secs(10)];

/// One workload's step.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StepFigure {
    pub milliseconds: f64,
    /// The cores that a rank keeps busy, beside the program's main thread.
    pub cores: f64,
    /// For training, the loss of the last step.
    pub loss: Option<f64>,
}

/// What one rank holds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Costs {
    /// GPU memory outside PyTorch's allocator: the contexts, their code, and NCCL's buffers.
    pub gpu_mib: f64,
    /// What one more process group adds.
    pub group_gpu_mib: f64,
    pub group_descriptors: i64,
}

/// What a rank writes.
#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub runs_on: String,
    /// In the order of [`WORKLOADS`](super::report::WORKLOADS).
    pub figures: Vec<StepFigure>,
    pub costs: Costs,
}

#[derive(Serialize)]
pub struct StepOutcome {
    pub name: &'static str,
    pub is_baseline: bool,
    pub bytes_by_lane: BTreeMap<String, u64>,
    /// The slowest rank's times, the mean of the ranks' cores and losses, and the first rank's costs.
    #[serde(flatten)]
    pub measured: Figures,
}

/// Dropping them ends them.
struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|rank| _ = ends_within(rank, Duration::ZERO));
    }
}

pub fn run(mode: &JobMode, layout: RankLayout, steps: usize, mps: Option<&Mps>) -> Result<StepOutcome> {
    let (scratch, count) = (tempfile::tempdir()?, if layout == RankLayout::TwoNodes { 4 } else { 2 });
    let (folder, mut ranks) = (scratch.path(), Ranks(Vec::new()));
    let log = File::options().append(true).create(true).open(folder.join("log"))?;
    fs::write(folder.join("rank.py"), PROGRAM)?;
    for rank in 0..count {
        let node = folder.join(format!("node-{}", rank / 2));
        fs::create_dir_all(&node)?;
        let mut command = launcher(mode)?;
        command.arg(folder.join("rank.py")).args([rank, count].map(|number| number.to_string()));
        command.arg(folder).arg(steps.to_string());
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
        as_own_machine(&mut command, rank, mps).env("PUTLANE_DIR", node);
        command.envs(ON_ONE_MACHINE.iter().copied().filter(|_| mode.name == NCCL_SHM));
        command.envs(LOOPBACK.iter().chain(mode.settings).copied());
        command.envs((layout == RankLayout::Staged).then_some(NEVER_IMPORTS));
        ranks.0.push(tied_to_us(&mut command, Signal::KILL).spawn().context("starting python3")?);
    }
    let has_succeeded = ranks.succeed_within(PATIENCE[0] + PATIENCE[1] * steps as u32)?;
    drop(ranks);
    let log = String::from_utf8_lossy(&fs::read(folder.join("log"))?).into_owned();
    ensure!(
        has_succeeded,
        "a rank failed or took too long; it needs python3 with PyTorch 2.6 or later\n{log}"
    );
    if mode.name == NCCL_SHM {
        check_transport(&log, "SHM")?;
    }
    let (bytes_by_lane, is_baseline) = (bytes_by_lane(&log), mode.options.is_none());
    ensure!(bytes_by_lane.is_empty() == is_baseline, "its data took the wrong network\n{log}");
    Ok(StepOutcome { name: mode.name, is_baseline, bytes_by_lane, measured: gather(folder, count)? })
}

fn launcher(mode: &JobMode) -> Result<Command> {
    let Some(options) = mode.options else { return Ok(Command::new("python3")) };
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("run").args(options).args(["--", "python3"]);
    Ok(command)
}

impl Ranks {
    /// Returns as soon as one has failed, since the others would wait for it.
    fn succeed_within(&mut self, limit: Duration) -> Result<bool> {
        let began = Instant::now();
        while began.elapsed() < limit {
            let statuses = self.0.iter_mut().map(Child::try_wait).collect::<Result<Vec<_>, _>>()?;
            let has_failed = statuses.iter().flatten().any(|status| !status.success());
            if has_failed || statuses.iter().all(Option::is_some) {
                return Ok(!has_failed);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(false)
    }
}

fn gather(folder: &Path, ranks: usize) -> Result<Figures> {
    let read = |rank: usize| -> Result<Figures> {
        Ok(serde_json::from_slice(&fs::read(folder.join(format!("{rank}.json")))?)?)
    };
    let all = (0..ranks).map(read).collect::<Result<Vec<_>>>()?;
    let combine = |workload: usize| {
        let figures = || all.iter().map(move |rank| rank.figures[workload]);
        StepFigure {
            milliseconds: figures().map(|figure| figure.milliseconds).fold(0.0, f64::max),
            cores: figures().map(|figure| figure.cores).sum::<f64>() / ranks as f64,
            loss: figures().map(|figure| figure.loss).sum::<Option<f64>>().map(|sum| sum / ranks as f64),
        }
    };
    let figures = (0..all[0].figures.len()).map(combine).collect();
    Ok(Figures { runs_on: all[0].runs_on.clone(), figures, costs: all[0].costs })
}
