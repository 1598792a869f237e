//! Runs a command that runs tests, and reports each test that skipped as skipped.
//!
//! Rust's test runner knows no skips, and counts such a test as passed. Ours print a line first, as
//! `putlane_tests::needs` writes it, and fail where this program is not there to read it.
//! This uses nothing but `std`, so that make can build it alone.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader};
use std::process::{Command, ExitCode};

#[derive(Default)]
struct Summary {
    passed: usize,
    failed: usize,
    skipped: usize,
    /// What the tests of the current program lack, by name.
    skipping: BTreeMap<String, BTreeSet<String>>,
    /// How many tests each piece of advice would let run.
    advice: BTreeMap<String, usize>,
    /// The start of a line that a skip has cut in two.
    unfinished: String,
}

impl Summary {
    /// Takes a line of the runner's, and returns the line to show for it.
    fn take(&mut self, line: &str) -> Option<String> {
        if let Some((before, skip)) = line.split_once("SKIPPED ")
            && let Some((name, advice)) = skip.split_once(": ")
        {
            self.unfinished += before;
            self.skipping.entry(name.into()).or_default().insert(advice.into());
            return None;
        }
        let line = std::mem::take(&mut self.unfinished) + line;
        if let Some(counts) = line.strip_prefix("test result: ") {
            return Some(self.end_program(counts));
        }
        match line.strip_prefix("test ").and_then(|rest| rest.split_once(" ... ")) {
            Some((name, "ok")) if self.skipping.contains_key(name) => {
                Some(format!("test {name} ... skipped"))
            }
            Some((name, "FAILED")) => {
                self.skipping.remove(name);
                Some(line)
            }
            Some((_, outcome)) => {
                if let Some(advice) = outcome.strip_prefix("ignored, ") {
                    *self.advice.entry(advice.into()).or_default() += 1;
                }
                Some(line)
            }
            None => Some(line),
        }
    }

    fn end_program(&mut self, counts: &str) -> String {
        let count = |what: &str| {
            let before = counts.split_once(what).map_or("", |(before, _)| before);
            before.split_whitespace().last().and_then(|number| number.parse::<usize>().ok()).unwrap_or(0)
        };
        let passed = count(" passed").saturating_sub(self.skipping.len());
        let (failed, skipped) = (count(" failed"), self.skipping.len() + count(" ignored"));
        for advice in std::mem::take(&mut self.skipping).into_values().flatten() {
            *self.advice.entry(advice).or_default() += 1;
        }
        self.passed += passed;
        self.failed += failed;
        self.skipped += skipped;
        let time = counts.rsplit_once("; ").map_or("", |(_, time)| time);
        format!("this program: {passed} passed; {failed} failed; {skipped} skipped; {time}")
    }

    fn closing_lines(&self) -> String {
        let mut text = String::from(if self.advice.is_empty() { "" } else { "To run the skipped tests:\n" });
        for (advice, tests) in &self.advice {
            text += &format!("{tests:>5}  {advice}\n");
        }
        text + &format!("{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

fn main() -> io::Result<ExitCode> {
    let mut words = std::env::args_os().skip(1);
    let program = words.next().ok_or_else(|| io::Error::other("usage: summarise COMMAND..."))?;
    let (output, input) = io::pipe()?;
    let mut child = Command::new(program)
        .args(words)
        .env("TEST_COUNTS_SKIPS", "1")
        .stdout(input.try_clone()?)
        .stderr(input)
        .spawn()?;
    let mut summary = Summary::default();
    for line in BufReader::new(output).split(b'\n') {
        if let Some(line) = summary.take(&String::from_utf8_lossy(&line?)) {
            println!("{line}");
        }
    }
    let has_passed = child.wait()?.success();
    if !has_passed && summary.failed == 0 {
        println!("A test program did not build, or did not run to its end. It counts as one failure.");
        summary.failed = 1;
    }
    println!("{}", summary.closing_lines());
    Ok(if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

#[test]
fn a_skip_is_never_counted_as_a_pass() {
    let output = "SKIPPED a: install x\nSKIPPED a: install y\ntest a ... ok\ntest b ... SKIPPED b: install x\nok\n\
                  SKIPPED c: install z\ntest c ... FAILED\ntest d ... ok\n\
                  test result: FAILED. 3 passed; 1 failed; 0 ignored; finished in 1s\n\
                  test a ... ok\ntest e ... ignored, install y\n\
                  test result: ok. 1 passed; 0 failed; 1 ignored; finished in 2s";
    let mut summary = Summary::default();
    let shown: Vec<String> = output.lines().filter_map(|line| summary.take(line)).collect();
    assert_eq!(shown[..2], ["test a ... skipped", "test b ... skipped"]);
    assert_eq!(shown[4..6], ["this program: 1 passed; 1 failed; 2 skipped; finished in 1s", "test a ... ok"]);
    let expected =
        "To run the skipped tests:\n    2  install x\n    2  install y\n2 passed, 1 failed, 3 skipped";
    assert_eq!(summary.closing_lines(), expected);
}
