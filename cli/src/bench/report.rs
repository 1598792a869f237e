//! The figures of one run, as tables.

use std::io::{self, Write};

use serde::Serialize;

use super::link::LinkRate;
use super::measure::{BenchPlan, Cold, Figure, Outcome};
use super::messages::BenchOperation;
use super::payload::Payload;
use super::table::{print_compression, print_table, ratio_rows, ratio_rows_to_best, rounded, row};
use crate::site::Site;

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    ranks: usize,
    batches: usize,
    in_graph: bool,
    cores: usize,
    own_cores: Option<usize>,
    data: Payload,
    #[serde(rename = "link_mbps")]
    cap: Option<LinkRate>,
    /// Only in a job, whose network is the site's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub site: Option<Site>,
    pub operations: Vec<BenchOperation>,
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

impl Outcome {
    pub fn figures_of(&self, operation: BenchOperation) -> impl Iterator<Item = &Figure> {
        self.figures.iter().filter(move |figure| figure.operation == operation)
    }
}

impl Report {
    pub fn new(plan: &BenchPlan, cap: Option<LinkRate>) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION"),
            ranks: plan.ranks,
            batches: plan.batches,
            in_graph: plan.in_graph,
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            own_cores: plan.own_cores,
            data: plan.payload,
            cap,
            site: None,
            operations: plan.operations.clone(),
            sizes: plan.sizes.clone(),
            cases: Vec::new(),
            skipped: Vec::new(),
            failures: Vec::new(),
        }
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        if let Some(case) = self.cases.last() {
            let Self { ranks, batches, .. } = self;
            let cores = self.own_cores.map_or(format!("{} cores", self.cores), |own| {
                format!("each on {own} of {} cores", self.cores)
            });
            let link = self.cap.map(|rate| format!(", on a link capped at {rate}")).unwrap_or_default();
            writeln!(out, "{ranks} processes, {cores}, {}{link}.", case.runs_on)?;
            writeln!(out, "Medians of {batches} batches of {}, data verified.", self.data.title())?;
            for &operation in &self.operations {
                writeln!(out, "\n{}{}", operation.title(), if self.in_graph { ", in a graph" } else { "" })?;
                print_table(out, &self.rows(operation))?;
            }
        }
        print_compression(out, self.cases.iter().map(|case| (&case.name[..], case.sent.compression())))?;
        let cold = self.cases.iter().filter_map(|case| {
            let Cold { first, after_silence } = case.cold?;
            Some(row(&case.name, [first, after_silence].map(|ratio| rounded(ratio) + "x")))
        });
        let headings =
            row("time over the steady time", ["the first 100", "100 after 2 s of silence"].map(String::from));
        if let rows @ [_, _, ..] = &[headings].into_iter().chain(cold).collect::<Vec<_>>()[..] {
            writeln!(out, "\n{}", self.operations[0].title())?;
            print_table(out, rows)?;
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

    fn rows(&self, operation: BenchOperation) -> Vec<Vec<String>> {
        let is_rate = operation == BenchOperation::Stream;
        let cell = |figure: &Figure| {
            let value =
                if is_rate { figure.bytes as f64 / figure.microseconds / 1e3 } else { figure.microseconds };
            format!("{} ±{:>2.0}% {:.1}c", rounded(value), figure.spread * 50.0, figure.cores)
        };
        let heading = format!("{}, spread, cores", if is_rate { "GB/s" } else { "µs" });
        let mut rows = vec![row(&heading, self.sizes.iter().map(|&bytes| size_label(bytes)))];
        rows.extend(self.cases.iter().map(|case| row(&case.name, case.figures_of(operation).map(cell))));
        let times = |case: &Outcome| case.figures_of(operation).map(|figure| figure.microseconds).collect();
        let cases = self.cases.iter().map(|case| (case.name.as_str(), case.is_baseline, times(case)));
        let compare = if self.cap.is_some() { ratio_rows_to_best } else { ratio_rows };
        rows.extend(compare(&cases.collect::<Vec<_>>()));
        rows
    }
}
