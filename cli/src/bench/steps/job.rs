//! Runs the ranks of one job, started as a user would start them, and gathers their figures.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use putlane_core::base::lanes::LaneId;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::plan::StepPlan;
use super::setups::{JobMode, RankLayout};
use crate::bench::cases::{LOOPBACK, NEVER_IMPORTS};
use crate::bench::counters::SentBytes;
use crate::bench::link::{CARD, CappedLink};
use crate::bench::measure::check_transport;
use crate::bench::mps::Mps;
use crate::bench::process::{ends_within, tied_to_us};
use crate::bench::team::as_own_machine;

const PROGRAM: &str = include_str!("rank.py");
/// The time for starting PyTorch, and for one step of every workload.
const PATIENCE: [Duration; 2] = [Duration::from_secs(120), Duration::from_secs(10)];
/// No workload's step sends more than this from one rank.
const MOST_STEP_BYTES: u64 = 1 << 30;

/// One workload's step.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StepFigure {
    pub milliseconds: f64,
    /// The cores that a rank keeps busy, beside the program's main thread.
    pub cores: f64,
    /// For training, the loss of the last step.
    pub loss: Option<f64>,
    /// On a capped link, the bytes that a rank's card sends in a step.
    pub card_bytes: Option<f64>,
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
    /// In the order of the plan's workloads.
    pub figures: Vec<StepFigure>,
    /// They are not taken on a capped link, where that would take many seconds.
    pub costs: Option<Costs>,
}

#[derive(Serialize)]
pub struct StepOutcome {
    pub name: String,
    pub is_baseline: bool,
    #[serde(flatten)]
    pub sent: SentBytes,
    /// The slowest rank's times, the mean of the ranks' cores, losses and bytes, and the first rank's costs.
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

pub fn run(
    mode: &JobMode,
    plan: &StepPlan,
    link: Option<&CappedLink>,
    mps: Option<&Mps>,
) -> Result<StepOutcome> {
    let scratch = tempfile::tempdir()?;
    let (folder, mut ranks) = (scratch.path(), Ranks(Vec::new()));
    let log = File::options().append(true).create(true).open(folder.join("log"))?;
    fs::write(folder.join("rank.py"), PROGRAM)?;
    for rank in 0..plan.ranks {
        let mut command = launcher(mode)?;
        command.arg(folder.join("rank.py")).arg(folder).args(arguments(plan, rank));
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
        as_own_machine(&mut command, rank, mps);
        match link {
            Some(link) => link.place(&mut command, rank)?.args(["--card", CARD]),
            None => on_loopback(&mut command, rank, plan.layout, folder)?,
        };
        command.envs(mode.settings.iter().cloned());
        ranks.0.push(tied_to_us(&mut command, Signal::KILL).spawn().context("starting python3")?);
    }
    let on_wire =
        plan.cap.map_or(Duration::ZERO, |rate| rate.time_for(MOST_STEP_BYTES * plan.workloads.len() as u64));
    let has_succeeded =
        ranks.succeed_within(PATIENCE[0] + (PATIENCE[1] + on_wire) * (plan.warm_up + plan.steps) as u32)?;
    drop(ranks);
    let log = String::from_utf8_lossy(&fs::read(folder.join("log"))?).into_owned();
    ensure!(
        has_succeeded,
        "a rank failed or took too long; it needs python3 with PyTorch 2.6 or later\n{log}"
    );
    if mode.is_nccl_shm {
        check_transport(&log, "SHM")?;
    }
    let (sent, is_baseline) = (SentBytes::in_log(&log), mode.options.is_none());
    ensure!(sent.bytes_by_lane.is_empty() == is_baseline, "its data took the wrong network\n{log}");
    let is_all_on_tcp = sent.bytes_by_lane.keys().all(|lane| lane == LaneId::Tcp.name());
    ensure!(link.is_none() || is_all_on_tcp, "its data took another lane than tcp\n{log}");
    Ok(StepOutcome { name: mode.name.clone(), is_baseline, sent, measured: gather(folder, plan.ranks)? })
}

/// What follows the folder on rank.py's command line.
fn arguments(plan: &StepPlan, rank: usize) -> impl Iterator<Item = String> {
    let numbers = [rank, plan.ranks, plan.warm_up, plan.steps].map(|number| number.to_string());
    let workloads = plan.workloads.iter().filter_map(ValueEnum::to_possible_value);
    numbers.into_iter().chain(workloads.map(|workload| workload.get_name().into()))
}

/// Gives a rank the directory of its node, within the job's folder.
fn on_loopback<'a>(
    command: &'a mut Command,
    rank: usize,
    layout: RankLayout,
    folder: &Path,
) -> Result<&'a mut Command> {
    let node = folder.join(format!("node-{}", if layout == RankLayout::TwoNodes { rank / 2 } else { 0 }));
    fs::create_dir_all(&node)?;
    command.env("PUTLANE_DIR", node).envs(LOOPBACK.iter().copied());
    Ok(command.envs((layout == RankLayout::Staged).then_some(NEVER_IMPORTS)))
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
        let mean = |value: fn(StepFigure) -> Option<f64>| {
            Some(figures().map(value).sum::<Option<f64>>()? / ranks as f64)
        };
        StepFigure {
            milliseconds: figures().map(|figure| figure.milliseconds).fold(0.0, f64::max),
            cores: figures().map(|figure| figure.cores).sum::<f64>() / ranks as f64,
            loss: mean(|figure| figure.loss),
            card_bytes: mean(|figure| figure.card_bytes),
        }
    };
    let figures = (0..all[0].figures.len()).map(combine).collect();
    Ok(Figures { runs_on: all[0].runs_on.clone(), figures, costs: all[0].costs })
}
