//! Triggered posts on streams. Those on a thread are among the results that must agree with stock.

use putlane_tests::on_each_host;
use putlane_tests::paths::built;
use putlane_tests::ucc::{Job, Load, NEWEST, digests};

/// The release with fake streams preloaded.
fn stock(version: &'static str) -> Option<Job> {
    // libucc's algorithm for short blocks has an executor for host memory, and so takes no notice of a stream.
    let job = Job::on(version)?.set("UCC_TL_UCP_TUNE", "alltoall:0-inf:@pairwise");
    Some(job.set("LD_PRELOAD", built("ucc/fake_stream.so")))
}

on_each_host!(a_triggered_collective_keeps_its_place_in_its_stream_as_on_stock: v1_8 + v1_5 v1_6);
fn a_triggered_collective_keeps_its_place_in_its_stream_as_on_stock(job: Job) {
    const SCENARIOS: &str = "triggered_on_a_stream triggered_on_two_streams";
    let stock = Job { load: Load::Stock, ..job.clone() }.run(SCENARIOS);
    for lane in ["shm", "tcp"] {
        let ours = job.set("PUTLANE_LANES", lane).run(SCENARIOS);
        assert_eq!(digests(&ours), digests(&stock));
        ours.assert_lanes(&[lane]);
    }
}

#[test]
fn a_stream_goes_on_after_its_triggered_collective_has_failed() {
    let Some(job) = stock(NEWEST) else { return };
    job.run("triggered_and_failed").assert_says("rank 1 has refused this collective");
}

#[test]
fn no_gpu_memory_is_unmapped_while_a_stream_waits_for_a_collective() {
    let Some(job) = stock(NEWEST) else { return };
    let job = Job { setup: job.setup.clone().fake_gpu(), ..job.with(["gpu"; 2]) };
    job.run("unmapped_behind_a_stream").assert_lanes(&["cuda"]);
}
