//! The figures of one run, as tables.

use std::io::{self, Write};

use serde::Serialize;

use super::measure::{Figure, Outcome, Plan};
use super::messages::Operation;

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    ranks: usize,
    batches: usize,
    cores: usize,
    pub operations: Vec<Operation>,
    pub sizes: Vec<u64>,
    pub cases: Vec<Outcome>,
    pub skipped: Vec<String>,
    pub failures: Vec<String>,
}

pub fn size_label(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let (shift, unit) =
        units.into_iter().find(|(shift, _)| bytes.is_multiple_of(1 << shift)).unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}

/// Formats a value with about three significant digits.
fn rounded(value: f64) -> String {
    format!("{value:.*}", [0.1, 10.0, 100.0].into_iter().filter(|&limit| value < limit).count())
}

impl Outcome {
    pub fn figures_of(&self, operation: Operation) -> impl Iterator<Item = &Figure> {
        self.figures.iter().filter(move |figure| figure.operation == operation)
    }
}

impl Report {
    pub fn new(plan: &Plan) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION"),
            ranks: plan.ranks,
            batches: plan.batches,
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            operations: plan.operations.clone(),
            sizes: plan.sizes.clone(),
            cases: Vec::new(),
            skipped: Vec::new(),
            failures: Vec::new(),
        }
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        if let Some(case) = self.cases.last() {
            let Self { ranks, cores, batches, .. } = self;
            writeln!(
                out,
                "{ranks} processes, {cores} cores, {}. Medians of {batches} batches, data verified.",
                case.runs_on
            )?;
            for &operation in &self.operations {
                writeln!(out, "\n{}", operation.title())?;
                print_table(out, &self.rows(operation))?;
            }
        }
        for (case, idle) in self.cases.iter().filter_map(|case| Some((case, case.idle?))) {
            write!(out, "\nidle {}: {:.2}% of a core", case.name, idle.cores * 100.0)?;
            if let Some(cost) = idle.connections {
                let ([few, many], resident) = (cost.progress_nanoseconds, cost.resident_bytes >> 10);
                write!(
                    out,
                    "; {resident} KiB for each end of a connection; a progress call takes {few:.0} ns "
                )?;
                write!(out, "beside 10 connections and {many:.0} ns beside 1000")?;
            }
        }
        if self.cases.iter().any(|case| case.idle.is_some()) {
            writeln!(out)?;
        }
        self.skipped.iter().try_for_each(|line| writeln!(out, "\nskipped {line}"))?;
        self.failures.iter().try_for_each(|line| writeln!(out, "\nFAILED {line}"))
    }

    fn rows(&self, operation: Operation) -> Vec<Vec<String>> {
        fn row(label: String, cells: impl Iterator<Item = String>) -> Vec<String> {
            [label].into_iter().chain(cells).collect()
        }
        let is_rate = operation == Operation::Stream;
        let cell = |figure: &Figure| {
            let value =
                if is_rate { figure.bytes as f64 / figure.microseconds / 1e3 } else { figure.microseconds };
            format!("{} ±{:>2.0}% {:.1}c", rounded(value), figure.spread * 50.0, figure.cores)
        };
        let heading = format!("{}, spread, cores", if is_rate { "GB/s" } else { "µs" });
        let mut rows = vec![row(heading, self.sizes.iter().map(|&bytes| size_label(bytes)))];
        rows.extend(
            self.cases.iter().map(|case| row(case.name.clone(), case.figures_of(operation).map(cell))),
        );
        for baseline in self.cases.iter().filter(|case| case.is_baseline) {
            rows.push(vec![format!("times as fast as {}", baseline.name)]);
            for case in self.cases.iter().filter(|case| !case.is_baseline) {
                let pairs = baseline.figures_of(operation).zip(case.figures_of(operation));
                let ratios =
                    pairs.map(|(theirs, ours)| rounded(theirs.microseconds / ours.microseconds) + "x");
                rows.push(row(format!("  {}", case.name), ratios));
            }
        }
        rows
    }
}

fn print_table(out: &mut impl Write, rows: &[Vec<String>]) -> io::Result<()> {
    let width = |column: usize| {
        rows.iter().filter(|row| row.len() > 1).map(|row| row[column].chars().count()).max().unwrap_or(0)
    };
    for row in rows {
        write!(out, "  {:<1$}", row[0], width(0))?;
        (1..row.len()).try_for_each(|column| write!(out, "  {:>1$}", row[column], width(column)))?;
        writeln!(out)?;
    }
    Ok(())
}
