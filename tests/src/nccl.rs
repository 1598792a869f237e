//! Real NCCL jobs on one GPU, started as a user starts them.

use std::path::Path;

use tempfile::TempDir;

use crate::needs::has_gpu;
use crate::paths::{built, root};
use crate::process::{Report, Setup, assert_success, run_together};

/// Asks the plugin for GPU buffers, and has NCCL take them.
pub fn with_gpu_buffers() -> Setup {
    Setup::default().set("PUTLANE_BUFFERS", "gpu").set("NCCL_NET_GDR_LEVEL", "SYS")
}

/// NCCL's own Socket transport.
pub fn on_socket() -> Setup {
    Setup::default().set("NCCL_NET", "Socket").set("NCCL_NET_PLUGIN", "none")
}

/// Names the plugin and puts it on the library path, without the other settings of `putlane run`.
pub fn only_named(setup: Setup) -> Setup {
    setup.set("NCCL_NET_PLUGIN", "putlane").library_path(built("tree/lib"))
}

/// Preloads the one of `NCCL_LIBRARIES` that a module named `*_release` is being run for.
pub fn on_release(setup: Setup) -> Setup {
    setup.set("LD_PRELOAD", std::env::var("TEST_NCCL").unwrap_or_default())
}

/// The settings that put NCCL's data on a lane.
pub fn on_lane(lane: &str) -> Setup {
    let gpu_pointers = with_gpu_buffers();
    match lane {
        "shm" => Setup::default(),
        "ucx" => Setup::default().set("PUTLANE_LANES", "ucx"),
        "tcp" => Setup::default().set("PUTLANE_LANES", "tcp"),
        "cuda" => gpu_pointers.set("PUTLANE_LANES", crate::lanes::ALWAYS_CUDA),
        "cuda-staged" => gpu_pointers.set("PUTLANE_LANES", "cuda-staged,shm"),
        _ => panic!("{lane} is no lane"),
    }
}

/// Has `putlane run` start the program, with these options. Its collectives are left to the plugin, unless the setup says
/// otherwise.
pub fn through_putlane_run(setup: Setup, options: &[&str]) -> Setup {
    let program = built("tree/bin/putlane");
    setup
        .by_default("PUTLANE_COLLECTIVES", "off")
        .wrapped(&[&[program.to_str().unwrap(), "run"], options, &["--"]].concat())
}

/// Keeps a process away from MPS. One that is killed under MPS can take the daemon's other clients with it.
pub fn without_mps(setup: Setup) -> Setup {
    setup.set("CUDA_MPS_PIPE_DIRECTORY", "/nonexistent")
}

/// The 28 of 2.28.3, from NCCL's own log.
pub fn minor_release(log: &str) -> u32 {
    log.split_once("NCCL version ").unwrap().1.split('.').nth(1).unwrap().parse().unwrap()
}

/// Runs `program BEFORE RANK RANKS FOLDER AFTER` for each rank. NCCL takes each for a machine.
pub fn ranks_of(
    setup: &Setup,
    ranks: usize,
    program: &Path,
    before: &[&Path],
    after: &[&str],
) -> Vec<Report> {
    ranks_with(&vec![setup.clone(); ranks], program, before, after)
}

/// Runs a program as [`ranks_of`] does, with a setup for each rank.
pub fn ranks_with(setups: &[Setup], program: &Path, before: &[&Path], after: &[&str]) -> Vec<Report> {
    let scratch = TempDir::new().unwrap();
    let command = |(rank, setup): (usize, &Setup)| {
        let setup = setup.clone().by_default("NCCL_HOSTID", format!("rank-{rank}"));
        let setup = setup.by_default("NCCL_DEBUG", std::env::var("NCCL_DEBUG").unwrap_or("WARN".into()));
        let mut command = setup.command(program, &scratch);
        command
            .args(before)
            .args([rank.to_string(), setups.len().to_string()])
            .arg(scratch.path())
            .args(after);
        command
    };
    run_together(setups.iter().enumerate().map(command).collect(), &scratch)
}

#[track_caller]
pub fn assert_exact(reports: &[Report], lane: &str) {
    assert_success(reports);
    for report in reports {
        report.assert_says("every word was right");
        report.assert_lanes(&[lane]);
    }
}

/// Runs tests/clients/nccl/nccl_check.cu with a largest size and modes, whose data must go on `lane` alone.
#[track_caller]
pub fn check(setup: Setup, lane: &str, ranks: usize, largest: usize, modes: &[&str]) {
    if has_gpu() {
        let (setup, largest) = (through_putlane_run(setup, &[]), largest.to_string());
        let arguments = [&[largest.as_str()], modes].concat();
        assert_exact(&ranks_of(&setup, ranks, &built("gpu/nccl_check"), &[], &arguments), lane);
    }
}

/// The losses of every rank of tests/clients/nccl/ddp.py, and the reports.
pub fn train(setup: Setup, ranks: usize) -> (Vec<f64>, Vec<Report>) {
    let reports =
        ranks_of(&setup, ranks, Path::new("python3"), &[&root().join("tests/clients/nccl/ddp.py")], &[]);
    assert_success(&reports);
    let lines =
        reports.iter().flat_map(|report| report.text.lines()).filter_map(|line| line.strip_prefix("losses "));
    (lines.flat_map(|line| line.split(' ')).map(|loss| loss.parse().unwrap()).collect(), reports)
}

/// One test for each entry: a name, then the arguments of [`check`].
#[macro_export]
macro_rules! nccl_checks {
    ($($name:ident: $setup:expr, $lane:expr, $ranks:expr, $largest:expr, $modes:expr;)*) => {
        $(#[test]
        fn $name() {
            $crate::nccl::check($setup, $lane, $ranks, $largest, &$modes);
        })*
    };
}
