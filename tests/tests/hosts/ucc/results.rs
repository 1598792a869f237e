//! Collectives give what stock UCC gives, and libucc gets whatever we do not take.

use putlane_tests::needs::has_namespaces;
use putlane_tests::on_each_host;
use putlane_tests::paths::built;
use putlane_tests::process::{Setup, assert_success, run_together};
use putlane_tests::ucc::{Job, Load, NEWEST, RESULTS, digests, host, shim};
use tempfile::TempDir;

use super::{on_newest, stock};

const ONE_SIDED: &str = "alltoall:0-inf:@onesided";

on_each_host!(results_agree_with_stock: v1_8 + v1_5 v1_6);
fn results_agree_with_stock(job: Job) {
    for ranks in 1..=4 {
        let stock = Job { ranks, load: Load::Stock, ..job.clone() }.run(RESULTS);
        assert!(!stock.text.contains("putlane:"));
        for (load, lane) in [Load::Preloaded, Load::Linked]
            .into_iter()
            .flat_map(|load| ["shm", "tcp", "ucx"].map(|lane| (load, lane)))
        {
            let job = Job { ranks, load, ..job.set("PUTLANE_LANES", lane) };
            // One rank has no peer to count bytes for.
            let ours = if ranks == 1 { job.set("UCC_LOG_LEVEL", "info") } else { job }.run(RESULTS);
            assert_eq!(digests(&ours), digests(&stock));
            match ranks {
                1 => ours.assert_says("collectives with global handles run as puts"),
                _ => ours.assert_lanes(&[lane]),
            }
        }
        if ranks == 3 {
            let job = job
                .set("PUTLANE_LANES", "ucx,tcp")
                .set("PUTLANE_COMPRESS", "on")
                .set("PUTLANE_ENCRYPT", "on");
            let ours = Job { ranks, load: Load::Preloaded, ..job.set("PUTLANE_VERBOSE", "on") }.run(RESULTS);
            assert_eq!(digests(&ours), digests(&stock));
            ours.assert_lanes(&["tcp"]);
            ours.assert_says(", encrypted");
        }
    }
}

#[test]
fn it_runs_under_mpirun_beside_open_mpis_own_use_of_ucc() {
    let Some(prefix) = host(NEWEST) else { return };
    // This mpirun refuses to listen on loopback alone, so it gets a network that has nothing else.
    if !has_namespaces() {
        return;
    }
    let apart = Setup::default().own_network();
    let scratch = TempDir::new().unwrap();
    let mpirun = |preload: &std::path::Path| {
        let mut command = apart.command(&prefix.join("bin/mpirun"), &scratch);
        command.args(
            "--allow-run-as-root --oversubscribe --bind-to none -n 3 --mca pml ob1 --mca btl self,sm"
                .split(' '),
        );
        command.args("--mca coll_ucc_enable 1 --mca coll_ucc_priority 100".split(' '));
        command
            .args("--mca coll_ucc_verbose 3 -x".split(' '))
            .arg(format!("LD_PRELOAD={}", preload.display()));
        command.arg(built("ucc/1.8/client-mpi")).args([
            "malloc",
            "malloc",
            "sizes",
            "persistent",
            "forwarded",
        ]);
        command.env("OPAL_PREFIX", &prefix).env("TMPDIR", scratch.path());
        let reports = run_together(vec![command], &scratch);
        assert_success(&reports);
        reports.into_iter().next().unwrap()
    };
    let (stock, ours) = (mpirun("".as_ref()), mpirun(&shim()));
    assert_eq!(digests(&ours), digests(&stock));
    ours.assert_lanes(&["shm"]);
    ours.assert_says("running ucc iallgather");
}

#[test]
#[ignore = "run `make test-all`"]
fn older_releases_get_everything_and_are_told_once() {
    for job in ["1.3", "1.4"].into_iter().filter_map(Job::on) {
        let report = Job { program: "old-client", ..job }.run("");
        assert_eq!(report.text.matches("putlane:").count(), 3, "{}", report.text);
        assert_eq!(report.text.matches("putlane needs 1.5 or later").count(), 3);
    }
}

fn disabled(job: &Job) -> Job {
    job.set("PUTLANE_DISABLE", "1").set("PUTLANE_LANES", "shn").set("PUTLANE_VERBOSE", "1")
}

#[test]
fn disabled_it_leaves_every_call_to_libucc_whatever_else_is_set() {
    let results = |job: Job| {
        let report = job.run(&format!("{RESULTS} footprint"));
        assert!(!report.text.contains("putlane:"), "{}", report.text);
        let mut lines: Vec<_> =
            report.text.lines().filter(|line| line.starts_with("rank ")).map(String::from).collect();
        lines.sort_unstable();
        lines
    };
    on_newest(|job| {
        let stock = results(Job { load: Load::Stock, ..job.clone() });
        assert_eq!(stock.len(), 2 * job.ranks, "{stock:?}");
        for load in [Load::Preloaded, Load::Linked] {
            assert_eq!(results(Job { load, ..disabled(&job) }), stock);
        }
        // A program that calls our allocator has no other to turn to.
        disabled(&job).with(["shareable"; 2]).run("sizes").assert_lanes(&[]);
    });
}

#[test]
#[ignore = "run `make test-all`"]
fn disabled_it_tells_an_older_release_nothing() {
    if let Some(job) = Job::on("1.4") {
        assert_eq!(
            Job { program: "old-client", ..disabled(&job) }.run("").text.matches("putlane:").count(),
            0
        );
    }
}

on_each_host!(libucc_gets_handles_that_it_can_use: v1_8 + v1_5 v1_6);
fn libucc_gets_handles_that_it_can_use(job: Job) {
    job.run("forwarded").assert_lanes(&[]);
    let one_sided = job.set("UCC_TL_UCP_TUNE", "alltoallv:0-inf:@onesided");
    one_sided.run("onesided_alltoallv").assert_lanes(&[]);
    if job.version == NEWEST {
        job.run("offload").assert_lanes(&[]);
    }
}

/// Stock then returns OK from an export, and no handle.
#[test]
fn memory_is_mapped_where_libucc_has_no_transport_for_that() {
    on_newest(|job| {
        let job = Job { ranks: 1, ..job.set("UCC_TLS", "self").set("UCC_LOG_LEVEL", "info") };
        job.run("sizes second_unmap").assert_says("collectives with global handles run as puts");
    });
}

/// With this setting stock writes before the owner has posted, puts at the wrong offsets, and hangs at a second post.
#[test]
fn what_stock_gets_wrong_one_sided_is_right() {
    on_newest(|job| {
        let job = job.set("UCC_TL_UCP_TUNE", ONE_SIDED);
        job.run("late_poster sizes persistent").assert_lanes(&["shm"]);
        let stock = Job { load: Load::Stock, ranks: 2, ..job }.try_run("datatypes");
        assert!(stock.iter().any(|rank| rank.text.contains("memcmp(actual, expected")), "{}", stock[0].text);
    });
}

#[test]
fn another_thread_may_make_the_progress() {
    on_newest(|job| Job { ranks: 2, ..job }.run("threads").assert_lanes(&["shm"]));
}
