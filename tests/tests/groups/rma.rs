//! The GIN and RMA tables on every lane, when all goes well.

use nccl_sys::rma::SIGNAL_ADD;
use putlane_tests::group::{WIDE_SIGNALS, assert_signals_were_whole};
use putlane_tests::lanes::{OnLane, on};
use putlane_tests::plugin::{Memory, start};
use putlane_tests::process::{Report, Setup, count_entries};
use putlane_tests::ranks::in_ranks;
use putlane_tests::rma::scenarios::*;
use putlane_tests::rma::{Table, Transfer};
use putlane_tests::{eventually, on_each_lane};

on_each_lane!(each_table_moves_data);
on_each_lane!(a_signal_follows_all_earlier_puts_of_its_queue);
on_each_lane!(operations_allocate_nothing: shm cuda cuda_by_kernel cuda_staged tcp system_ucx);

#[test]
fn shareable_host_memory_is_mapped_and_cuda_malloc_memory_served() {
    in_ranks(&on("cuda").unwrap().setup, 2, |job| {
        for memory in [Memory::Shareable, Memory::Legacy] {
            let table = Table::start(14);
            all_to_all(&job, table, table.join(&job), memory, &[8, 300_000]);
        }
    });
}

#[test]
fn one_rank_is_a_group() {
    let table = || Table::start(17);
    in_ranks(&Setup::default().fake_gpu(), 1, |job| {
        all_to_all(&job, table(), table().join(&job), Memory::Vmm, &[8, 99])
    });
}

#[test]
fn thirty_two_ranks_exchange_data() {
    let table = || Table::start(17);
    in_ranks(&Setup::default(), 32, |job| {
        all_to_all(&job, table(), table().join(&job), Memory::Host, &[8, 5000])
    });
}

fn a_sum_lands_whole(lane: OnLane) {
    const WATCHED: usize = 8;
    const SET_UP: &str = "the signals are zero";
    let report = in_ranks(&lane.setup.set("FAKE_CUDA_WATCH", WATCHED.to_string()), 2, |job| {
        let coll = Table::start(14).join(&job);
        let mut signals = coll.signals(lane.memory, 2);
        eprintln!("{SET_UP}");
        job.meet();
        for (before, sum) in [0].into_iter().chain(WIDE_SIGNALS).zip(WIDE_SIGNALS) {
            if job.rank == 0 {
                let request =
                    coll.put_signal(Transfer::nothing(1), signals.at(WATCHED), sum - before, SIGNAL_ADD);
                coll.wait(request.unwrap()).unwrap();
            } else {
                coll.await_word(&mut signals, WATCHED, sum);
            }
            job.meet();
        }
        coll.close().unwrap();
    });
    assert_signals_were_whole(&Report { text: report.text.rsplit(SET_UP).next().unwrap().into(), ..report });
}
on_each_lane!(a_sum_lands_whole: cuda cuda_by_kernel tcp_gpu);

#[test]
fn the_copy_kernel_stages_through_the_gpus_own_address_of_the_ring() {
    let setup = on("cuda_staged").unwrap().setup.set("FAKE_CUDA_MPS", "1").set("FAKE_CUDA_HOST_ALIAS", "1");
    in_ranks(&setup, 2, |job| {
        for memory in [Memory::Vmm, Memory::Legacy] {
            let table = Table::start(14);
            all_to_all(&job, table, table.join(&job), memory, &[64, 1_300_003]);
        }
    });
}

#[test]
fn life_cycles_leak_no_descriptor_and_no_thread() {
    in_ranks(&on("cuda").unwrap().setup, 2, |job| {
        let (_network, table) = (start(), Table::start(14));
        let cycle = |_| {
            all_to_all(&job, table, table.join(&job), Memory::Vmm, &[64]);
            let aborted = table.join(&job);
            let _open = (aborted.window(Memory::Vmm, 64), aborted.signals(Memory::Vmm, 1));
            aborted.close().unwrap();
        };
        let held = || (count_entries("/proc/self/fd"), count_entries("/proc/self/task"));
        (0..2).for_each(cycle);
        let before = held();
        (0..30).for_each(cycle);
        eventually(|| (held().0 <= before.0 && held().1 <= before.1).then_some(()));
    });
}
