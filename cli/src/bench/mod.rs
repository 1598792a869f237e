//! `putlane bench`: runs each case in fresh processes, one a rank, and compares the cases of one run.

mod cases;
mod job;
mod measure;
mod messages;
mod mps;
mod plot;
mod process;
mod remote;
mod report;
mod steps;
mod table;
mod team;
pub mod worker;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use putlane_core::base::lanes::LaneId;
use putlane_core::base::values;
use putlane_platform::cuda;
use putlane_platform::settings::Settings;

use self::cases::{Case, Suite};
use self::job::Leader;
use self::measure::BenchPlan;
use self::messages::{BenchOperation, Carrier};
use self::mps::Mps;
pub use self::process::ends_within;
use self::remote::{BenchAddress, Remote};
use self::report::Report;
use self::team::Venue;
use crate::launcher::LauncherTask;
use crate::site::Site;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("on_nccl").args(["nccl", "steps"])))]
pub struct Options {
    /// Times whole PyTorch steps under each mode of `putlane run`, beside default and tuned Socket
    #[arg(long, conflicts_with_all = ["gpu", "idle", "cold", "connect", "sizes", "svg", "ranks", "nccl_library"])]
    steps: bool,
    /// Where the ranks of those steps are [default: one-machine]
    #[arg(long, requires = "steps", ignore_case = true)]
    layout: Option<steps::RankLayout>,
    /// Runs real NCCL on the GPU, beside default and tuned Socket
    #[arg(long)]
    nccl: bool,
    /// Sends into GPU memory through the plugin's ABI, with and without a kernel spinning there
    #[arg(long, conflicts_with = "nccl")]
    gpu: bool,
    /// Also measures what idle connections cost
    #[arg(long, conflicts_with = "gpu")]
    idle: bool,
    /// Also times the first 100 operations of this size, and 100 after a silence
    #[arg(long, value_name = "SIZE", value_parser = size)]
    cold: Option<u64>,
    /// Runs this case instead of all; settings may follow its name, as in 'shm PUTLANE_COPY_THREADS=0'
    #[arg(long = "case", value_name = "CASE")]
    cases: Vec<String>,
    /// Waits for one benchmark from another host or container, at HOST:PORT or at a path that both see
    #[arg(long, value_name = "ADDRESS", exclusive = true)]
    listen: Option<BenchAddress>,
    /// Measures between here and the side that listens there, and says which lane it got and why
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["nccl", "idle", "cases"])]
    connect: Option<BenchAddress>,
    /// Runs as the tasks of mpirun or srun, which meet in a directory that all see. With --nccl, it compares putlane with
    /// NCCL's own IB transport
    #[arg(long, value_name = "DIRECTORY", num_args = 0..=1, default_missing_value = ".")]
    #[arg(conflicts_with_all = ["connect", "steps", "gpu", "idle", "ranks"])]
    job: Option<PathBuf>,
    /// Also measures this many plain sockets side by side
    #[arg(long, requires = "connect", value_name = "COUNT", value_parser = clap::value_parser!(u8).range(2..=4))]
    sockets: Option<u8>,
    /// NCCL's operations [default: all-reduce,send-recv]
    #[arg(long, requires = "nccl", value_delimiter = ',', ignore_case = true)]
    operations: Vec<BenchOperation>,
    /// Replays NCCL's calls from a CUDA graph
    #[arg(long, requires = "nccl", conflicts_with = "cold")]
    graph: bool,
    /// Message sizes, such as 8,64K,1M. That of a collective is its longer buffer's
    #[arg(long, value_delimiter = ',', value_parser = size)]
    sizes: Vec<u64>,
    /// Timed batches, or steps, for each figure
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    batches: u16,
    /// NCCL's ranks, which take the visible GPUs in turn
    #[arg(long, requires = "nccl", default_value_t = 2, value_parser = clap::value_parser!(u16).range(2..=64))]
    ranks: u16,
    /// NCCL's library, or several to measure in turn [default: the system's, else that of the PyTorch which python3 finds]
    #[arg(long, requires = "nccl", value_name = "FILE", num_args = 1..)]
    nccl_library: Vec<PathBuf>,
    /// Starts no MPS daemon for NCCL's ranks
    #[arg(long, requires = "on_nccl")]
    no_mps: bool,
    /// Writes every figure to a JSON file; with several NCCL libraries, as a list with a report for each
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Writes a plot to an SVG file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

