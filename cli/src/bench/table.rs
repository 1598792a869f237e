//! Tables of figures, as text.

use std::io::{self, Write};

/// Formats a value with about three significant digits.
pub fn rounded(value: f64) -> String {
    format!("{value:.*}", [0.1, 10.0, 100.0].into_iter().filter(|&limit| value < limit).count())
}

pub fn row(label: &str, cells: impl IntoIterator<Item = String>) -> Vec<String> {
    [label.into()].into_iter().chain(cells).collect()
}

/// Compares our cases with each baseline. A case is its name, whether it is a baseline, and its times.
pub fn ratio_rows(cases: &[(&str, bool, Vec<f64>)]) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for (baseline, _, theirs) in cases.iter().filter(|(_, is_baseline, _)| *is_baseline) {
        rows.push(vec![format!("times as fast as {baseline}")]);
        for (name, _, ours) in cases.iter().filter(|(_, is_baseline, _)| !is_baseline) {
            let ratios = theirs.iter().zip(ours).map(|(theirs, ours)| rounded(theirs / ours) + "x");
            rows.push(row(&format!("  {name}"), ratios));
        }
    }
    rows
}

pub fn print_table(out: &mut impl Write, rows: &[Vec<String>]) -> io::Result<()> {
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
