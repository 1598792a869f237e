//! Runs the C API's client, tests/clients/capi, and the examples. Each forks its own ranks.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::hosts::Ucx;
use crate::paths::built;
use crate::process::{Report, Setup, assert_success, run_together};
use crate::rdma::{GpuAccess, on_adapter, with_gpu};

/// Runs a program to its end, whether or not it succeeds.
pub fn run(setup: &Setup, program: &Path, arguments: &str) -> Report {
    let scratch = TempDir::new().unwrap();
    let mut command = setup.command(program, &scratch);
    command.args(arguments.split_whitespace()).env("TMPDIR", scratch.path());
    run_together(vec![command], &scratch).remove(0)
}

/// Compiles and runs a C program, and returns what it printed.
pub fn run_c(source: &str, flags: &[&str]) -> String {
    let scratch = TempDir::new().unwrap();
    let (file, program) = (scratch.path().join("main.c"), scratch.path().join("main"));
    std::fs::write(&file, source).unwrap();
    let mut compile = Command::new("cc");
    compile.args(["-Wall", "-Wextra", "-Werror", "-o"]).args([&program, &file]).args(flags);
    assert_success(&run_together(vec![compile], &scratch));
    let mut reports = run_together(vec![Setup::default().command(&program, &scratch)], &scratch);
    assert_success(&reports);
    reports.remove(0).text
}

/// Runs a Jacobi solver, which must name this exchange and match its single-rank run.
#[track_caller]
pub fn solve(setup: &Setup, program: &str, arguments: &str, exchange: &str) -> Report {
    let report = run(setup, &built(program), arguments);
    assert_success(std::slice::from_ref(&report));
    report.assert_says(&format!(" by {exchange}"));
    report.assert_says("matches the single-rank run");
    report
}

/// Has a silent link reported after two seconds.
pub fn short_link_timeout(setup: Setup) -> Setup {
    setup.set("PUTLANE_LINK_TIMEOUT", "2s")
}

/// A kind of memory, and the settings that put it on a lane.
pub struct Way {
    pub setup: Setup,
    memory: &'static str,
}

impl Way {
    /// The way of this name, with the CUDA driver that `gpu` chooses. `None` if the test has to skip.
    pub fn named(name: &str, gpu: Setup) -> Option<Self> {
        let host = Setup::default().set("PUTLANE_COPY_THREADS", "1");
        let ucx = |setup: Setup, which: Ucx| {
            Some(setup.set("PUTLANE_LANES", "ucx").library_path(which.prefix()?.join("lib")))
        };
        let tcp = |setup: Setup| setup.set("PUTLANE_LANES", "tcp").set("PUTLANE_TCP_THREADS", "1");
        let staged = gpu.clone().set("PUTLANE_LANES", "cuda-staged,shm");
        let (setup, memory, lane) = match name {
            "shm" => (host, "shareable", "shm"),
            "shm_pulled" => (host, "malloc", "shm"),
            "shm_staged" => (host.set("PUTLANE_PULL_FROM", "off"), "malloc", "shm"),
            "tcp" => (tcp(host), "malloc", "tcp"),
            "tcp_transformed" => {
                (crate::lanes::compressed(crate::lanes::encrypted(tcp(host))), "malloc", "tcp")
            }
            "gpu_over_tcp" => (tcp(gpu), "gpu", "tcp"),
            "system_ucx" => (ucx(host, Ucx::System)?, "malloc", "ucx"),
            "conda_forge_ucx" => (ucx(host, Ucx::CondaForge)?, "shareable", "ucx"),
            "cuda" => (gpu, "gpu", "cuda"),
            "cuda_ipc" => (gpu, "cudaMalloc", "cuda"),
            "cuda_staged" => (staged, "gpu", "cuda-staged"),
            "cuda_staged_by_helper" => (staged, "cudaMalloc", "cuda-staged"),
            "import_refused" => (gpu.set("FAKE_CUDA_NO_IMPORT", "1"), "gpu", "cuda-staged"),
            "gpu_over_ucx" => (ucx(gpu, Ucx::System)?, "gpu", "ucx"),
            "rdma" => (on_adapter()?, "malloc", "ucx"),
            "rdma_gpudirect" => (with_gpu(GpuAccess::PeerMemory)?, "gpu", "ucx"),
            "rdma_staged" => (with_gpu(GpuAccess::None)?, "gpu", "ucx"),
            _ => panic!("{name} is no way"),
        };
        Some(Self { setup: setup.set("TEST_LANE", lane), memory })
    }

    pub fn with(self, change: impl FnOnce(Setup) -> Setup) -> Self {
        Self { setup: change(self.setup), ..self }
    }

    /// Checks that nothing leaks over `count` groups that end in order and as many that are aborted.
    pub fn cycles(self, count: usize) {
        // Freed blocks in malloc's per-thread caches would count as in use.
        let way = self.with(|setup| setup.set("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"));
        way.with(|setup| setup.set("TEST_CYCLES", count.to_string()).set("PUTLANE_STATS", "0"))
            .check("cycles", 2);
    }

    /// Checks collectives, whose kernels must have run over this lane.
    pub fn collectives(&self, ranks: usize, lane: &str) {
        let report = self.check("collectives_are_exact", ranks);
        assert_eq!(report.collectives_lane(), Some(lane), "{}", report.text);
    }

    /// Runs one scenario of the client. Every rank must pass, but for the last one of a scenario about a death.
    #[track_caller]
    pub fn check(&self, scenario: &str, ranks: usize) -> Report {
        let report = run(&self.setup, &built("capi/client"), &format!("{scenario} {} {ranks}", self.memory));
        let deaths = usize::from(scenario.starts_with("death_"));
        (0..ranks - deaths).for_each(|rank| report.assert_says(&format!("rank {rank} passed")));
        assert_eq!(report.status.code(), Some(deaths as i32), "{}", report.text);
        report
    }
}

/// One test for each way of each entry. The file supplies `way`, which finds a [`Way`] by name.
#[macro_export]
macro_rules! scenarios {
    ($($test:ident($body:expr): $($way:ident)*;)*) => {
        $(mod $test {
            use super::*;
            const BODY: fn(Way) = |way| _ = ($body as fn(Way) -> _)(way);
            $(#[test]
            fn $way() {
                way(stringify!($way)).into_iter().for_each(BODY);
            })*
        })*
    };
}
