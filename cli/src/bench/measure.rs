//! Takes the figures of one case.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use indicatif::ProgressBar;
use serde::Serialize;

use super::cases::Case;
use super::counters::{KERNELS, SentBytes, is_counter};
use super::link::LinkRate;
use super::messages::{Batch, BenchOperation, IdleCost, Timing, WorkerRequest};
use super::payload::Payload;
use super::team::{PATIENCE, Venue, Workers};

/// A batch repeats its operation for about this long.
const BATCH_SECONDS: f64 = 0.03;
/// On a capped link, a shorter batch would do little more than fill the sockets' buffers.
const CAPPED_BATCH_SECONDS: f64 = 0.1;

pub struct BenchPlan {
    pub operations: Vec<BenchOperation>,
    /// The message sizes, in ascending order.
    pub sizes: Vec<u64>,
    pub payload: Payload,
    pub batches: usize,
    pub in_graph: bool,
    pub ranks: usize,
    /// The cores to which each rank is kept.
    pub own_cores: Option<usize>,
    pub idle: bool,
    /// The size at which the first operation is also timed cold.
    pub cold: Option<u64>,
}

/// One operation at one size.
#[derive(Serialize)]
pub struct Figure {
    pub operation: BenchOperation,
    pub bytes: u64,
    /// The median over batches of the slowest rank's time for one operation.
    pub microseconds: f64,
    /// The range of the batches, as a fraction of the median.
    pub spread: f64,
    /// The cores that one rank keeps busy.
    pub cores: f64,
}

#[derive(Serialize)]
pub struct Outcome {
    pub name: String,
    /// Whether the other cases are compared with this one.
    pub is_baseline: bool,
    pub runs_on: String,
    #[serde(flatten)]
    pub sent: SentBytes,
    /// What else the workers logged: their choices of lane with the reasons, and any warning.
    pub log: Vec<String>,
    pub figures: Vec<Figure>,
    pub idle: Option<IdleCost>,
    pub cold: Option<Cold>,
}

/// The time of 100 operations, as a multiple of their steady time.
#[derive(Clone, Copy, Serialize)]
pub struct Cold {
    /// After the one that connects.
    pub first: f64,
    pub after_silence: f64,
}

pub fn case(case: &Case, plan: &BenchPlan, venue: Venue, progress: &ProgressBar) -> Result<Outcome> {
    let mut team = Workers::spawn(case, plan.ranks, plan.own_cores, venue)?;
    let outcome = all_figures(&mut team, case, plan, venue.cap(), progress);
    let log = team.into_log()?;
    let mut outcome = outcome.map_err(|error| anyhow!("{error:#}\n{log}"))?;
    outcome.sent = SentBytes::in_log(&log);
    if let Some(transport) = case.transport {
        return check_transport(&log, transport).map(|()| outcome);
    }
    for line in
        log.lines().filter(|line| !(line.is_empty() || is_counter(line) || line.starts_with("NCCL version")))
    {
        if !line.starts_with("putlane: ") {
            progress.suspend(|| eprintln!("{line}"));
        } else if outcome.log.iter().all(|known| known != line) {
            outcome.log.push(line.into());
        }
    }
    if let Some(lane) = case.lane.filter(|_| case.has_kernels) {
        let has_run = outcome.sent.bytes_by_lane.contains_key(&format!("{KERNELS}{}", lane.name()));
        ensure!(has_run, "our kernels did not run over lane {}\n{}", lane.name(), outcome.log.join("\n"));
        return Ok(outcome);
    }
    let busiest =
        outcome.sent.bytes_by_lane.iter().max_by_key(|(_, bytes)| **bytes).map(|(lane, _)| &lane[..]);
    ensure!(
        busiest.is_none() == case.is_baseline && case.lane.is_none_or(|lane| busiest == Some(lane.name())),
        "its data went {}\n{}",
        busiest.map_or("past the plugin".into(), |lane| format!("on lane {lane}")),
        outcome.log.join("\n")
    );
    Ok(outcome)
}

/// It is an error unless NCCL's log shows this transport of its own, and no other.
pub fn check_transport(log: &str, transport: &str) -> Result<()> {
    let used = ["SHM", "P2P", "NET"].into_iter().filter(|name| log.contains(&format!(" via {name}/")));
    ensure!(
        used.eq([transport]),
        "NCCL did not join the ranks by {transport} alone; docs/contributing/benchmarks.md says what that takes"
    );
    Ok(())
}

