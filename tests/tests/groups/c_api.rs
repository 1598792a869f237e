//! The C API and its examples, on every lane that a machine without a GPU can run.

use std::path::Path;
use std::process::Command;

use putlane_tests::capi::{Way, run, short_link_timeout, solve};
use putlane_tests::hosts::Ucx;
use putlane_tests::needs::{has_firewall, has_namespaces, has_tool};
use putlane_tests::packages::released_symbols;
use putlane_tests::paths::{built, root};
use putlane_tests::process::{Setup, assert_success, isolated};
use putlane_tests::scenarios;

fn way(name: &str) -> Option<Way> {
    Way::named(name, Setup::default().fake_gpu())
}

scenarios! {
    every_put_lands_exactly(|way| way.check("puts_land", 3)):
        shm shm_pulled shm_staged tcp system_ucx conda_forge_ucx
        cuda cuda_ipc cuda_staged cuda_staged_by_helper import_refused gpu_over_tcp gpu_over_ucx;
    a_signal_follows_its_data(|way| way.check("a_signal_follows_its_data", 2)):
        shm shm_pulled shm_staged tcp system_ucx conda_forge_ucx cuda cuda_staged cuda_staged_by_helper gpu_over_tcp
        gpu_over_ucx;
    every_get_lands_exactly(|way| way.check("gets_land", 3)):
        shm shm_pulled shm_staged tcp system_ucx cuda cuda_ipc cuda_staged cuda_staged_by_helper gpu_over_tcp gpu_over_ucx;
    additions_follow_their_data(|way| way.check("additions_follow_their_data", 8)):
        shm shm_staged tcp system_ucx cuda cuda_ipc cuda_staged cuda_staged_by_helper gpu_over_tcp;
    the_target_need_not_call(|way| way.check("the_target_need_not_call", 2)):
        shm shm_pulled shm_staged tcp system_ucx cuda cuda_staged;
    maps_are_exported_and_imported(|way| way.check("maps", 3)):
        shm shm_staged tcp system_ucx cuda cuda_ipc cuda_staged import_refused;
    one_rank_is_a_group(|way| way.check("puts_land", 1)): shm cuda;
    threads_share_a_window(|way| way.check("threads", 3)): shm shm_staged tcp system_ucx;
    streams_order_puts_and_waits(|way| way.check("streams", 3)):
        cuda cuda_ipc cuda_staged cuda_staged_by_helper gpu_over_tcp gpu_over_ucx;
    kernels_use_the_gpus_own_address_of_host_words(with_another_address_for_host_memory): cuda cuda_staged;
    puts_allocate_nothing(puts_allocate_nothing): shm shm_staged tcp system_ucx cuda cuda_staged cuda_staged_by_helper;
    a_ticket_tells_that_its_put_has_landed(|way| way.check("tickets", 3)):
        shm shm_pulled shm_staged tcp system_ucx cuda cuda_staged_by_helper import_refused gpu_over_tcp gpu_over_ucx;
    a_full_queue_holds_up_no_other_put(|way| way.check("a_full_queue_holds_up_nobody", 3)): shm_staged tcp system_ucx cuda_staged;
    an_idle_group_sleeps_and_gives_its_pages_back(|way| way.check("idle_group", 3)): shm_staged tcp system_ucx;
    windows_in_one_allocation_share_one_import(|way| way.check("windows_share_their_allocation", 3)): shm cuda cuda_ipc;
    only_importers_hear_of_an_unmap(|way| way.with(short_link_timeout).check("only_importers_hear", 2)): tcp system_ucx;

    bad_input_gets_a_code_and_one_line(bad_input_gets_a_code_and_one_line): shm tcp system_ucx cuda;
    unequal_windows_fail_on_all_ranks(|way| way.check("unequal_windows", 3)): shm tcp system_ucx cuda;
    different_collective_calls_fail(|way| way.check("different_calls", 2)): shm;
    a_rank_that_cannot_start_fails_all(|way| way.check("one_rank_cannot_start", 3)): shm;
    a_barrier_is_sent_before_it_returns(|way| way.check("exit_after_many_unmaps", 3)): shm tcp system_ucx;
    a_farewell_is_sent_before_the_sockets_close(|way| way.check("destroy_after_many_unmaps", 3)): shm tcp system_ucx;
    a_new_group_works_after_a_wait_was_cut_short(|way| way.check("new_group_after_a_cut_wait", 2)): cuda;
    a_reset_context_is_an_error_and_the_group_can_end(|way| way.check("context_reset", 2)): cuda cuda_ipc cuda_staged;
    a_rank_may_leave_early(|way| way.check("a_rank_leaves", 3)): shm shm_staged tcp system_ucx cuda;

    a_peer_dies_while_joining(|way| way.check("death_while_joining", 2)): shm tcp system_ucx;
    a_peer_dies_while_registering(|way| way.check("death_while_registering", 3)): shm tcp system_ucx;
    an_idle_peer_dies(|way| way.check("death_while_idle", 3)): shm tcp system_ucx conda_forge_ucx cuda cuda_staged;
    the_origin_dies_in_a_put(|way| way.check("death_of_the_origin", 2)): shm_staged tcp system_ucx cuda_staged;
    the_target_dies_in_a_put(|way| way.check("death_of_the_target", 2)):
        shm shm_pulled shm_staged tcp system_ucx cuda cuda_staged;
    a_death_releases_a_waiting_stream(|way| way.check("death_under_a_stream", 2)): cuda cuda_staged gpu_over_tcp gpu_over_ucx;
    a_cut_link_is_reported_in_the_set_time(a_cut_link_is_reported): tcp system_ucx conda_forge_ucx;
    a_stopped_peer_is_not_lost(|way| way.with(short_link_timeout).check("stopped_peer", 2)): shm_staged tcp system_ucx;
    nothing_lands_after_deregistration(|way| way.check("no_late_write", 2)):
        shm shm_pulled shm_staged tcp system_ucx conda_forge_ucx cuda_staged;
    nothing_lands_after_unmapping(|way| way.check("no_late_write_after_unmap", 2)): shm_staged tcp system_ucx;
    a_gpu_failure_ends_the_group(|way| way.check("gpu_failure", 2)): cuda cuda_staged;
    abort_needs_no_peer(|way| way.check("abort_from_a_thread", 2)): shm shm_staged tcp system_ucx cuda cuda_staged;
    a_thousand_life_cycles_leak_nothing(|way| way.cycles(1000)): shm cuda cuda_staged tcp;
    life_cycles_on_ucx_leak_nothing(|way| way.cycles(100)): system_ucx;
    forking_and_exiting_with_a_live_group_are_safe(|way| way.check("fork_and_exit", 2)): shm shm_staged tcp system_ucx;
    closed_standard_streams_lead_into_no_window(|way| way.check("closed_streams", 2)): shm shm_staged tcp system_ucx cuda;
    a_limit_on_file_size_shrinks_the_rings_or_is_named(|way| way.check("small_file_limit", 2)): shm_staged system_ucx;
    too_few_descriptors_is_an_error_that_names_the_limit(|way| way.check("few_descriptors", 2)): shm tcp system_ucx conda_forge_ucx;
}

