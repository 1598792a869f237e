//! NCCL's windows, host calls and device API. `make gpu-test` runs this once for each of `NCCL_LIBRARIES`.

use std::path::PathBuf;
use std::sync::RwLock;

use putlane_tests::capi;
use putlane_tests::nccl::{on_lane, only_named, ranks_of, through_putlane_run, without_mps};
use putlane_tests::needs::{has_gpu, say_skipped};
use putlane_tests::paths::built;
use putlane_tests::process::{Report, Setup, assert_success};

const LARGEST: u64 = 8 << 20;
const GIN: i32 = 22809;
const VALUES: i32 = 22907;
const HOST_CALLS: i32 = 23007;

/// A test that measures the GPU's memory has it to itself.
static GPU: RwLock<()> = RwLock::new(());

/// The code of the release under test. It is 0 for the system's, for which nothing is built.
fn release() -> i32 {
    let (library, mut code) = (std::env::var("TEST_NCCL").unwrap_or_default(), 0);
    if !library.is_empty() {
        // SAFETY: it is NCCL, which stays loaded, and this is its prototype.
        unsafe {
            let nccl = Box::leak(Box::new(libloading::Library::new(library).unwrap()));
            nccl.get::<unsafe extern "C" fn(*mut i32) -> i32>("ncclGetVersion").unwrap()(&mut code);
        }
    }
    code
}

fn for_release(program: &str) -> String {
    format!("gpu/for{}/{program}", std::env::var("TEST_NCCL").unwrap())
}

fn program(name: &str) -> PathBuf {
    built(&for_release(name))
}

macro_rules! from_release {
    ($($least:ident, $access:ident { $($name:ident: $body:expr;)* })*) => {
        $($(#[test]
        fn $name() {
            match has_gpu().then(release) {
                Some($least..) => {
                    let _turn = GPU.$access();
                    $body;
                }
                Some(_) => say_skipped(&format!("name NCCL {} or later in NCCL_LIBRARIES", $least)),
                None => {}
            }
        })*)*
    };
}

from_release! {
    GIN, read {
        two_ranks_by_default: carries(Setup::default(), "cuda", 2);
        four_ranks_on_cuda: carries(on_lane("cuda"), "cuda", 4);
        four_ranks_on_cuda_staged: carries(on_lane("cuda-staged"), "cuda-staged", 4);
        four_ranks_on_tcp: carries(on_lane("tcp"), "tcp", 4);
        two_ranks_on_ucx: carries(on_lane("ucx"), "ucx", 2);
        two_ranks_without_mps: carries(without_mps(Setup::default()), "cuda-staged", 2);
        calls_behind_a_waiting_kernel_finish: no_deadlock(on_lane("cuda"));
        calls_behind_a_waiting_kernel_finish_without_mps: no_deadlock(without_mps(Setup::default()));
        a_killed_rank_is_reported_and_a_new_communicator_works: recovery();
        a_rank_may_exit_with_everything_open: early_exit();
        the_setting_leaves_nccl_as_it_was: is_refused(through_putlane_run(Setup::default().set("PUTLANE_RMA", "off"), &[]));
        another_network_gets_no_device: is_refused(only_named(Setup::default()).set("NCCL_NET", "Socket").set("PUTLANE_RMA", "on"));
        errors_may_be_asked_for_while_gin_connects: check(Setup::default(), 2, "watched puts", "cuda", 1);
        jacobi_by_gin: jacobi("-gin", "nccl-gin");
        the_manuals_program_runs: first_program();
        the_first_put_finishes_behind_a_call: no_deadlock_at_the_start(Setup::default());
        the_first_put_finishes_behind_a_call_on_tcp: no_deadlock_at_the_start(on_lane("tcp"));
        the_first_put_finishes_behind_a_call_without_mps: no_deadlock_at_the_start(without_mps(Setup::default()));
    }
    HOST_CALLS, read {
        collectives_on_two_ranks: collectives(2);
        collectives_on_four_ranks: collectives(4);
        reduce_scatter_stays_on_the_net_path: stays_on_the_net();
        jacobi_by_put_signal: jacobi("-put_signal", "nccl-put-signal");
    }
    GIN, write {
        windows_alone_cost_no_second_context: costs_no_context();
    }
    HOST_CALLS, write {
        a_kernel_that_leaves_our_copies_no_room_gets_an_error: no_room();
    }
}

fn attempt(setup: &Setup, ranks: usize, modes: &str) -> Vec<Report> {
    let arguments = format!("{LARGEST} {modes}");
    ranks_of(setup, ranks, &program("windows_check"), &[], &arguments.split(' ').collect::<Vec<_>>())
}

#[track_caller]
fn assert_right(reports: &[Report]) {
    assert_success(reports);
    reports.iter().for_each(|report| report.assert_says("every word was right"));
}

/// Each rank's groups must have moved at least so many bytes on the lane.
#[track_caller]
fn check(setup: Setup, ranks: usize, modes: &str, lane: &str, least: u64) -> Vec<Report> {
    let reports = attempt(&through_putlane_run(setup, &[]), ranks, modes);
    assert_right(&reports);
    reports.iter().for_each(|report| assert!(report.put_on(lane) >= least, "{}", report.text));
    reports
}