fn all_figures(
    team: &mut Workers,
    case: &Case,
    plan: &BenchPlan,
    cap: Option<LinkRate>,
    progress: &ProgressBar,
) -> Result<Outcome> {
    let largest = plan.sizes.last().copied().max(plan.cold).unwrap_or(0);
    let batch_seconds = cap.map_or(BATCH_SECONDS, |_| CAPPED_BATCH_SECONDS);
    if let Some(rate) = cap {
        // An operation crosses the link at most twice, and the longest batch is one operation or 100 cold ones.
        team.set_patience(PATIENCE + 2 * rate.time_for(largest.max(100 * plan.cold.unwrap_or(0))))?;
    }
    let runs_on = team.connect(case, largest as usize, plan.payload)?;
    let cold = plan.cold.map(|bytes| cold(team, plan.operations[0], bytes)).transpose()?;
    let mut figures = Vec::new();
    for &operation in &plan.operations {
        for &bytes in &plan.sizes {
            figures.push(figure(team, operation, bytes, plan, batch_seconds)?);
            progress.inc(1);
        }
    }
    let mut idle = None;
    if plan.idle {
        // UCX takes minutes to make 2000 workers.
        team.set_patience(Duration::from_secs(600))?;
        idle = Some(team.ask::<IdleCost>(&WorkerRequest::Idle)?[0]);
    }
    team.finish()?;
    let (name, is_baseline) = (case.name.clone(), case.is_baseline);
    Ok(Outcome {
        name,
        is_baseline,
        runs_on,
        sent: SentBytes::default(),
        log: Vec::new(),
        figures,
        idle,
        cold,
    })
}

/// Runs one batch, and returns the time of the slowest rank and the mean CPU time of all.
fn time(team: &mut Workers, batch: Batch) -> Result<Timing> {
    let timings: Vec<Timing> = team.ask(&WorkerRequest::Time(batch))?;
    let seconds = timings.iter().map(|timing| timing.seconds).fold(0.0, f64::max);
    let cpu_seconds = timings.iter().map(|timing| timing.cpu_seconds).sum::<f64>() / timings.len() as f64;
    Ok(Timing { seconds, cpu_seconds })
}

fn cold(team: &mut Workers, operation: BenchOperation, bytes: u64) -> Result<Cold> {
    let batch = Batch { operation, bytes: bytes as usize, iterations: 100, in_graph: false, verify: false };
    time(team, Batch { iterations: 1, ..batch })?;
    let first = time(team, batch)?.seconds;
    let mut later = (0..9).map(|_| Ok(time(team, batch)?.seconds)).collect::<Result<Vec<f64>>>()?;
    later.sort_by(f64::total_cmp);
    std::thread::sleep(Duration::from_secs(2));
    let (after_silence, steady) = (time(team, batch)?.seconds, later[later.len() / 2]);
    time(team, Batch { verify: true, ..batch })?;
    Ok(Cold { first: first / steady, after_silence: after_silence / steady })
}

fn figure(
    team: &mut Workers,
    operation: BenchOperation,
    bytes: u64,
    plan: &BenchPlan,
    batch_seconds: f64,
) -> Result<Figure> {
    let BenchPlan { batches, in_graph, .. } = *plan;
    let mut batch = Batch { operation, bytes: bytes as usize, iterations: 1, in_graph, verify: false };
    // The first call connects; the next ones warm up and find how many operations fill a batch.
    time(team, batch)?;
    loop {
        let seconds = time(team, batch)?.seconds;
        if seconds > batch_seconds / 4.0 {
            batch.iterations = (batch.iterations as f64 * batch_seconds / seconds).ceil() as usize;
            break;
        }
        batch.iterations *= 4;
    }
    let mut timings = Vec::new();
    for number in 1..=batches {
        timings.push(time(team, Batch { verify: number == batches, ..batch })?);
    }
    timings.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let median = (timings[(batches - 1) / 2].seconds + timings[batches / 2].seconds) / 2.0;
    let seconds: f64 = timings.iter().map(|timing| timing.seconds).sum();
    let cpu_seconds: f64 = timings.iter().map(|timing| timing.cpu_seconds).sum();
    Ok(Figure {
        operation,
        bytes,
        microseconds: median * 1e6 / batch.iterations as f64,
        spread: (timings[batches - 1].seconds - timings[0].seconds) / median,
        cores: cpu_seconds / seconds,
    })
}
