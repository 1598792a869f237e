//! The figures of whole steps, as a table.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Serialize;

use super::job::{StepFigure, StepOutcome};
use super::plan::StepPlan;
use crate::bench::link::LinkRate;
use crate::bench::table::{print_compression, print_table, ratio_rows, ratio_rows_to_best, rounded, row};

/// Attention's backward pass adds in no fixed order, so two runs on one network differ a little too.
const LOSS_TOLERANCE: f64 = 1e-4;

#[derive(Serialize)]
pub struct StepReport {
    version: &'static str,
    #[serde(flatten)]
    plan: StepPlan,
    has_mps: bool,
    pub cases: Vec<StepOutcome>,
    pub failures: Vec<String>,
}

impl StepReport {
    pub fn new(plan: StepPlan, has_mps: bool) -> Self {
        Self { version: env!("CARGO_PKG_VERSION"), plan, has_mps, cases: Vec::new(), failures: Vec::new() }
    }

    /// It is an error if a loss differs from that of the first case.
    pub fn add(&mut self, outcome: StepOutcome) -> Result<()> {
        let first = self.cases.first().unwrap_or(&outcome);
        for (workload, (ours, theirs)) in
            self.plan.workloads.iter().zip(outcome.measured.figures.iter().zip(&first.measured.figures))
        {
            if let Some((loss, expected)) = ours.loss.zip(theirs.loss) {
                ensure!(
                    (loss - expected).abs() <= LOSS_TOLERANCE * expected,
                    "its {} loss is {loss}, and that of {} is {expected}; it measured {}",
                    workload.title(),
                    first.name,
                    serde_json::to_string(&outcome.measured.figures)?
                );
            }
        }
        self.cases.push(outcome);
        Ok(())
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        if let Some(first) = self.cases.first() {
            let StepPlan { layout, cap, ranks, steps, .. } = self.plan;
            let place = match cap {
                Some(rate) => format!("on a link capped at {rate}"),
                None => format!("in layout {}", layout.to_possible_value().unwrap_or_default().get_name()),
            };
            let mps = if self.has_mps { "under" } else { "without" };
            writeln!(out, "{}, {mps} MPS, {ranks} ranks {place}.", first.measured.runs_on)?;
            writeln!(out, "Medians of {steps} steps, losses equal and data verified.\n")?;
            print_table(out, &self.times())?;
            writeln!(out)?;
            print_table(out, &cap.map_or_else(|| self.costs(), |rate| self.link_use(rate)))?;
            print_compression(out, self.cases.iter().map(|case| (&case.name[..], case.sent.compression())))?;
        }
        self.failures.iter().try_for_each(|line| writeln!(out, "\nFAILED {line}"))
    }

    /// A row for each case, with a cell for each workload.
    fn by_workload(&self, heading: &str, cell: impl Fn(&StepFigure) -> String) -> Vec<Vec<String>> {
        let mut rows = vec![row(heading, self.plan.workloads.iter().map(|workload| workload.title().into()))];
        rows.extend(self.cases.iter().map(|case| row(&case.name, case.measured.figures.iter().map(&cell))));
        rows
    }

    /// It tells a step that sends fewer bytes from one that leaves the link idle.
    fn link_use(&self, rate: LinkRate) -> Vec<Vec<String>> {
        self.by_workload("MB a rank sends, share of the link", |figure| {
            let bytes = figure.card_bytes.unwrap_or(0.0);
            let share = rate.time_for(bytes as u64).as_secs_f64() * 1e3 / figure.milliseconds;
            format!("{} {:.0}%", rounded(bytes / 1e6), share * 100.0)
        })
    }

    fn times(&self) -> Vec<Vec<String>> {
        let mut rows = self.by_workload("ms, cores", |figure| {
            format!("{} {:.1}c", rounded(figure.milliseconds), figure.cores)
        });
        let times =
            |case: &StepOutcome| case.measured.figures.iter().map(|figure| figure.milliseconds).collect();
        let cases = self.cases.iter().map(|case| (&case.name[..], case.is_baseline, times(case)));
        let compare = if self.plan.cap.is_some() { ratio_rows_to_best } else { ratio_rows };
        rows.extend(compare(&cases.collect::<Vec<_>>()));
        rows
    }

    fn costs(&self) -> Vec<Vec<String>> {
        let headings = ["GPU MiB", "a further group: GPU MiB", "descriptors", "losses", "lanes"];
        let mut rows = vec![row("for each rank", headings.map(String::from))];
        for StepOutcome { name, measured, sent, .. } in &self.cases {
            let Some(costs) = measured.costs else { continue };
            let losses: Vec<_> =
                measured.figures.iter().filter_map(|figure| Some(format!("{:.4}", figure.loss?))).collect();
            let lanes = Vec::from_iter(sent.bytes_by_lane.keys().cloned());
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
    use crate::bench::steps::job::Figures;
    use crate::bench::steps::plan::Workload;
    use crate::bench::steps::setups::RankLayout;

    fn outcome(loss: f64) -> StepOutcome {
        let figures = vec![StepFigure { milliseconds: 1.0, cores: 1.0, loss: Some(loss), card_bytes: None }];
        let measured = Figures { runs_on: String::new(), figures, costs: None };
        StepOutcome { name: "socket".into(), is_baseline: true, sent: Default::default(), measured }
    }

    #[test]
    fn a_case_with_another_loss_is_refused() {
        let (layout, workloads) = (RankLayout::OneMachine, vec![Workload::Ddp]);
        let plan = StepPlan { layout, cap: None, ranks: 2, workloads, warm_up: 1, steps: 1 };
        let mut report = StepReport::new(plan, true);
        let added = [10.0, 10.0005, 10.002, f64::NAN].map(|loss| report.add(outcome(loss)).is_ok());
        assert_eq!(added, [true, true, false, false]);
    }
}
