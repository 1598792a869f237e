//! The table of calls by build in docs/contributing/openmpi.md, which is made from what the `calls` client does on each.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use putlane_core::ompi::calls::{CALLS, Call, Pattern};

use super::calls::passes_every_call;
use super::job::{DEBIAN, Job, V4_1_1, V4_1_6, V5_0, staged};
use crate::paths::root;

/// The heading, the host and the PML of each column. On the fake driver UCX knows no GPU memory.
pub const SETUPS: [(&str, &str, &str); 8] = [
    ("Debian, ob1", DEBIAN, "ob1"),
    ("Debian, ucx", DEBIAN, "ucx"),
    ("4.1.1, ob1", V4_1_1, "ob1"),
    ("4.1.1, ucx", V4_1_1, "ucx"),
    ("4.1.6, ob1", V4_1_6, "ob1"),
    ("4.1.6, ucx", V4_1_6, "ucx"),
    ("5.0, ob1", V5_0, "ob1"),
    ("5.0, ucx", V5_0, "ucx"),
];

const BEGIN: &str = "<!-- The table is generated from the tests by `make generated`. -->\n\n";

/// Who handled the GPU buffers of each call that a host has, by its name without `MPI_`.
#[derive(Debug, PartialEq)]
pub struct Column(BTreeMap<&'static str, &'static str>);

impl Column {
    /// Makes every call with contiguous GPU buffers. Each must pass.
    pub fn of(stock: Job) -> Self {
        let (report, calls) = passes_every_call(&stock, "plain");
        let staged = staged(&report);
        let cell = |call: &Call| if staged.contains_key(call.name) { "staged" } else { "own" };
        Self(calls.into_iter().map(|call| (short_name(call), cell(call))).collect())
    }

    /// What the page says of one of the [`SETUPS`].
    pub fn documented(host: &str, pml: &str) -> Self {
        let place = SETUPS.iter().position(|setup| (setup.1, setup.2) == (host, pml)).unwrap();
        let page = std::fs::read_to_string(path()).unwrap();
        let mut column = BTreeMap::new();
        for row in split(&page)[1].lines().skip(2) {
            let cells: Vec<_> = row.split('|').map(str::trim).collect();
            let Some(cell) = ["staged", "own"].into_iter().find(|&cell| cell == cells[2 + place]) else {
                continue;
            };
            let is_listed = |name: &&str| cells[1].split([' ', ',']).any(|listed| listed == *name);
            column.extend(CALLS.iter().map(short_name).filter(is_listed).map(|name| (name, cell)));
        }
        Self(column)
    }
}

pub fn path() -> PathBuf {
    root().join("docs/contributing/openmpi.md")
}

/// The page with a new table, which has a column for each of the [`SETUPS`].
pub fn page_with(columns: &[Column]) -> String {
    let mut rows: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for call in CALLS.iter().filter(|call| call.name.starts_with("MPI_")) {
        let name = short_name(call);
        let cells: Vec<_> = columns.iter().map(|column| column.0.get(name).copied().unwrap_or("–")).collect();
        rows.entry((family(call), cells)).or_default().push(name);
    }
    let headings = SETUPS.map(|(heading, ..)| heading).join(" | ");
    let mut table = format!("| calls | {headings} |\n|---|{}\n", "---|".repeat(SETUPS.len()));
    for (((_, family), cells), names) in rows {
        writeln!(table, "| **{family}:** {} | {} |", names.join(", "), cells.join(" | ")).unwrap();
    }
    let page = std::fs::read_to_string(path()).unwrap();
    let [before, _, after] = split(&page);
    format!("{before}{table}{after}")
}

/// What comes before the table, the table, and what comes after it.
fn split(page: &str) -> [&str; 3] {
    let start = page.find(BEGIN).expect("the page has lost the table's comment") + BEGIN.len();
    let end = start + page[start..].find("\n\n").unwrap() + 1;
    [&page[..start], &page[start..end], &page[end..]]
}

/// Without its prefix, so that a persistent collective has one name in Open MPI 4 and 5.
fn short_name(call: &Call) -> &'static str {
    call.name.split_once('_').unwrap().1
}

/// The place and the name of a call's part of the table.
fn family(call: &Call) -> (usize, &'static str) {
    use Pattern::*;
    match call.pattern {
        Message | Buffered | Replace | Partitioned => (0, "Messages"),
        Bcast | Gather | Scatter | Allgather | Alltoall | NeighborAllgather | NeighborAlltoall => {
            (1, "Collectives")
        }
        Reduce | Allreduce | Exscan | ReduceScatter | ReduceLocal => (2, "Reductions"),
        Pack | Unpack => (3, "Packing"),
        File => (4, "Files"),
        OneSided | Atomic => (5, "One-sided"),
    }
}