fn with_another_address_for_host_memory(way: Way) {
    let way = way.with(|setup| setup.set("FAKE_CUDA_HOST_ALIAS", "1"));
    way.check("streams", 2);
    way.check("tickets", 2);
}

fn puts_allocate_nothing(way: Way) {
    way.with(|setup| setup.set("LD_PRELOAD", built("doubles/count_allocations.so")))
        .check("no_allocation", 2);
}

fn bad_input_gets_a_code_and_one_line(way: Way) {
    let report = way.check("bad_input", 2);
    let lines = report.text.lines().filter(|line| line.starts_with("putlane: putlane_")).count();
    report.assert_says(&format!("refused {} calls", lines / 2));
    assert_eq!(lines % 2, 0, "{}", report.text);
}

fn a_cut_link_is_reported(way: Way) {
    if !has_firewall() {
        return;
    }
    way.with(|setup| short_link_timeout(setup).own_network()).check("cut_link", 2).assert_says("timed out");
}

/// They are built as a user builds them.
fn has_examples() -> bool {
    has_tool("pkg-config", "pkg-config --version")
}

/// Rows that divide evenly and rows that do not, down to one a rank.
fn the_cpu_solver_matches(setup: &Setup, lane: &str) {
    if !has_examples() {
        return;
    }
    for (program, overlap) in [("examples/jacobi-cpu", ""), ("examples/jacobi-cpu-static", "-overlap")] {
        for (ranks, nx, ny) in [(1, 64, 9), (2, 40_000, 8), (3, 1001, 47), (4, 257, 6)] {
            let arguments = format!("-np {ranks} -nx {nx} -ny {ny} -niter 25 {overlap}");
            let report = solve(setup, program, &arguments, if ranks > 1 { lane } else { "window-shm" });
            report.assert_lanes(&[&lane["window-".len()..]][..usize::from(ranks > 1)]);
        }
    }
}

