//! `putlane bench`: runs each case in fresh processes, one a rank, and compares the cases of one run.

mod cases;
mod counters;
mod job;
mod link;
mod measure;
mod messages;
mod mps;
mod options;
mod payload;
mod plot;
mod process;
mod questions;
mod remote;
mod report;
mod steps;
mod table;
mod team;
pub mod worker;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use putlane_core::base::lanes::LaneId;
use putlane_platform::cuda;
use putlane_platform::settings::Settings;
use serde::Serialize;

use self::cases::{Case, Suite};
use self::job::Leader;
use self::link::{CappedLink, MOST_RANKS};
use self::measure::BenchPlan;
use self::messages::{BenchOperation, Carrier};
use self::mps::Mps;
pub use self::options::Options;
use self::options::named_or;
use self::payload::Payload;
pub use self::process::ends_within;
pub use self::questions::{as_flags, with_questions};
use self::remote::Remote;
use self::report::Report;
use self::team::Venue;
use crate::site::Site;
use putlane_platform::launcher::LauncherTask;

/// The exit status where this system lets no capped link be made. Test harnesses take it for a skip.
const NO_LINK: u8 = 77;
/// On a capped link, a longer message takes seconds and shows nothing new.
const LONGEST_ON_LINK: u64 = 16 << 20;

pub fn main(options: &Options) -> Result<ExitCode> {
    Settings::from_env()?;
    if let Some(address) = &options.listen {
        return remote::serve(address);
    }
    ensure!(options.svg.is_none() || options.nccl_library.len() <= 1, "--svg plots one library at a time");
    ensure!(options.svg.is_none() || options.link.len() <= 1, "--svg plots one rate at a time");
    let ranks = usize::from(options.ranks);
    ensure!(options.link.is_empty() || ranks <= MOST_RANKS, "--link joins at most {MOST_RANKS} ranks");
    match CappedLink::for_each(&options.link, ranks) {
        Ok(links) if options.steps => time_steps(options, &links),
        Ok(links) => time_messages(options, &links),
        Err(cause) => {
            eprintln!("putlane: skipped the capped link: {cause:#}");
            Ok(NO_LINK.into())
        }
    }
}

