//! Starts the ranks of the C client on a real UCC.

use std::path::PathBuf;

use tempfile::TempDir;

use crate::needs::conda_host;
use crate::paths::built;
use crate::process::{Report, Setup, assert_success, run_together};

pub const NEWEST: &str = "1.8";

/// How putlane gets into the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    Stock,
    Preloaded,
    Linked,
}

pub fn shim() -> PathBuf {
    built("tree/lib/libputlane-ucc.so")
}

/// conda-forge's UCC of this version. Without it the test skips.
pub fn host(version: &str) -> Option<PathBuf> {
    conda_host(&format!("ucc-{version}"))
}

#[derive(Clone)]
pub struct Job {
    pub version: &'static str,
    pub program: &'static str,
    pub load: Load,
    pub ranks: usize,
    /// The kinds of the source and the destination.
    pub memory: [&'static str; 2],
    pub setup: Setup,
    /// What only rank 0 has in its environment.
    pub first_rank_has: Option<(&'static str, &'static str)>,
}

impl Job {
    /// Three preloaded ranks with `malloc` memory.
    pub fn on(version: &'static str) -> Option<Self> {
        // UCX's default way to hook mmap spins for a tenth of a second in each process.
        let setup = Setup::default().set("UCX_MEM_MMAP_HOOK_MODE", "reloc");
        Some(Self {
            version,
            program: "client",
            load: Load::Preloaded,
            ranks: 3,
            memory: ["malloc"; 2],
            setup: setup.library_path(host(version)?.join("lib")),
            first_rank_has: None,
        })
    }

    pub fn set(&self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        Self { setup: self.setup.clone().set(name, value), ..self.clone() }
    }

    /// Adds all of another setup.
    pub fn within(&self, place: &Setup) -> Self {
        Self { setup: self.setup.clone().within(place), ..self.clone() }
    }

    /// Restores UCX's default hooks, which leave `malloc` to glibc.
    pub fn with_default_hooks(&self) -> Self {
        self.set("UCX_MEM_MMAP_HOOK_MODE", "bistro")
    }

    /// Has `mallinfo2` count every block that is in use, and no freed one in malloc's thread cache.
    pub fn counting_the_heap(&self) -> Self {
        self.with_default_hooks().set("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    }

    pub fn with(&self, memory: [&'static str; 2]) -> Self {
        Self { memory, ..self.clone() }
    }

    /// Each rank's report, however it ended.
    pub fn try_run(&self, scenarios: &str) -> Vec<Report> {
        self.try_run_in(&[Setup::default()], scenarios)
    }

    /// Each rank's report, however it ended. The ranks take the setups of `places` in turn.
    pub fn try_run_in(&self, places: &[Setup], scenarios: &str) -> Vec<Report> {
        let suffix = if self.load == Load::Linked { "-linked" } else { "" };
        let (program, scratch) =
            (built(&format!("ucc/{}/{}{suffix}", self.version, self.program)), TempDir::new().unwrap());
        let command = |rank: usize| {
            let mut command =
                self.setup.clone().within(&places[rank % places.len()]).command(&program, &scratch);
            command
                .args(self.memory)
                .args(scenarios.split_whitespace())
                .env("JOB_FILE", scratch.path().join("job"));
            command.env("JOB_RANKS", self.ranks.to_string()).env("JOB_RANK", rank.to_string());
            command.envs(self.first_rank_has.filter(|_| rank == 0));
            if self.load == Load::Preloaded {
                let others = self.setup.preloaded().into_iter().map(PathBuf::from);
                command.env("LD_PRELOAD", std::env::join_paths([shim()].into_iter().chain(others)).unwrap());
            }
            command
        };
        run_together((0..self.ranks).map(command).collect(), &scratch)
    }

    /// Runs the scenarios, and returns what all ranks printed. Each rank must succeed.
    #[track_caller]
    pub fn run(&self, scenarios: &str) -> Report {
        eprintln!(
            "UCC {}, {:?}, {} ranks, {:?}: {scenarios}",
            self.version, self.load, self.ranks, self.memory
        );
        let reports = self.try_run(scenarios);
        assert_success(&reports);
        Report {
            status: reports[0].status,
            text: reports.iter().map(|report| report.text.as_str()).collect(),
        }
    }
}

/// Each rank's digest of all the data that it verified, in the order of the ranks.
pub fn digests(report: &Report) -> Vec<&str> {
    let mut lines: Vec<_> = report.text.lines().filter(|line| line.contains(" has digest ")).collect();
    assert!(!lines.is_empty(), "{}", report.text);
    lines.sort_unstable();
    lines
}
