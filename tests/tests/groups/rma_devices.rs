//! When the GIN and RMA tables offer a device, and when they make a second CUDA context.

use nccl_sys::rma::SIGNAL_INCREMENT;
use putlane_tests::lanes::OnLane;
use putlane_tests::on_each_lane;
use putlane_tests::plugin::{Memory, ask_the_fake_driver, communicator, start};
use putlane_tests::process::{Setup, children, isolated};
use putlane_tests::ranks::in_ranks;
use putlane_tests::rma::scenarios::*;
use putlane_tests::rma::{Table, Transfer, VERSIONS};

fn contexts_made() -> i32 {
    ask_the_fake_driver("fake_contexts_made")
}

/// The registrations are those that NCCL makes for its host calls at the first window. Rank 2 takes no part in the put.
fn only_the_ends_of_an_operation_make_a_context(lane: OnLane) {
    let report = in_ranks(&lane.setup, 3, |job| {
        let coll = Table::start(14).join(&job);
        let (mut signals, _for_graphs) = (coll.signals(Memory::Vmm, 1), coll.signals(Memory::Host, 1));
        let (mut data, _by_helper) = (coll.window(Memory::Vmm, 64), coll.window(Memory::Legacy, 64));
        assert_eq!((contexts_made(), children()), (0, vec![]));
        data.storage.write(0, &[job.rank as u8; 8]);
        job.meet();
        if job.rank == 0 {
            let transfer = Transfer { rank: 1, queue: 0, from: data.at(0), to: data.at(16), len: 8 };
            coll.wait(coll.put_signal(transfer, signals.at(0), 0, SIGNAL_INCREMENT).unwrap()).unwrap();
        } else if job.rank == 1 {
            coll.await_word(&mut signals, 0, 1);
            assert_eq!(data.word(16), 0);
        }
        job.meet();
        assert_eq!(contexts_made(), i32::from(job.rank < 2));
        coll.close().unwrap();
    });
    assert!(report.put_on(lane.data) >= 8, "{}", report.text);
}
on_each_lane!(only_the_ends_of_an_operation_make_a_context: cuda_by_kernel tcp_gpu);

/// It spares a kernel's first operation the wait.
#[test]
fn the_set_up_of_gin_makes_the_context() {
    contexts_after_the_set_up_of_gin(12, "22907", 1);
}

#[test]
fn a_release_that_sets_gin_up_unasked_gets_no_context() {
    contexts_after_the_set_up_of_gin(11, "22809", 0);
}

fn contexts_after_the_set_up_of_gin(version: u32, release: &str, expected: i32) {
    in_ranks(&Setup::default().fake_gpu().set("FAKE_NCCL_VERSION", release), 2, |job| {
        let (table, _network) = (Table::start(version), communicator(11));
        let coll = table.join(&job);
        let _signals = coll.signals(Memory::Vmm, 1);
        assert_eq!(contexts_made(), 0);
        let _sources_of_values = coll.window(Memory::Host, 8);
        assert_eq!(contexts_made(), expected);
        coll.close().unwrap();
    });
}

#[test]
fn the_setting_makes_the_context_at_the_first_window() {
    in_ranks(&Setup::default().fake_gpu().set("PUTLANE_RMA", "on"), 2, |job| {
        let coll = Table::start(14).join(&job);
        let _window = coll.window(Memory::Vmm, 64);
        assert_eq!(contexts_made(), 1);
        coll.close().unwrap();
    });
}

/// How many devices each table reports, with a communicator on our network or without.
fn offers(setup: Setup, has_network: bool, expected: i32) {
    isolated(&setup.by_default(GIN_KERNELS, "0").fake_gpu(), || {
        let context = putlane_platform::cuda::Context::primary(0).unwrap();
        let (_entered, _network) = (context.enter().unwrap(), has_network.then(start));
        assert_eq!(VERSIONS.map(|version| Table::start(version).devices()), [expected; 5]);
    });
}

macro_rules! offers {
    ($($name:ident: [$($variable:ident = $value:literal),*], $has_network:literal => $expected:literal;)*) => {
        $(#[test]
        fn $name() {
            offers(Setup::default()$(.set(stringify!($variable), $value))*, $has_network, $expected);
        })*
    };
}

offers! {
    a_device_is_offered_by_default: [NCCL_NET = "putlane"], true => 1;
    the_setting_withdraws_the_device: [PUTLANE_RMA = "off"], true => 0;
    another_named_network_gets_no_device: [NCCL_NET = "Socket", PUTLANE_RMA = "on"], true => 0;
    a_communicator_that_chose_another_network_gets_no_device: [], false => 0;
    host_buffers_get_no_device: [PUTLANE_BUFFERS = "host"], true => 0;
    host_buffers_get_a_device_on_request: [PUTLANE_BUFFERS = "host", PUTLANE_RMA = "on"], true => 1;
    a_job_too_large_for_a_group_gets_no_device: [WORLD_SIZE = "1025"], true => 0;
    an_exclusive_gpu_gets_no_device: [FAKE_CUDA_EXCLUSIVE = "1"], true => 0;
    gin_kernels_get_a_device_on_request: [NCCL_SYM_GIN_KERNELS_ENABLE = "1"], true => 1;
}

#[test]
fn no_device_moves_reduce_scatter_unasked() {
    let report = isolated(&Setup::default().set("PUTLANE_VERBOSE", "1"), || {
        let _network = start();
        assert_eq!([17, 14, 13, 12, 11].map(|version| Table::start(version).devices()), [0, 0, 0, 0, 1]);
    });
    report.assert_says("NCCL_SYM_GIN_KERNELS_ENABLE=0");
}
