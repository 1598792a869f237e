//! Runs the `putlane` command.

use std::collections::BTreeMap;

use tempfile::TempDir;

use crate::paths::built;
use crate::process::{Report, Setup, assert_success, run_together};

pub fn putlane(setup: Setup, arguments: &[&str]) -> Report {
    let scratch = TempDir::new().unwrap();
    let mut command = setup.command(&built("tree/bin/putlane"), &scratch);
    command.args(arguments);
    run_together(vec![command], &scratch).remove(0)
}

#[track_caller]
pub fn succeeds(setup: Setup, arguments: &[&str]) -> Report {
    let reports = [putlane(setup, arguments)];
    assert_success(&reports);
    reports.into_iter().next().unwrap()
}

/// The variables that `putlane run` sets, and what else it says.
pub fn set_by_run(setup: Setup, options: &[&str]) -> (BTreeMap<String, String>, String) {
    let text = succeeds(setup, &[&["run", "--print"], options].concat()).text;
    let (exports, said): (Vec<_>, Vec<_>) = text.lines().partition(|line| line.starts_with("export "));
    let pairs = exports.iter().filter_map(|line| line.strip_prefix("export ")?.split_once('='));
    (pairs.map(|(name, value)| (name.into(), value.trim_matches('\'').into())).collect(), said.join("\n"))
}

/// Runs `putlane bench cluster` with srun's variables, in a task for each setup. Returns the first's report, and the JSON.
#[track_caller]
pub fn bench_as_job(tasks: &[Setup], arguments: &str) -> (Report, serde_json::Value) {
    let scratch = TempDir::new().unwrap();
    let command = |(rank, setup): (usize, &Setup)| {
        let mut command = setup.command(&built("tree/bin/putlane"), &scratch);
        command.args("bench cluster --batches 1 --json job.json".split(' ')).args(arguments.split(' '));
        command.env("SLURM_PROCID", rank.to_string()).env("SLURM_STEP_NUM_TASKS", tasks.len().to_string());
        command.current_dir(scratch.path());
        command
    };
    let mut reports = run_together(tasks.iter().enumerate().map(command).collect(), &scratch);
    assert_success(&reports);
    let json = std::fs::read(scratch.path().join("job.json")).unwrap();
    (reports.remove(0), serde_json::from_slice(&json).unwrap())
}
