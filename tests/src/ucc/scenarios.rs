//! What the UCC shim must do on the lanes of one machine and on RDMA adapters alike.

use std::os::unix::process::ExitStatusExt;

use super::job::Job;
use super::ways::Way;
use crate::process::{Report, assert_success};

/// The client's scenarios in which all goes well.
pub const RESULTS: &str =
    "sizes datatypes persistent callbacks in_flight late_poster forwarded triggered_on_a_thread";

/// Runs a scenario in which rank 0 is killed. `check` gets each survivor's report, with rank 0's process id and the
/// error that the survivor then got.
pub fn survivors(job: &Job, scenario: &str, check: impl Fn(&Report, &str, &str)) {
    let reports = job.try_run(scenario);
    assert_eq!(reports[0].status.signal(), Some(libc::SIGKILL), "{}", reports[0].text);
    assert_success(&reports[1..]);
    for report in &reports[1..] {
        let mut lines = report.text.split_once("waiting for process ").unwrap().1.lines();
        let process = lines.next().unwrap();
        check(report, process, lines.find(|line| line.contains("ucc_context_progress: ")).unwrap());
    }
}

/// Runs a scenario in which rank 0 is killed. Each survivor's error must name its rank, its process and the lane.
pub fn survivors_name_it(way: Way, job: &Job, scenario: &str) {
    survivors(job, scenario, |report, process, error| {
        assert!(error.contains("exchanging with rank 0: lost peer "), "{error}");
        // Of the two connections, the one that is first found lost may have carried nothing yet.
        let names = |lane| error.contains(&format!(":{process} on lane {lane}: "));
        assert!(names(way.lane()) || names(way.control()), "{error}");
        report.assert_lanes(&[way.lane()]);
    });
}
