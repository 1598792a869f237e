//! Tables of figures, as text.

use std::io::{self, Write};

/// Formats a value with about three significant digits.
pub fn rounded(value: f64) -> String {
    format!("{value:.*}", [0.1, 10.0, 100.0].into_iter().filter(|&limit| value < limit).count())
}

pub fn row(label: &str, cells: impl IntoIterator<Item = String>) -> Vec<String> {
    [label.into()].into_iter().chain(cells).collect()
}

/// A case's name, whether it is a baseline, and its times.
pub type CaseTimes<'a> = (&'a str, bool, Vec<f64>);

/// Compares our cases with each baseline.
pub fn ratio_rows(cases: &[CaseTimes]) -> Vec<Vec<String>> {
    baselines(cases).flat_map(|(name, _, times)| rows_against(name, times, cases)).collect()
}

/// Compares our cases with whichever baseline is fastest in each column.
pub fn ratio_rows_to_best(cases: &[CaseTimes]) -> Vec<Vec<String>> {
    let names: Vec<&str> = baselines(cases).map(|&(name, ..)| name).collect();
    if names.len() < 2 {
        return ratio_rows(cases);
    }
    let best = |column: usize| baselines(cases).map(|(.., times)| times[column]).fold(f64::MAX, f64::min);
    let times: Vec<f64> = (0..cases[0].2.len()).map(best).collect();
    rows_against(&format!("the better of {}", names.join(" and ")), &times, cases)
}

fn baselines<'a>(cases: &'a [CaseTimes]) -> impl Iterator<Item = &'a CaseTimes<'a>> {
    cases.iter().filter(|(_, is_baseline, _)| *is_baseline)
}

fn rows_against(baseline: &str, theirs: &[f64], cases: &[CaseTimes]) -> Vec<Vec<String>> {
    let mut rows = vec![vec![format!("times as fast as {baseline}")]];
    for (name, _, ours) in cases.iter().filter(|(_, is_baseline, _)| !is_baseline) {
        let ratios = theirs.iter().zip(ours).map(|(theirs, ours)| rounded(theirs / ours) + "x");
        rows.push(row(&format!("  {name}"), ratios));
    }
    rows
}

/// Prints by how much `tcp` shrank the bytes of each named case that has counted them, if any has.
pub fn print_compression<'a>(
    out: &mut impl Write,
    cases: impl Iterator<Item = (&'a str, Option<f64>)>,
) -> io::Result<()> {
    let mut rows = vec![row("over the whole case", ["compression".into()])];
    rows.extend(cases.filter_map(|(name, ratio)| Some(row(name, [rounded(ratio?) + "x"]))));
    if rows.len() == 1 {
        return Ok(());
    }
    writeln!(out)?;
    print_table(out, &rows)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_better_baseline_is_chosen_for_each_column() {
        let cases =
            [("a", true, vec![4.0, 9.0]), ("b", true, vec![8.0, 3.0]), ("ours", false, vec![2.0, 1.0])];
        let expected = [&["times as fast as the better of a and b"][..], &["  ours", "2.00x", "3.00x"]];
        assert_eq!(ratio_rows_to_best(&cases), expected);
    }
}
