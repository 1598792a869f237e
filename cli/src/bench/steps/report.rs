//! The figures of whole steps, as a table.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Serialize;

use super::job::StepOutcome;
use super::setups::RankLayout;
use crate::bench::table::{print_table, ratio_rows, rounded, row};

/// In the order in which rank.py runs them.
pub const WORKLOADS: [&str; 5] = ["DDP", "FSDP2", "all-to-all", "small all-reduces", "decoding"];
/// Attention's backward pass adds in no fixed order, so two runs on one network differ a little too.
const LOSS_TOLERANCE: f64 = 1e-4;

#[derive(Serialize)]
pub struct StepReport {
    version: &'static str,
    layout: RankLayout,
    has_mps: bool,
    steps: usize,
    workloads: [&'static str; WORKLOADS.len()],
    pub cases: Vec<StepOutcome>,
    pub failures: Vec<String>,
}

impl StepReport {
    pub fn new(layout: RankLayout, steps: usize, has_mps: bool) -> Self {
        let version = env!("CARGO_PKG_VERSION");
        Self {
            version,
            layout,
            has_mps,
            steps,
            workloads: WORKLOADS,
            cases: Vec::new(),
            failures: Vec::new(),
        }
    }

    /// It is an error if a loss differs from that of the first case.
    pub fn add(&mut self, outcome: StepOutcome) -> Result<()> {
        let first = self.cases.first().unwrap_or(&outcome);
        for (workload, (ours, theirs)) in
            WORKLOADS.iter().zip(outcome.measured.figures.iter().zip(&first.measured.figures))
        {
            if let Some((ours, theirs)) = ours.loss.zip(theirs.loss) {
                let agrees = (ours - theirs).abs() <= LOSS_TOLERANCE * theirs;
                ensure!(agrees, "its {workload} loss is {ours}, and that of {} is {theirs}", first.name);
            }
        }
        self.cases.push(outcome);
        Ok(())
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        if let Some(first) = self.cases.first() {
            let layout = self.layout.to_possible_value().unwrap_or_default();
            let (mps, steps) = (if self.has_mps { "under" } else { "without" }, self.steps);
            writeln!(out, "{}, {mps} MPS, layout {}.", first.measured.runs_on, layout.get_name())?;
            writeln!(out, "Medians of {steps} steps, losses equal and data verified.\n")?;
            print_table(out, &self.times())?;
            writeln!(out)?;
            print_table(out, &self.costs())?;
        }
        self.failures.iter().try_for_each(|line| writeln!(out, "\nFAILED {line}"))
    }

    fn times(&self) -> Vec<Vec<String>> {
        let mut rows = vec![row("ms, cores", WORKLOADS.map(String::from))];
        for StepOutcome { name, measured, .. } in &self.cases {
            let cells = measured
                .figures
                .iter()
                .map(|figure| format!("{} {:.1}c", rounded(figure.milliseconds), figure.cores));
            rows.push(row(name, cells));
        }
        let times =
            |case: &StepOutcome| case.measured.figures.iter().map(|figure| figure.milliseconds).collect();
        rows.extend(ratio_rows(
            &self.cases.iter().map(|case| (case.name, case.is_baseline, times(case))).collect::<Vec<_>>(),
        ));
        rows
    }

    fn costs(&self) -> Vec<Vec<String>> {
        let headings = ["GPU MiB", "a further group: GPU MiB", "descriptors", "losses", "lanes"];
        let mut rows = vec![row("for each rank", headings.map(String::from))];
        for StepOutcome { name, measured, bytes_by_lane, .. } in &self.cases {
            let losses: Vec<_> =
                measured.figures.iter().filter_map(|figure| Some(format!("{:.4}", figure.loss?))).collect();
            let (costs, lanes) = (measured.costs, bytes_by_lane.keys().cloned().collect::<Vec<_>>());
            let [all, group] = [costs.gpu_mib, costs.group_gpu_mib].map(|mib| format!("{mib:.0}"));
            rows.push(row(
                name,
                [all, group, costs.group_descriptors.to_string(), losses.join(" "), lanes.join(" ")],
            ));
        }
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::steps::job::{Costs, Figures, StepFigure};

    fn outcome(loss: f64) -> StepOutcome {
        let figures = vec![StepFigure { milliseconds: 1.0, cores: 1.0, loss: Some(loss) }];
        let costs = Costs { gpu_mib: 0.0, group_gpu_mib: 0.0, group_descriptors: 0 };
        let measured = Figures { runs_on: String::new(), figures, costs };
        StepOutcome { name: "socket", is_baseline: true, bytes_by_lane: Default::default(), measured }
    }

    #[test]
    fn a_case_with_another_loss_is_refused() {
        let mut report = StepReport::new(RankLayout::OneMachine, 1, true);
        let added = [10.0, 10.0005, 10.002, f64::NAN].map(|loss| report.add(outcome(loss)).is_ok());
        assert_eq!(added, [true, true, false, false]);
    }
}