#[test]
fn the_cpu_solver_matches_on_shm() {
    the_cpu_solver_matches(&Setup::default(), "window-shm");
}

#[test]
fn the_cpu_solver_matches_on_tcp() {
    the_cpu_solver_matches(&Setup::default().set("PUTLANE_LANES", "tcp"), "window-tcp");
}

#[test]
fn the_cpu_solver_matches_on_ucx() {
    if Ucx::System.prefix().is_some() {
        the_cpu_solver_matches(&Setup::default().set("PUTLANE_LANES", "ucx"), "window-ucx");
    }
}

#[test]
fn mpi_can_bootstrap_a_group() {
    let mpirun = Path::new("/usr/bin/mpirun.openmpi");
    if !(has_tool("libopenmpi-dev", "mpicc.openmpi --showme") & has_namespaces() & has_examples()) {
        return;
    }
    let solver = built("examples-mpi/jacobi-cpu");
    let options = "--allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader -n 3";
    let arguments = format!("{options} {} -nx 100 -ny 50 -niter 9 -csv", solver.display());
    let report = run(&Setup::default().own_network(), mpirun, &arguments);
    let row = report.text.lines().find(|line| line.starts_with("window-shm,3,100,50,9,0,"));
    assert!(report.status.success() && row.is_some_and(|row| row.ends_with(",1")), "{}", report.text);
}

#[test]
fn the_manuals_first_program_runs() {
    if !has_examples() {
        return;
    }
    let report = run(&Setup::default(), &built("capi/first"), "");
    report.assert_says("rank 0 got \"hello from 1\"");
    report.assert_says("rank 1 got \"hello from 0\"");
    assert_success(&[report]);
}

fn output_of(program: &str, options: &[&str], file: &str) -> String {
    String::from_utf8(Command::new(program).args(options).arg(built(file)).output().unwrap().stdout).unwrap()
}

/// The list only ever grows.
#[test]
fn both_libraries_show_the_released_calls_and_nothing_else() {
    let released = released_symbols("libputlane.so");
    for (table, library) in
        [("--dynamic", "tree/lib/libputlane.so"), ("--extern-only", "tree/lib/libputlane.a")]
    {
        let symbols = output_of("nm", &[table, "--defined-only", "--no-sort", "--portability"], library);
        let mut names: Vec<_> = symbols.lines().filter_map(|line| Some(line.split_once(' ')?.0)).collect();
        names.sort_unstable();
        assert_eq!(names, released, "{library}");
    }
    let header = std::fs::read_to_string(root().join("include/putlane.h")).unwrap();
    released.iter().for_each(|name| assert!(header.contains(&format!("{name}(")), "{name}"));
}

#[test]
fn a_program_can_link_either_library() {
    if !has_examples() {
        return;
    }
    let needs = |program| output_of("readelf", &["--dynamic"], program).contains("[libputlane.so.1]");
    assert!(needs("examples/jacobi-cpu") && !needs("examples/jacobi-cpu-static"));
}

#[test]
fn it_can_be_loaded_at_run_time_again_and_again() {
    use std::ffi::{CStr, c_char, c_void};
    isolated(&Setup::default(), || {
        for _ in 0..3 {
            // SAFETY: the types are those of putlane.h, and the arguments are ones that it refuses.
            unsafe {
                let library = libloading::Library::new(built("tree/lib/libputlane.so")).unwrap();
                let barrier = library.get::<extern "C" fn(*mut c_void) -> i32>("putlane_barrier").unwrap();
                let last_error =
                    library.get::<extern "C" fn() -> *const c_char>("putlane_last_error").unwrap();
                assert_eq!(barrier(std::ptr::null_mut()), 2);
                assert_eq!(
                    CStr::from_ptr(last_error()),
                    c"putlane_barrier: the group is unknown or was already released"
                );
            }
        }
    });
}
