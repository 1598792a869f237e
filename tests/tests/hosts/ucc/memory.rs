//! Each kind of memory takes the best way that is open to it.

use putlane_tests::needs::has_namespaces;
use putlane_tests::ucc::{Job, RESULTS};

use super::{FAILURES, on_newest};

#[test]
fn shareable_memory_is_written_directly() {
    on_newest(|job| {
        let report = job.with(["malloc", "shareable"]).run(&format!("{RESULTS} imports_close"));
        report.assert_lanes(&["shm"]);
        report.assert_says(" direct=");
        job.with(["shareable"; 2]).set("PUTLANE_LANES", "ucx").run("sizes").assert_lanes(&["ucx"]);
    });
}

#[test]
fn private_memory_is_pulled_where_that_is_allowed_and_staged_elsewhere() {
    on_newest(|job| {
        let job = job.set("PUTLANE_PULL_FROM", "1K").set("UCC_LOG_LEVEL", "info");
        job.run(&format!("{RESULTS} {FAILURES}")).assert_says(" pulled=");
        assert!(!job.set("PUTLANE_PULL_FROM", "off").run("sizes").text.contains(" pulled="));
        if !has_namespaces() {
            return;
        }
        // libucc refuses ranks with the same process id, so each uses up some ids first.
        let start = r#"for _ in $(seq 0 $JOB_RANK); do /bin/true; done; "$0" "$@"; exit"#;
        let unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "sh", "-c", start];
        let setup = job.setup.clone().wrapped(&unshare);
        let apart = Job { setup, ..job }.set("UCX_TLS", "tcp,self").run("sizes");
        apart.assert_lanes(&["shm"]);
        apart.assert_says("will stage its messages");
        assert!(!apart.text.contains(" pulled="));
    });
}

#[test]
fn gpu_buffers_take_every_lane_on_the_fake_driver() {
    on_newest(|job| {
        let job = Job { setup: job.setup.clone().fake_gpu(), ..job };
        for memory in ["gpu", "gpu-vmm"] {
            job.with([memory; 2]).run("sizes persistent late_poster imports_close").assert_lanes(&["cuda"]);
        }
        job.with(["gpu"; 2]).set("FAKE_CUDA_NO_IMPORT", "1").run("sizes").assert_lanes(&["cuda-staged"]);
        for lane in ["tcp", "ucx"] {
            job.with(["gpu"; 2]).set("PUTLANE_LANES", lane).run("sizes").assert_lanes(&[lane]);
        }
        // The shortest blocks of host memory travel in their records, on `shm`.
        job.with(["malloc", "gpu"]).run("sizes").assert_lanes(&["cuda", "shm"]);
        // A collective in place has the destination for its source, and so stays in host memory.
        job.with(["gpu", "shareable"]).run("sizes").assert_lanes(&["cuda-staged", "shm"]);
        job.with(["gpu"; 2]).run(FAILURES).assert_lanes(&["cuda"]);
    });
}
