//! What teams take is bounded and given back, and what the system denies has an error or another way.

use std::process::Command;

use putlane_tests::needs::has_namespaces;
use putlane_tests::on_each_host;
use putlane_tests::paths::built;
use putlane_tests::process::{Report, Setup, assert_success, isolated};
use putlane_tests::ucc::Way::{self, Cuda, CudaStaged, Pulled, Shareable, Tcp, Ucx};
use putlane_tests::ucc::{Job, Load, on_each, shim};
use tempfile::TempDir;

use super::{on_newest, stock};

#[test]
fn strangers_get_nothing_and_do_not_keep_a_team_from_connecting() {
    on_each(&[Pulled, Tcp, Ucx], |way, job| {
        let report = job.run("strangers");
        report.assert_lanes(&[way.lane()]);
        // By default there is a socket file beside the TCP port.
        report.assert_says(if way != Pulled {
            "200 strangers got nothing"
        } else {
            "400 strangers got nothing"
        });
    });
}

#[test]
fn a_thousand_teams_that_end_or_fail_leak_nothing() {
    on_each(&[Shareable, Cuda, CudaStaged, Tcp, Ucx], |way, job| {
        // Starting UCX and its workers makes a cycle twenty times as long.
        let job = job.set("JOB_CYCLES", if way == Ucx { "24" } else { "1000" });
        Job { ranks: 2, ..job.counting_the_heap() }.run("team_cycles").assert_lanes(&[way.lane()]);
    });
}

#[test]
fn forking_and_exiting_with_live_teams_are_safe() {
    on_each(&Way::ALL, |way, job| Job { ranks: 2, ..job }.run("fork_and_exit").assert_lanes(&[way.lane()]));
}

#[test]
fn too_few_descriptors_is_an_error_that_names_the_limit_on_every_rank() {
    on_each(&[Shareable, Cuda, Tcp, Ucx], |way, job| {
        let reports = job.set("JOB_STEP", if way == Ucx { "5" } else { "1" }).try_run("few_descriptors");
        assert_success(&reports);
        for report in &reports {
            let failures: Vec<_> = report.text.split("the attempt failed").collect();
            let failures = failures.split_last().unwrap().1;
            assert!(failures.len() > 4, "{}", report.text);
            failures.iter().for_each(|lines| assert!(lines.contains("`ulimit -n`"), "{lines}"));
        }
    });
}

#[test]
fn ucx_keys_are_destroyed_before_their_endpoint_is_closed() {
    on_each(&[Ucx], |_, job| {
        // With a choice of transports an endpoint is closed, as on RDMA, and does not just end with its worker.
        let job = job.set("NCCL_UCX_TLS", "tcp,self").set("LD_AUDIT", built("ucc/key_audit.so"));
        let report = Job { ranks: 2, ..job }.run("long_blocks fork_and_exit");
        let left = report.text.lines().filter_map(|line| line.split_once("is closed with "));
        assert_eq!(left.map(|(_, left)| left).collect::<Vec<_>>(), ["0 left"; 2], "{}", report.text);
    });
}

#[test]
fn forbidden_ptrace_leads_to_staging() {
    on_each(&[Pulled], |_, job| {
        // libucc's own UCX would attach too.
        let job = job.set("UCX_TLS", "^cma").set("PUTLANE_VERBOSE", "1");
        let report = job.run("no_ptrace long_blocks");
        report.assert_lanes(&["shm"]);
        report.assert_says("will stage its messages: reading the peer's memory: Operation not permitted");
        assert!(!report.text.contains(" pulled="));
    });
}

#[test]
fn ptrace_that_is_forbidden_after_the_first_pulls_leads_to_staging() {
    on_each(&[Pulled], |_, job| {
        let job = job.set("UCX_TLS", "^cma").set("PUTLANE_VERBOSE", "1");
        let report = job.run("long_blocks no_ptrace blocks_in_flight long_blocks");
        report.assert_lanes(&["shm"]);
        report.assert_says(" pulled=");
        let refusal = "will stage its messages: reading the peer's memory: Operation not permitted";
        assert_eq!(report.text.matches(refusal).count(), 3 * 2, "once for each connection: {}", report.text);
    });
}

#[test]
fn a_tiny_dev_shm_is_enough_and_a_full_one_leads_to_tcp() {
    let Some(job) = Shareable.job() else { return };
    if !has_namespaces() {
        return;
    }
    isolated(&Setup::default().wrapped(&["unshare", "--map-root-user", "--mount"]), || {
        // libucc's own UCX would need room there.
        let job = job.set("PUTLANE_DIR", "").set("UCX_TLS", "tcp,self");
        for (options, lane) in [("size=4k", "shm"), ("size=4k,nr_inodes=1", "tcp")] {
            let mount =
                Command::new("mount").args(["-t", "tmpfs", "-o", options, "none", "/dev/shm"]).status();
            assert!(mount.unwrap().success());
            job.run("long_blocks").assert_lanes(&[lane]);
        }
    });
}

/// By how much the heap grew on the rank where it grew most.
fn growth(report: &Report, cycles: u32) -> i64 {
    let prefix = format!("{cycles} cycles grew the heap by ");
    report.text.lines().filter_map(|line| line.strip_prefix(&prefix)?.parse().ok()).max().unwrap()
}

on_each_host!(map_and_unmap_cycles_leak_nothing: v1_8 + v1_6);
fn map_and_unmap_cycles_leak_nothing(job: Job) {
    // Far less than the smallest block, 32 bytes, for each cycle.
    const SLACK: i64 = 1 << 10;
    let job = job.counting_the_heap();
    let report = Job { ranks: 2, ..job.with(["shareable"; 2]) }.run("cycles");
    assert!(growth(&report, 100_000) < SLACK && growth(&report, 300) < SLACK, "{}", report.text);
}

/// UCC 1.5 never frees the tables behind its own handles, and blocks grow when they fill the gaps.
#[test]
#[ignore = "run `make test-all`"]
fn map_and_unmap_cycles_leak_no_more_than_stock_1_5() {
    if let Some(job) = Job::on("1.5").map(|job| job.with_default_hooks()) {
        let [stock, ours] =
            [Load::Stock, Load::Preloaded].map(|load| Job { ranks: 1, load, ..job.clone() }.run("cycles"));
        assert!(
            growth(&ours, 100_000) < growth(&stock, 100_000) + 16 * 100_000,
            "{}{}",
            stock.text,
            ours.text
        );
    }
}

#[test]
fn a_steady_stream_of_collectives_allocates_nothing() {
    on_newest(|job| {
        // The counter knows our libraries by the end of their name.
        let scratch = TempDir::new().unwrap();
        let alias = scratch.path().join("ucc-putlane.so");
        std::os::unix::fs::symlink(shim(), &alias).unwrap();
        let preload = format!("{} {}", built("doubles/count_allocations.so").display(), alias.display());
        for lane in ["shm", "tcp", "ucx"] {
            let job = job.with_default_hooks().set("LD_PRELOAD", &preload).set("PUTLANE_LANES", lane);
            Job { ranks: 2, load: Load::Stock, ..job }.run("steady").assert_lanes(&[lane]);
        }
    });
}