fn time_messages(options: &Options, links: &[CappedLink]) -> Result<ExitCode> {
    let suites = suites(options)?;
    let cases = |suite: &Suite| match &options.connect {
        Some(address) => Ok(suite.cases_between_hosts(address, options.sockets)),
        None if options.job.is_some() => suite.cases_of_job(&options.cases),
        None if !links.is_empty() => suite.cases_on_link(&options.cases),
        None => suite.cases(&options.cases),
    };
    let cases = suites.iter().map(cases).collect::<Result<Vec<_>>>()?;
    if suites[0] != Suite::HostMemory {
        cuda::driver::get().context("this benchmark needs a GPU")?;
    }
    let mut plan = plan(options, &suites[0]);
    if let Some(directory) = &options.job {
        let task = LauncherTask::find()
            .filter(|task| task.ranks > 1)
            .context("this benchmark needs two tasks or more of mpirun or srun")?;
        ensure!(options.nccl || task.ranks == 2, "without --nccl, this benchmark takes two tasks");
        if task.rank > 0 {
            return job::follow(directory, task, &cases[0]);
        }
        plan.ranks = task.ranks;
    }
    check_files(options)?;
    let reports = measure_all(options, &plan, &cases, links)?;
    // A run with no figure at all must not replace those of an earlier one.
    if reports.iter().any(|report| !report.cases.is_empty()) {
        write_files(options, &reports)?;
    }
    let has_failed = reports.iter().any(|report| !report.failures.is_empty());
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn time_steps(options: &Options, links: &[CappedLink]) -> Result<ExitCode> {
    let modes =
        if links.is_empty() { steps::modes(&options.cases) } else { steps::modes_on_link(&options.cases) }?;
    cuda::driver::get().context("this benchmark needs a GPU")?;
    check_files(options)?;
    let mps = if options.no_mps { None } else { Mps::start()? };
    let (mut out, mut reports) = (std::io::stdout(), Vec::new());
    for link in each_or_none(links) {
        let report =
            steps::measure(&modes, options.step_plan(link.map(|link| link.rate)), link, mps.as_ref());
        if !reports.is_empty() {
            writeln!(out)?;
        }
        report.print(&mut out)?;
        reports.push(report);
        // A slow link takes minutes, so a run that is cut short keeps the rates that it has finished.
        if reports.iter().any(|report| !report.cases.is_empty()) {
            write_json(options, &reports)?;
        }
    }
    let has_failed = reports.iter().any(|report| !report.failures.is_empty());
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// The link of each run. Without any, there is one run.
fn each_or_none(links: &[CappedLink]) -> impl Iterator<Item = Option<&CappedLink>> {
    links.iter().map(Some).chain(links.is_empty().then_some(None))
}

/// A path that cannot be written should not cost a whole run.
fn check_files(options: &Options) -> Result<()> {
    let mut paths = [&options.json, &options.svg].into_iter().flatten();
    paths.try_for_each(|path| try_writing(path).with_context(|| format!("writing {}", path.display())))
}

/// One suite, or one for each NCCL library.
fn suites(options: &Options) -> Result<Vec<Suite>> {
    let nccl = |named: Option<&Path>| crate::nccl_library::find(named).map(Suite::Nccl);
    match (options.nccl, options.gpu) {
        (true, _) if options.nccl_library.is_empty() => Ok(vec![nccl(None)?]),
        (true, _) => options.nccl_library.iter().map(|path| nccl(Some(path))).collect(),
        (_, true) => Ok(vec![Suite::GpuMemory]),
        _ => Ok(vec![Suite::HostMemory]),
    }
}

fn plan(options: &Options, suite: &Suite) -> BenchPlan {
    let mut usual_sizes = suite.sizes();
    usual_sizes.retain(|&bytes| options.link.is_empty() || bytes <= LONGEST_ON_LINK);
    let mut sizes = named_or(&options.sizes, &usual_sizes);
    sizes.sort_unstable();
    BenchPlan {
        operations: named_or(&options.operations, &suite.operations()),
        sizes,
        payload: options.payload(),
        batches: options.batches(),
        in_graph: options.graph,
        ranks: options.ranks.into(),
        own_cores: options.cores.map(usize::from),
        idle: options.idle,
        cold: options.cold,
    }
}

/// Measures each list of cases on each link, and prints its report as soon as it is known.
fn measure_all(
    options: &Options,
    plan: &BenchPlan,
    lists: &[Vec<Case>],
    links: &[CappedLink],
) -> Result<Vec<Report>> {
    let leader = options.job.as_deref().map(Leader::invite).transpose()?;
    let mps = if options.nccl && !options.no_mps && leader.is_none() { Mps::start()? } else { None };
    let remote = options.connect.as_ref().map(Remote::reach).transpose()?;
    let mut out = std::io::stdout();
    let mut reports = Vec::new();
    for (cases, link) in lists.iter().flat_map(|cases| each_or_none(links).map(move |link| (cases, link))) {
        let venue = match (&remote, &leader, link) {
            (Some(remote), ..) => Venue::With(remote),
            (_, Some(leader), _) => Venue::Job(leader),
            (.., Some(link)) => Venue::Across(link, mps.as_ref()),
            _ => Venue::Here(mps.as_ref()),
        };
        match &cases[0].carrier {
            Carrier::Nccl(library) if lists.len() > 1 => writeln!(out, "\n== {}", library.display())?,
            _ if !reports.is_empty() => writeln!(out)?,
            _ => {}
        }
        let mut report = run(cases, plan, venue)?;
        report.site = leader.is_some().then(Site::describe);
        report.print(&mut out)?;
        if remote.is_some() || leader.is_some() {
            for line in report.cases.iter().flat_map(|case| &case.log) {
                writeln!(out, "{line}")?;
            }
        }
        reports.push(report);
    }
    Ok(reports)
}

/// Finds out whether a file can be written, and leaves it as it was.
fn try_writing(path: &Path) -> std::io::Result<()> {
    let was_there = path.symlink_metadata().is_ok();
    std::fs::File::options().append(true).create(true).open(path)?;
    if was_there { Ok(()) } else { std::fs::remove_file(path) }
}

fn write_json(options: &Options, reports: &[impl Serialize]) -> Result<()> {
    let Some(path) = &options.json else { return Ok(()) };
    let text = match reports {
        [report] if options.link.len() <= 1 => serde_json::to_string_pretty(report)?,
        _ => serde_json::to_string_pretty(reports)?,
    };
    Ok(std::fs::write(path, text + "\n")?)
}

fn write_files(options: &Options, reports: &[Report]) -> Result<()> {
    write_json(options, reports)?;
    if let Some(path) = &options.svg {
        std::fs::write(path, plot::svg(&reports[0])?)?;
    }
    Ok(())
}

/// Streams verified data on one lane between two processes here, and returns the GB/s.
pub fn try_lane(lane: LaneId) -> Result<f64> {
    const BYTES: u64 = 1 << 20;
    let suite =
        if matches!(lane, LaneId::Cuda | LaneId::CudaStaged) { Suite::GpuMemory } else { Suite::HostMemory };
    let plan = BenchPlan {
        operations: vec![BenchOperation::Stream],
        sizes: vec![BYTES],
        payload: Payload::Random,
        batches: 1,
        in_graph: false,
        ranks: 2,
        own_cores: None,
        idle: false,
        cold: None,
    };
    let outcome = measure::case(&suite.case_on(lane)?, &plan, Venue::Here(None), &ProgressBar::hidden())?;
    Ok(BYTES as f64 / outcome.figures[0].microseconds / 1e3)
}

fn run(cases: &[Case], plan: &BenchPlan, venue: Venue) -> Result<Report> {
    let steps = plan.operations.len() * plan.sizes.len();
    let progress = ProgressBar::new((cases.len() * steps) as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    let mut report = Report::new(plan, venue.cap());
    let take_turns = cases.iter().any(|case| case.has_kernels)
        && matches!(venue, Venue::Here(None))
        && !mps::is_running()
        && (cuda::driver::get()?.count_gpus()? as usize) < plan.ranks;
    for (index, case) in cases.iter().enumerate() {
        progress.set_position((index * steps) as u64);
        progress.set_message(case.name.clone());
        if progress.is_hidden() {
            eprintln!("[{}/{}] {}", index + 1, cases.len(), case.name);
        }
        match case.unavailable(plan.ranks, take_turns) {
            Some(reason) => report.skipped.push(format!("{}: {reason}", case.name)),
            None => match measure::case(case, plan, venue, &progress) {
                Ok(outcome) => report.cases.push(outcome),
                Err(error) => report.failures.push(format!("{}: {error:#}", case.name)),
            },
        }
    }
    progress.finish_and_clear();
    Ok(report)
}
