//! `putlane report`: one summary of the statistics that a job's processes have kept.

mod job;
mod matrix;
mod summary;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use putlane_lanes::stats::StatsRecord;

use self::job::Job;

#[derive(clap::Args)]
pub struct Options {
    /// The job's PUTLANE_STATS_DIR, or that of each machine. The job may still be running
    #[arg(required = true, value_name = "DIR")]
    directories: Vec<PathBuf>,
    /// Shows every row of a large job
    #[arg(long)]
    all: bool,
    /// Draws who sent how much to whom
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let (mut files, mut records) = (Vec::new(), Vec::new());
    for directory in &options.directories {
        files.extend(files_in(directory).with_context(|| format!("reading {}", directory.display()))?);
    }
    files.sort();
    files.dedup();
    for file in &files {
        match read(file) {
            Ok(record) => records.push(record),
            Err(error) => eprintln!("putlane: left out {}: {error:#}", file.display()),
        }
    }
    ensure!(
        !records.is_empty(),
        "there are no statistics in {}; start the job with PUTLANE_STATS_DIR set to it. None are kept where \
         `putlane run` has stepped aside, or NCCL needs no network",
        options.directories[0].display()
    );
    let job = Job::of(&records);
    std::io::stdout().write_all(summary::text(&job, options.all).as_bytes())?;
    if let Some(path) = &options.svg {
        std::fs::write(path, matrix::svg(&job)?).with_context(|| format!("writing {}", path.display()))?;
    }
    Ok(if records.len() == files.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Their paths are canonical, so that a folder which is named twice counts once.
fn files_in(directory: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in directory.canonicalize()?.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().display().to_string();
        if name.starts_with("putlane-") && name.ends_with(".json") {
            files.push(entry.path());
        }
    }
    Ok(files)
}

fn read(file: &Path) -> Result<StatsRecord> {
    let contents: serde_json::Value = serde_json::from_slice(&std::fs::read(file)?)?;
    let (version, ours) = (&contents["version"], StatsRecord::VERSION);
    ensure!(
        *version == ours && contents["sent"].is_array(),
        "it has version {version}, and statistics have {ours}"
    );
    Ok(serde_json::from_value(contents)?)
}