/// Puts and gets each move at least half of the window between ranks, and the graph moves all of it three times.
fn carries(setup: Setup, lane: &str, ranks: usize) {
    let (modes, least) = match release() {
        HOST_CALLS.. => ("puts values gets window-signals host-calls graph", 4 * LARGEST),
        VALUES.. => ("puts values", LARGEST / 2),
        _ => ("puts", LARGEST / 2),
    };
    check(setup, ranks, modes, lane, least);
}

fn no_deadlock(setup: Setup) {
    let modes = if release() >= HOST_CALLS { "deadlocks host-deadlocks" } else { "deadlocks" };
    for setup in [setup.clone(), setup.set("CUDA_DEVICE_MAX_CONNECTIONS", "1")] {
        assert_right(&attempt(&through_putlane_run(setup, &[]), 2, modes));
    }
}

fn no_deadlock_at_the_start(setup: Setup) {
    for mode in ["first-put-behind-a-free", "first-put-behind-a-launch"] {
        assert_right(&attempt(&through_putlane_run(setup.clone(), &[]), 2, mode));
    }
}

/// NCCL itself takes 46 MiB for a device, and a context is about 270.
fn costs_no_context() {
    const BETWEEN: u64 = 128;
    let mib = |setting, windows| {
        let setup = through_putlane_run(Setup::default().set("PUTLANE_RMA", setting), &[]);
        // Without the host calls, NCCL connects only for a device communicator. The first releases do so unasked.
        let has_device_comm = matches!((setting, release()), ("on", ..HOST_CALLS) | ("auto", ..VALUES));
        let reports = attempt(
            &setup,
            2,
            if has_device_comm { "watched reduce-scatter memory" } else { "reduce-scatter memory" },
        );
        assert_right(&reports);
        let start = format!("MiB {windows}");
        let line = reports[0].text.lines().find_map(|line| line.strip_prefix(&start));
        line.expect(&reports[0].text).rsplit(' ').next().unwrap().parse::<u64>().unwrap()
    };
    let (off, auto, on) = (mib("off", ""), mib("auto", "with "), mib("on", "with "));
    println!("MiB of a rank: {off} without the device, {auto} with windows alone, {on} with the context");
    assert!(auto < off + BETWEEN && on > auto + BETWEEN, "{off}, {auto} and {on} MiB");
}

fn recovery() {
    // NCCL 2.29.7 would otherwise lose GIN with its last communicator.
    let kept = Setup::default()
        .set("NCCL_GIN_PLUGIN", built("tree/lib/libnccl-net-putlane.so"))
        .set("NCCL_GIN_PLUGIN_REF_COUNT", "1");
    let setup =
        if release() / 100 == 229 { kept } else { Setup::default().set("NCCL_SYM_GIN_KERNELS_ENABLE", "1") };
    let reports = attempt(&through_putlane_run(without_mps(setup), &[]), 3, "recovery");
    assert_right(&reports[..2]);
    reports[..2].iter().for_each(|report| report.assert_says("rank 2: "));
}

fn no_room() {
    let setup = through_putlane_run(Setup::default().set("NCCL_GIN_ERROR_QUERY_SEC", "1"), &[]);
    let reports = attempt(&setup, 2, "full-gpu");
    assert_right(&reports);
    reports[0].assert_says("must leave room for 16 blocks");
}

fn early_exit() {
    let reports = check(without_mps(Setup::default()), 2, "early-exit", "cuda-staged", 1);
    assert!(!reports[1].text.contains("rank 0: "), "{}", reports[1].text);
}

#[track_caller]
fn assert_groups_were_idle(reports: &[Report]) {
    assert_right(reports);
    assert!(!reports[0].text.contains(" peer_rank="), "{}", reports[0].text);
}

fn is_refused(setup: Setup) {
    assert_groups_were_idle(&attempt(&setup, 2, "refused"));
}

fn collectives(ranks: usize) {
    check(
        on_lane("cuda").set("NCCL_SYM_GIN_KERNELS_ENABLE", "1"),
        ranks,
        "reduce-scatter",
        "cuda",
        LARGEST / 2,
    );
    check(on_lane("cuda").set("NCCL_CTA_POLICY", "2"), ranks, "all-to-all", "cuda", LARGEST / 8);
}

fn stays_on_the_net() {
    let reports = check(on_lane("cuda"), 2, "reduce-scatter", "cuda", 0);
    assert_groups_were_idle(&reports);
    reports[0].assert_lanes(&["cuda"]);
    is_refused(only_named(Setup::default()));
}

fn jacobi(option: &str, exchange: &str) {
    for (ranks, rest) in [(2, "-ny 64"), (4, "-ny 67 -overlap")] {
        let arguments = format!("-np {ranks} -nx 16384 -niter 21 {rest} {option}");
        let setup = through_putlane_run(Setup::default(), &[]);
        let report = capi::solve(&setup, &for_release("jacobi-gpu"), &arguments, exchange);
        assert!(report.put_on("cuda") >= ranks * (1 + 2 * 21) * 2 * 16384 * 4, "{}", report.text);
    }
}

fn first_program() {
    let report = capi::run(&through_putlane_run(Setup::default(), &[]), &program("first_window"), "");
    ["rank 0 received 101", "rank 1 received 100", " peer_rank="]
        .iter()
        .for_each(|words| report.assert_says(words));
    assert_success(&[report]);
}
