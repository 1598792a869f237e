//! `putlane doctor`: what this machine has, whether each lane works, and what to do about the rest.

mod finding;
mod hosts;
mod machine;
mod verdict;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use putlane_core::base::lanes::LaneId;
use putlane_platform::settings::{self, Settings};
use putlane_platform::{cuda, devices};
use serde::Serialize;

use self::finding::{Finding, State};
use self::verdict::Verdict;
use crate::site::Site;
use crate::step_aside;

#[derive(clap::Args)]
pub struct Options {
    /// Prints the findings and the settings as JSON, for a bug report
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    #[serde(flatten)]
    site: Site,
    findings: Vec<Finding>,
    verdict: Verdict,
}

fn lane(lane: LaneId, settings: &Settings) -> Finding {
    let subject = &format!("lane {}", lane.name());
    let (need, install, repair) = match lane {
        LaneId::Shm => (Ok(()), "", "point PUTLANE_DIR at a directory that this user may write"),
        LaneId::Ucx => (
            putlane_platform::ucx::installed_version().map(drop),
            "only RDMA needs it; install UCX on a machine that has an adapter",
            "check the UCX_* and NCCL_UCX_* settings, and that the loopback interface is up",
        ),
        LaneId::Cuda | LaneId::CudaStaged => (
            cuda::driver::get().map(drop),
            "only GPU buffers need it; see the line on the CUDA driver",
            "free some GPU memory, check that the compute mode is Default, and check PUTLANE_DIR",
        ),
        _ => (Ok(()), "", "check that the loopback interface is up"),
    };
    if !settings.lanes.has(lane) {
        return Finding::bad(subject, State::Missing, "PUTLANE_LANES leaves it out", "unset PUTLANE_LANES");
    }
    if let Err(cause) = need {
        return Finding::bad(subject, State::Missing, cause, install);
    }
    match crate::bench::try_lane(lane) {
        Err(cause) => Finding::bad(subject, State::Failed, cause, repair),
        Ok(rate) => {
            Finding::ok(subject, format_args!("moved verified data at {rate:.1} GB/s on this machine"))
        }
    }
}

fn print(findings: &[Finding], verdict: &Verdict, out: &mut impl Write) -> std::io::Result<()> {
    const INDENT: &str = "\n                           ";
    for Finding { subject, state, detail, fix } in findings {
        let state = match state {
            State::Ok => "ok",
            State::Slow => "SLOW",
            State::Missing => "missing",
            State::Failed => "FAILED",
        };
        let fix = fix.map(|fix| format!("{INDENT}fix: {fix}")).unwrap_or_default();
        writeln!(out, "{state:<8} {subject:<17} {}{fix}", detail.trim().replace('\n', INDENT))?;
    }
    for (title, lines) in [("Faster here", &verdict.faster), ("Left alone", &verdict.left_alone)] {
        writeln!(
            out,
            "\n{title}:\n  {}",
            if lines.is_empty() { "nothing".into() } else { lines.join("\n  ") }
        )?;
    }
    writeln!(out, "\nNext step:\n  {}", verdict.next_step)
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let devices = devices::discover().unwrap_or_default();
    let reason = step_aside::reason(&devices, false, &[]);
    let mut findings = machine::findings(&reason);
    findings.extend(hosts::findings());
    let lanes: Vec<_> = match Settings::from_env() {
        Ok(settings) if !settings::is_disabled() => {
            LaneId::ALL.iter().map(|&each| lane(each, &settings)).collect()
        }
        // The findings on the settings and on the plugin say what is wrong.
        _ => Vec::new(),
    };
    let some_lane_works = lanes.iter().any(|finding| finding.state == State::Ok);
    let loads =
        findings.iter().any(|finding| finding.subject == machine::LOADING && finding.state == State::Ok);
    findings.extend(lanes);
    let works = loads && some_lane_works;
    // Without a failure, every lane is missing or left out.
    let failure = findings.iter().find(|finding| finding.state == State::Failed);
    let obstacle = failure.or(findings.last()).filter(|_| !works);
    let verdict = Verdict::of(&findings, obstacle, &devices, reason.ok().flatten());
    if options.json {
        let report = Report { version: env!("CARGO_PKG_VERSION"), site: Site::describe(), findings, verdict };
        writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        print(&findings, &verdict, &mut std::io::stdout())?;
    }
    Ok(if works { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
