//! The Jacobi solver, and the program that the manual opens with.

use std::path::Path;

use putlane_tests::capi::{run, solve};
use putlane_tests::hosts::Ucx;
use putlane_tests::needs::{has_namespaces, has_tool};
use putlane_tests::paths::built;
use putlane_tests::process::{Setup, assert_success};

use super::has_examples;

/// Rows that divide evenly and rows that do not, down to one a rank.
fn the_cpu_solver_matches(setup: &Setup, lane: &str) {
    if !has_examples() {
        return;
    }
    for (program, overlap) in [("examples/jacobi-cpu", ""), ("examples/jacobi-cpu-static", "-overlap")] {
        for (ranks, nx, ny) in [(1, 64, 9), (2, 40_000, 8), (3, 1001, 47), (4, 257, 6)] {
            let arguments = format!("-np {ranks} -nx {nx} -ny {ny} -niter 25 {overlap}");
            let report = solve(setup, program, &arguments, if ranks > 1 { lane } else { "window-shm" });
            report.assert_lanes(&[&lane["window-".len()..]][..usize::from(ranks > 1)]);
        }
    }
}

#[test]
fn the_cpu_solver_matches_on_shm() {
    the_cpu_solver_matches(&Setup::default(), "window-shm");
}

#[test]
fn the_cpu_solver_matches_on_tcp() {
    the_cpu_solver_matches(&Setup::default().set("PUTLANE_LANES", "tcp"), "window-tcp");
}

#[test]
fn the_cpu_solver_matches_on_ucx() {
    if Ucx::System.prefix().is_some() {
        the_cpu_solver_matches(&Setup::default().set("PUTLANE_LANES", "ucx"), "window-ucx");
    }
}

#[test]
fn mpi_can_bootstrap_a_group() {
    let mpirun = Path::new("/usr/bin/mpirun.openmpi");
    if !(has_tool("libopenmpi-dev", "mpicc.openmpi --showme") & has_namespaces() & has_examples()) {
        return;
    }
    let solver = built("examples-mpi/jacobi-cpu");
    let options = "--allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader -n 3";
    let arguments = format!("{options} {} -nx 100 -ny 50 -niter 9 -csv", solver.display());
    let report = run(&Setup::default().own_network(), mpirun, &arguments);
    let row = report.text.lines().find(|line| line.starts_with("window-shm,3,100,50,9,0,"));
    assert!(report.status.success() && row.is_some_and(|row| row.ends_with(",1")), "{}", report.text);
}

#[test]
fn the_manuals_first_program_runs() {
    if !has_examples() {
        return;
    }
    let report = run(&Setup::default(), &built("capi/first"), "");
    report.assert_says("rank 0 got \"hello from 1\"");
    report.assert_says("rank 1 got \"hello from 0\"");
    assert_success(&[report]);
}
