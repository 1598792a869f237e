//! GPU windows, collectives and every exchange of the Jacobi solver, on a real GPU.

use putlane_api::MemoryKind;
use putlane_tests::capi::{Way, solve};
use putlane_tests::collectives::the_safe_calls_give_exact_results;
use putlane_tests::nccl::{on_lane, through_putlane_run, without_mps};
use putlane_tests::needs::has_gpu;
use putlane_tests::process::{Report, Setup};
use putlane_tests::scenarios;

fn way(name: &str) -> Option<Way> {
    has_gpu().then(|| Way::named(name, Setup::default())).flatten()
}

scenarios! {
    every_put_lands_exactly(|way| way.check("puts_land", 2)): cuda cuda_ipc cuda_staged;
    a_signal_follows_its_data(|way| way.check("a_signal_follows_its_data", 2)): cuda cuda_staged cuda_staged_by_helper;
    signals_need_no_mps(|way| way.with(without_mps).check("a_signal_follows_its_data", 2)): cuda_staged cuda_staged_by_helper;
    every_get_lands_exactly(|way| way.check("gets_land", 2)): cuda cuda_ipc cuda_staged gpu_over_tcp;
    additions_follow_their_data(|way| way.check("additions_follow_their_data", 4)): cuda cuda_staged cuda_staged_by_helper;
    additions_need_no_mps(|way| way.with(without_mps).check("additions_follow_their_data", 2)): cuda_staged;
    maps_are_exported_and_imported(|way| way.check("maps", 2)): cuda cuda_ipc;
    streams_order_puts_and_waits(|way| way.check("streams", 3)): cuda cuda_ipc cuda_staged gpu_over_tcp gpu_over_ucx;
    streams_need_no_mps(|way| way.with(without_mps).check("streams", 2)): cuda cuda_staged_by_helper;
    a_death_releases_a_waiting_stream(|way| way.with(without_mps).check("death_under_a_stream", 2)): cuda;
    a_new_group_works_after_a_wait_was_cut_short(|way| way.check("new_group_after_a_cut_wait", 2)): cuda;
    a_reset_context_is_an_error_and_the_group_can_end(|way| way.check("context_reset", 2)): cuda cuda_ipc cuda_staged;
    a_ticket_tells_that_its_put_has_landed(|way| way.check("tickets", 2)): cuda cuda_ipc cuda_staged_by_helper;
    windows_in_one_allocation_share_one_import(|way| way.check("windows_share_their_allocation", 2)): cuda cuda_ipc;
    abort_needs_no_peer(|way| way.check("abort_from_a_thread", 2)): cuda;
    life_cycles_leak_nothing(|way| way.cycles(200)): cuda;
    collectives_are_exact_in_gpu_memory(|way| [1, 3].map(|ranks| way.collectives(ranks, "cuda"))): cuda;
    collectives_are_exact_in_host_memory(|way| [2, 8].map(|ranks| way.collectives(ranks, "shm"))): cuda_staged;
    collectives_need_no_mps(|way| way.with(without_mps).collectives(2, "shm")): cuda_staged;
    collectives_outlive_their_context(|way| way.check("collectives_outlive_their_context", 2)): cuda cuda_staged;
    a_death_releases_a_collective(|way| way.with(without_mps).check("death_in_a_collective", 3)): cuda cuda_staged;
}

#[test]
fn collectives_are_exact_for_every_type_and_operation() {
    if has_gpu() {
        the_safe_calls_give_exact_results(&Setup::default(), MemoryKind::Host, 150_008);
    }
}

const SOLVER: &str = "examples-gpu/jacobi-gpu";
const NX: u64 = 16384;
const STEPS: u64 = 21;

/// Every rank's data must go on this lane alone.
fn check(setup: Setup, lane: &str, (ranks, ny): (u64, u64), options: &str, exchange: &str) -> Option<Report> {
    let arguments = format!("-np {ranks} -nx {NX} -ny {ny} -niter {STEPS} {options}");
    let report = has_gpu().then(|| solve(&setup, SOLVER, &arguments, exchange))?;
    assert!(report.sent_on(lane) >= halo_bytes(ranks), "{}", report.text);
    Some(report)
}

