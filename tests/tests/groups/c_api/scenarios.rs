//! The scenarios of tests/clients/capi, on every lane that a machine without a GPU can run.

use putlane_tests::capi::{Way, short_link_timeout};
use putlane_tests::needs::has_firewall;
use putlane_tests::paths::built;
use putlane_tests::process::Setup;
use putlane_tests::scenarios;

fn way(name: &str) -> Option<Way> {
    Way::named(name, Setup::default().fake_gpu())
}

scenarios! {
    every_put_lands_exactly(|way| way.check("puts_land", 3)):
        shm shm_pulled shm_staged tcp tcp_transformed system_ucx conda_forge_ucx
        cuda cuda_ipc cuda_staged cuda_staged_by_helper import_refused gpu_over_tcp gpu_over_ucx;
    a_signal_follows_its_data(|way| way.check("a_signal_follows_its_data", 2)):
        shm shm_pulled shm_staged tcp tcp_transformed system_ucx conda_forge_ucx cuda cuda_staged cuda_staged_by_helper gpu_over_tcp
        gpu_over_ucx;
    every_get_lands_exactly(|way| way.check("gets_land", 3)):
        shm shm_pulled shm_staged tcp tcp_transformed system_ucx cuda cuda_ipc cuda_staged cuda_staged_by_helper gpu_over_tcp gpu_over_ucx;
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
        shm shm_pulled shm_staged tcp tcp_transformed system_ucx cuda cuda_staged_by_helper import_refused gpu_over_tcp gpu_over_ucx;
    a_full_queue_holds_up_no_other_put(|way| way.check("a_full_queue_holds_up_nobody", 3)): shm_staged tcp system_ucx cuda_staged;
    an_idle_group_sleeps_and_gives_its_pages_back(|way| way.check("idle_group", 3)): shm_staged tcp system_ucx;
    windows_in_one_allocation_share_one_import(|way| way.check("windows_share_their_allocation", 3)): shm cuda cuda_ipc;
    only_importers_hear_of_an_unmap(|way| way.with(short_link_timeout).check("only_importers_hear", 2)): tcp system_ucx;
    collectives_are_exact_in_gpu_memory(|way| [1, 3].map(|ranks| way.collectives(ranks, "cuda"))): cuda;
    collectives_fall_back_to_host_memory(|way| way.collectives(2, "shm")): cuda_staged_by_helper import_refused;
    eight_ranks_run_collectives(|way| way.with(|setup| setup.set("FAKE_CUDA_HOST_ALIAS", "1")).collectives(8, "shm")): cuda_staged;

    collectives_fail_on_all_ranks_if_one_has_no_gpu(|way| way.check("collectives_cannot_start", 3).assert_says("rank 1 cannot")): cuda;
    collectives_need_one_machine(|way| way.check("collectives_cannot_start", 2).assert_says("cannot be mapped")): gpu_over_tcp;
    collectives_refuse_nine_ranks(|way| way.check("collectives_cannot_start", 9).assert_says("at most 8 ranks")): cuda;
    collectives_outlive_their_context(|way| way.check("collectives_outlive_their_context", 2)): cuda cuda_staged;
    a_death_releases_a_collective(|way| way.check("death_in_a_collective", 3)): cuda cuda_staged;
    bad_input_gets_a_code_and_one_line(bad_input_gets_a_code_and_one_line): shm tcp system_ucx cuda;
    unequal_windows_fail_on_all_ranks(|way| way.check("unequal_windows", 3)): shm tcp system_ucx cuda;
    different_collective_calls_fail(|way| way.check("different_calls", 2)): shm;
    a_rank_that_cannot_start_fails_all(|way| way.check("one_rank_cannot_start", 3)): shm;
    a_barrier_is_sent_before_it_returns(|way| way.check("exit_after_many_unmaps", 3)): shm tcp system_ucx;
    a_farewell_is_sent_before_the_sockets_close(|way| way.check("destroy_after_many_unmaps", 3)): shm tcp system_ucx;
    a_farewell_that_is_sent_again_is_not_overtaken(a_farewell_is_lost): tcp system_ucx;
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
    registering_until_memory_runs_out_is_an_error(|way| way.check("windows_until_memory_runs_out", 2)): shm_staged tcp;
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

fn a_farewell_is_lost(way: Way) {
    if has_firewall() {
        way.with(Setup::own_network).check("lost_farewell", 2);
    }
}

fn a_cut_link_is_reported(way: Way) {
    if !has_firewall() {
        return;
    }
    way.with(|setup| short_link_timeout(setup).own_network()).check("cut_link", 2).assert_says("timed out");
}