fn size(text: &str) -> Result<u64, &'static str> {
    values::size(text)
        .filter(|bytes| (4..=1 << 30).contains(bytes) && bytes % 4 == 0)
        .ok_or("a size is a multiple of 4 bytes, up to 1G")
}

pub fn main(options: &Options) -> Result<ExitCode> {
    Settings::from_env()?;
    if let Some(address) = &options.listen {
        return remote::serve(address);
    }
    if options.steps {
        return time_steps(options);
    }
    ensure!(options.svg.is_none() || options.nccl_library.len() <= 1, "--svg plots one library at a time");
    let suites = suites(options)?;
    let cases = |suite: &Suite| match &options.connect {
        Some(address) => Ok(suite.cases_between_hosts(address, options.sockets)),
        None if options.job.is_some() => suite.cases_of_job(&options.cases),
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
            .context("--job needs two tasks or more of mpirun or srun")?;
        ensure!(options.nccl || task.ranks == 2, "without --nccl, --job takes two tasks");
        if task.rank > 0 {
            return job::follow(directory, task, &cases[0]);
        }
        plan.ranks = task.ranks;
    }
    check_files(options)?;
    let reports = measure_all(options, &plan, &cases)?;
    // A run with no figure at all must not replace those of an earlier one.
    if reports.iter().any(|report| !report.cases.is_empty()) {
        write_files(options, &reports)?;
    }
    let has_failed = reports.iter().any(|report| !report.failures.is_empty());
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn time_steps(options: &Options) -> Result<ExitCode> {
    let modes = steps::modes(&options.cases)?;
    cuda::driver::get().context("this benchmark needs a GPU")?;
    check_files(options)?;
    let mps = if options.no_mps { None } else { Mps::start()? };
    let report =
        steps::measure(&modes, options.layout.unwrap_or_default(), options.batches.into(), mps.as_ref());
    report.print(&mut std::io::stdout())?;
    if let Some(path) = options.json.as_ref().filter(|_| !report.cases.is_empty()) {
        std::fs::write(path, serde_json::to_string_pretty(&report)? + "\n")?;
    }
    Ok(if report.failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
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
    let mut sizes = if options.sizes.is_empty() { suite.sizes() } else { options.sizes.clone() };
    sizes.sort_unstable();
    sizes.dedup();
    let named = options
        .operations
        .iter()
        .enumerate()
        .filter(|&(at, named)| !options.operations[..at].contains(named));
    let operations = if options.operations.is_empty() {
        suite.operations().into()
    } else {
        named.map(|(_, &named)| named).collect()
    };
    BenchPlan {
        operations,
        sizes,
        batches: options.batches.into(),
        in_graph: options.graph,
        ranks: options.ranks.into(),
        idle: options.idle,
        cold: options.cold,
    }
}

/// Measures each list of cases, and prints its report as soon as it is known.
fn measure_all(options: &Options, plan: &BenchPlan, lists: &[Vec<Case>]) -> Result<Vec<Report>> {
    let leader = options.job.as_deref().map(Leader::invite).transpose()?;
    let mps = if options.nccl && !options.no_mps && leader.is_none() { Mps::start()? } else { None };
    let remote = options.connect.as_ref().map(Remote::reach).transpose()?;
    let venue = match (&remote, &leader) {
        (Some(remote), _) => Venue::With(remote),
        (_, Some(leader)) => Venue::Job(leader),
        _ => Venue::Here(mps.as_ref()),
    };
    let mut out = std::io::stdout();
    let mut reports = Vec::new();
    for cases in lists {
        if lists.len() > 1
            && let Carrier::Nccl(library) = &cases[0].carrier
        {
            writeln!(out, "\n== {}", library.display())?;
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

fn write_files(options: &Options, reports: &[Report]) -> Result<()> {
    if let Some(path) = &options.json {
        let text = match reports {
            [report] => serde_json::to_string_pretty(report)?,
            _ => serde_json::to_string_pretty(reports)?,
        };
        std::fs::write(path, text + "\n")?;
    }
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
        batches: 1,
        in_graph: false,
        ranks: 2,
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
    let mut report = Report::new(plan);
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
