//! The UCC shim inside conda-forge's UCC. The scenarios are in `tests/clients/ucc/`.

mod lost_rank;
mod resources;
mod triggered;

use std::ffi::{c_int, c_void};
use std::ptr;

use putlane_tests::needs::has_namespaces;
use putlane_tests::packages::released_symbols;
use putlane_tests::paths::built;
use putlane_tests::process::{Report, Setup, assert_success, isolated, run_together};
use putlane_tests::ucc::{Job, Load, NEWEST, RESULTS, digests, host, shim};
use tempfile::TempDir;

const FAILURES: &str = "one_rank_refuses unequal_sizes different_orders stale_import unmapped_by_owner \
    unmapped_in_flight timeout abandoned";
const ONE_SIDED: &str = "alltoall:0-inf:@onesided";

fn on_newest(test: impl FnOnce(Job)) {
    if let Some(job) = Job::on(NEWEST) {
        test(job);
    }
}

fn assert_says_all(report: &Report, causes: &[&str]) {
    causes.iter().for_each(|cause| report.assert_says(cause));
}

fn results_agree_with_stock(version: &'static str) {
    let Some(job) = Job::on(version) else { return };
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
    }
}

#[test]
fn results_agree_with_stock_1_5() {
    results_agree_with_stock("1.5");
}

#[test]
fn results_agree_with_stock_1_6() {
    results_agree_with_stock("1.6");
}

#[test]
fn results_agree_with_stock_1_8() {
    results_agree_with_stock("1.8");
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
fn older_releases_get_everything_and_are_told_once() {
    for job in ["1.3", "1.4"].into_iter().filter_map(Job::on) {
        let report = Job { program: "old-client", ..job }.run("");
        assert_eq!(report.text.matches("putlane:").count(), 3, "{}", report.text);
        assert_eq!(report.text.matches("putlane needs 1.5 or later").count(), 3);
    }
}

#[test]
fn disabled_it_leaves_every_call_to_libucc_whatever_else_is_set() {
    let disabled =
        |job: &Job| job.set("PUTLANE_DISABLE", "1").set("PUTLANE_LANES", "shn").set("PUTLANE_VERBOSE", "1");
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
    if let Some(job) = Job::on("1.4") {
        assert_eq!(
            Job { program: "old-client", ..disabled(&job) }.run("").text.matches("putlane:").count(),
            0
        );
    }
}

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

#[test]
fn libucc_gets_handles_that_it_can_use() {
    for job in ["1.5", "1.6", "1.8"].into_iter().filter_map(Job::on) {
        job.run("forwarded").assert_lanes(&[]);
        let one_sided = job.set("UCC_TL_UCP_TUNE", "alltoallv:0-inf:@onesided");
        one_sided.run("onesided_alltoallv").assert_lanes(&[]);
    }
    on_newest(|job| job.run("offload").assert_lanes(&[]));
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

#[test]
fn bad_input_gets_a_code_and_a_line() {
    for job in ["1.5", "1.6", "1.8"].into_iter().filter_map(Job::on) {
        let scenarios =
            "damaged_handles null_arguments second_unmap destroyed_context bad_collectives misused_requests";
        let report = Job { ranks: 2, ..job }.run(scenarios);
        assert_says_all(
            &report,
            &[
                "ucc_mem_map: the UCC memory handle is cut short or altered",
                "ucc_mem_map: the UCC memory handle was not made by putlane",
                "ucc_mem_map: memh_size is NULL",
                "ucc_mem_map: there are no 4096 bytes at 0x0",
                "ucc_mem_map: one call maps one segment",
                "is not a mapped handle",
                "ucc_mem_unmap: the handle's context has been destroyed",
                "lie outside the region of 4096 bytes",
                "is not an array of handles",
                "the source and the destination overlap",
                "ucc_collective_triggered_post: ee is NULL",
                "the request has already been finalized",
                "one of the request's handles has been unmapped",
            ],
        );
    }
}

#[test]
fn trouble_on_one_rank_is_an_error_on_all() {
    on_newest(|job| {
        for job in [
            job.clone(),
            job.with(["shareable"; 2]),
            job.set("PUTLANE_LANES", "tcp"),
            job.set("PUTLANE_LANES", "ucx"),
        ] {
            assert_says_all(
                &job.run(FAILURES),
                &[
                    "rank 0 has refused this collective",
                    "disagree on the order of their operations",
                    "rank 0 has unmapped the destination",
                    "the handle's owner has unmapped its memory",
                    "memory was unmapped while a collective was using it",
                    "a collective timed out",
                ],
            );
        }
    });
}

#[test]
fn ranks_that_cannot_connect_all_fail() {
    on_newest(|job| {
        let job = job.set("PUTLANE_LANES", "shm");
        let apart =
            Job { first_rank_has: Some(("PUTLANE_LANES", "ucx")), ..job.clone() }.run("cannot_connect");
        apart.assert_says("no lane reaches the peer");
        let misspelt = Job { first_rank_has: Some(("PUTLANE_LANES", "shn")), ..job }.run("cannot_connect");
        assert_says_all(&misspelt, &["PUTLANE_LANES takes", "rank 0 could not start"]);
    });
}

/// By how much the heap grew on the rank where it grew most.
fn growth(report: &Report, cycles: u32) -> i64 {
    let prefix = format!("{cycles} cycles grew the heap by ");
    report.text.lines().filter_map(|line| line.strip_prefix(&prefix)?.parse().ok()).max().unwrap()
}

#[test]
fn map_and_unmap_cycles_leak_nothing() {
    // Far less than the smallest block, 32 bytes, for each cycle.
    const SLACK: i64 = 1 << 10;
    for job in ["1.6", "1.8"].into_iter().filter_map(Job::on) {
        let job = job.counting_the_heap();
        let report = Job { ranks: 2, ..job.with(["shareable"; 2]) }.run("cycles");
        assert!(growth(&report, 100_000) < SLACK && growth(&report, 300) < SLACK, "{}", report.text);
    }
    // UCC 1.5 never frees the tables behind its own handles, and blocks grow when they fill the gaps.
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

#[test]
fn it_loads_without_ucc_and_exports_only_its_own_calls() {
    let report = isolated(&Setup::default(), || {
        // SAFETY: each symbol is given its C prototype and valid arguments.
        unsafe {
            let library = libloading::Library::new(shim()).unwrap();
            let allocate =
                library.get::<extern "C" fn(usize, *mut *mut u8) -> c_int>("putlane_ucc_alloc").unwrap();
            let free = library.get::<extern "C" fn(*mut u8) -> c_int>("putlane_ucc_free").unwrap();
            let mut memory = ptr::null_mut();
            assert_eq!([allocate(0, &mut memory), allocate(1, ptr::null_mut())], [-3, -3]);
            assert_eq!(allocate(usize::MAX, &mut memory), -5);
            assert_eq!(allocate(5000, &mut memory), 0);
            assert_eq!(memory.add(4999).replace(1), 0);
            assert_eq!(
                [memory.add(1), memory, memory, ptr::null_mut()].map(|memory| free(memory)),
                [-3, 0, -3, 0]
            );
            let unmap = library.get::<extern "C" fn(*mut *mut c_void) -> c_int>("ucc_mem_unmap").unwrap();
            assert!(unmap(&mut ptr::null_mut()) < 0);
        }
    });
    report.assert_says("putlane: ucc_mem_unmap: ");
    let symbols =
        std::process::Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(shim()).output().unwrap();
    let symbols = String::from_utf8(symbols.stdout).unwrap();
    assert_eq!(symbols.lines().collect::<Vec<_>>(), released_symbols("libputlane-ucc.so"));
}