/// The solver exchanges once to warm up, then in each step, and as often again alone.
fn halo_bytes(ranks: u64) -> u64 {
    ranks * (1 + 2 * STEPS) * 2 * NX * 4
}

fn by_window(lane: &str, shape: (u64, u64), options: &str) {
    check(on_lane(lane), lane, shape, options, &format!("window-{lane}"));
}

fn by_nccl(lane: &str, shape: (u64, u64), options: &str) {
    // Which registration NCCL grants depends on its release.
    check(through_putlane_run(on_lane(lane), &[]), lane, shape, options, "nccl");
}

/// No peer may write the program's own memory. The plugin logs what it has put straight into each of a peer's buffers, and
/// each rank where its grids are.
fn by_user_buffers(shape: (u64, u64), overlap: &str) {
    let setup =
        through_putlane_run(on_lane("cuda"), &[]).set("NCCL_DEBUG", "INFO").set("NCCL_DEBUG_SUBSYS", "NET");
    let options = format!("-user_buffer_reg {overlap}");
    let Some(report) = check(setup, "cuda", shape, &options, "nccl-registered") else { return };
    let grids: Vec<_> =
        report.text.lines().filter_map(|line| Some(line.split_once(" has its grids at ")?.1)).collect();
    let written = report.text.lines().filter_map(|line| {
        let (bytes, address) =
            line.split_once("wrote ")?.1.split_once(" bytes straight into the peer's buffer at ")?;
        Some((grids.contains(&address), bytes.parse::<u64>().unwrap()))
    });
    let into =
        |is_grid| written.clone().filter(|&(it_is, _)| it_is == is_grid).map(|(_, bytes)| bytes).sum::<u64>();
    assert!(!grids.is_empty() && into(true) == 0 && into(false) >= halo_bytes(shape.0), "{}", report.text);
}

#[test]
fn jacobi_falls_back_where_nccl_grants_no_window() {
    let setup =
        through_putlane_run(on_lane("cuda"), &[]).set("NCCL_WIN_ENABLE", "0").set("NCCL_LOCAL_REGISTER", "0");
    if let Some(report) = check(setup, "cuda", (2, 65), "-symmetric_memory_reg", "nccl:") {
        report.assert_says("warning: this NCCL has no windows for these ranks");
    }
}

macro_rules! solves {
    ($($name:ident: $call:expr;)*) => {
        $(#[test]
        fn $name() {
            $call;
        })*
    };
}

solves! {
    jacobi_by_window_on_two_ranks: by_window("cuda", (2, 64), "");
    jacobi_by_window_on_two_uneven_ranks: by_window("cuda", (2, 65), "-overlap");
    jacobi_by_window_on_four_ranks: by_window("cuda", (4, 64), "-overlap");
    jacobi_by_window_on_four_uneven_ranks: by_window("cuda", (4, 7), "");
    jacobi_by_staged_window: by_window("cuda-staged", (4, 67), "-overlap");
    jacobi_by_window_over_tcp: by_window("tcp", (2, 65), "");
    jacobi_by_window_over_ucx: by_window("ucx", (2, 65), "");
    jacobi_by_nccl_on_two_ranks: by_nccl("shm", (2, 64), "-nccl");
    jacobi_by_nccl_on_four_uneven_ranks: by_nccl("cuda", (4, 67), "-nccl -overlap");
    jacobi_by_user_buffers_on_two_ranks: by_user_buffers((2, 64), "-overlap");
    jacobi_by_user_buffers_on_four_uneven_ranks: by_user_buffers((4, 67), "");
    jacobi_by_symmetric_memory_on_two_ranks: by_nccl("cuda", (2, 64), "-symmetric_memory_reg");
    jacobi_by_symmetric_memory_on_four_uneven_ranks: by_nccl("cuda", (4, 67), "-symmetric_memory_reg -overlap");
}
