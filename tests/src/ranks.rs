//! Runs a test in many processes, which meet through files.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use crate::eventually;
use crate::process::{Report, SCRATCH, Setup, checked, rerun_numbered, survivors};

pub struct Job {
    pub rank: usize,
    pub ranks: usize,
    meetings: Cell<usize>,
}

impl Job {
    /// Every rank's bytes, once all have come.
    pub fn allgather(&self, ours: &[u8]) -> Vec<Vec<u8>> {
        let (folder, meeting) = (PathBuf::from(std::env::var_os(SCRATCH).unwrap()), self.meetings.get());
        self.meetings.set(meeting + 1);
        let file = |rank: usize| folder.join(format!("meeting-{meeting}-{rank}"));
        let draft = file(self.rank).with_extension("draft");
        fs::write(&draft, ours).and_then(|()| fs::rename(&draft, file(self.rank))).unwrap();
        let read =
            |rank| fs::read(file(rank)).inspect_err(|_| std::thread::sleep(Duration::from_millis(1))).ok();
        (0..self.ranks).map(|rank| eventually(|| read(rank))).collect()
    }

    pub fn meet(&self) {
        self.allgather(&[]);
    }
}

fn run(setup: &Setup, ranks: usize, body: impl FnOnce(Job)) -> Vec<Report> {
    rerun_numbered(&vec![setup; ranks], |rank| body(Job { rank, ranks, meetings: Cell::new(0) }))
}

/// Runs `body` in a process for each rank, and returns what all printed.
pub fn in_ranks(setup: &Setup, ranks: usize, body: impl FnOnce(Job)) -> Report {
    checked(run(setup, ranks, body))
}

/// Runs `body` in a process for each rank, of which one kills itself. Returns what the survivors printed.
pub fn in_ranks_with_a_death(setup: &Setup, ranks: usize, body: impl FnOnce(Job)) -> Report {
    checked(survivors(run(setup, ranks, body)))
}
