//! The conformance suite on each real lane, through the built plugin and between two processes.
//! GPU buffers here are the fake driver's; the `gpu` program runs the same on a real one.

use putlane_tests::conformance::{End, every_size_arrives_and_nothing_beside_it};
use putlane_tests::hosts::Ucx;
use putlane_tests::lanes::{self, compressed, encrypted, tcp, ucx};
use putlane_tests::needs::has_namespaces;
use putlane_tests::plugin::Memory::{self, Host, Legacy, Vmm};
use putlane_tests::plugin::{Comm, conform, start};
use putlane_tests::process::{Report, Setup, two_sided};

const ALL_PAIRINGS: [(Memory, Memory); 4] = [(Host, Host), (Host, Vmm), (Vmm, Host), (Vmm, Vmm)];

fn suite(setup: Setup, pairings: &[(Memory, Memory)]) -> Report {
    two_sided(&setup, &setup, |side| conform(&side, pairings))
}

fn ucx_suite(setup: Option<Setup>, pairings: &[(Memory, Memory)]) {
    let Some(setup) = setup else { return };
    let report = suite(setup.fake_gpu(), pairings);
    report.assert_lanes(&["ucx"]);
    assert!(!report.text.contains("UCX  WARN") && !report.text.contains("UCX  ERROR"), "{}", report.text);
}

#[test]
fn shm() {
    suite(Setup::default().set("PUTLANE_COPY_THREADS", "0"), &[(Host, Host)]).assert_lanes(&["shm"]);
}

#[test]
fn shm_with_copy_threads_and_the_smallest_ring() {
    let setup = Setup::default().set("PUTLANE_COPY_THREADS", "2").set("PUTLANE_STAGING", " 256k");
    suite(setup.set("NCCL_UCX_PUT_ACK_SKIP", "1"), &[(Host, Host)]).assert_lanes(&["shm"]);
}

#[test]
fn shm_takes_gpu_buffers_by_staging() {
    suite(Setup::default().fake_gpu().set("PUTLANE_LANES", "shm"), &ALL_PAIRINGS)
        .assert_lanes(&["cuda-staged", "shm"]);
}

#[test]
fn shm_between_namespaces_that_share_only_a_directory() {
    let unshare = [
        "unshare",
        "--map-root-user",
        "--pid",
        "--net",
        "--ipc",
        "--uts",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ];
    if !has_namespaces() {
        return;
    }
    let setup = Setup::default().wrapped(&unshare);
    let report = two_sided(&setup, &setup, |side| {
        assert_eq!(std::process::id(), 1);
        conform(&side, &[(Host, Host)]);
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!maps.contains("libucp"), "shm must not need UCX");
    });
    report.assert_lanes(&["shm"]);
}

#[test]
fn cuda() {
    suite(lanes::cuda(), &[(Vmm, Vmm)]).assert_lanes(&["cuda"]);
}

#[test]
fn cuda_with_the_copy_kernel_and_skipped_acknowledgements() {
    let setup = Setup::default().fake_gpu().set("FAKE_CUDA_MPS", "1").set("NCCL_UCX_PUT_ACK_SKIP", "1");
    suite(setup, &[(Vmm, Vmm)]).assert_lanes(&["cuda"]);
}

#[test]
fn cuda_with_legacy_memory() {
    suite(lanes::cuda(), &[(Legacy, Legacy), (Legacy, Vmm), (Vmm, Legacy)]).assert_lanes(&["cuda"]);
}

#[test]
fn cuda_stages_the_pairings_with_host_memory() {
    let setup = Setup::default().fake_gpu().set("PUTLANE_LANES", "cuda");
    suite(setup, &ALL_PAIRINGS).assert_lanes(&["cuda", "cuda-staged", "shm"]);
}

#[test]
fn cuda_writes_a_host_source_directly_as_nccl_ll_needs() {
    let setup = lanes::cuda();
    let report = two_sided(&setup, &setup, |side| {
        let plugin = start();
        let mut comm = Comm::open(&plugin, &side, Vmm);
        if side.sends {
            comm.buffer(1);
            comm.memory = Host;
        }
        every_size_arrives_and_nothing_beside_it(&mut comm, side.sends);
    });
    report.assert_lanes(&["cuda"]);
}

#[test]
fn cuda_staged_when_the_import_is_refused() {
    let setup = Setup::default().fake_gpu().set("FAKE_CUDA_NO_IMPORT", "1").set("NCCL_UCX_PUT_ACK_SKIP", "1");
    suite(setup, &[(Vmm, Vmm), (Legacy, Legacy), (Host, Vmm), (Vmm, Host)]).assert_lanes(&["cuda-staged"]);
}

#[test]
fn cuda_staged_with_the_copy_kernel() {
    let setup = Setup::default().fake_gpu().set("FAKE_CUDA_MPS", "1").set("PUTLANE_LANES", "cuda-staged");
    suite(setup, &ALL_PAIRINGS[1..]).assert_lanes(&["cuda-staged"]);
}

#[test]
fn tcp_with_threads() {
    suite(tcp().fake_gpu(), &ALL_PAIRINGS).assert_lanes(&["tcp"]);
}

#[test]
fn tcp_with_no_threads_eight_streams_and_the_smallest_ring() {
    let setup =
        tcp().set("PUTLANE_TCP_THREADS", "0").set("PUTLANE_TCP_STREAMS", "8").set("PUTLANE_STAGING", "256K");
    suite(setup.fake_gpu(), &[(Host, Host), (Legacy, Legacy)]).assert_lanes(&["tcp"]);
}

#[test]
fn tcp_with_no_streams() {
    suite(tcp().set("PUTLANE_TCP_STREAMS", "0").fake_gpu(), &[(Host, Host), (Vmm, Vmm)])
        .assert_lanes(&["tcp"]);
}

#[test]
fn tcp_compressed() {
    assert!(suite(compressed(tcp()).fake_gpu(), &[(Host, Host), (Vmm, Vmm)]).compression() > 1.02);
}

#[test]
fn tcp_encrypted() {
    suite(encrypted(tcp()), &[(Host, Host)]).assert_says(", encrypted");
}

#[test]
fn tcp_encrypted_with_no_streams() {
    suite(encrypted(tcp()).set("PUTLANE_TCP_STREAMS", "0"), &[(Host, Host)]).assert_says(", encrypted");
}

#[test]
fn tcp_compressed_and_encrypted_with_no_threads_and_long_ll_buffers() {
    let setup = tcp().set("PUTLANE_TCP_THREADS", "0").set("NCCL_LL_BUFFSIZE", "16777216");
    let report = suite(compressed(encrypted(setup)), &[(Host, Host)]);
    report.assert_says("compressed, encrypted");
    assert!(report.compression() > 1.02);
}

#[test]
fn tcp_where_ll_buffers_are_long() {
    suite(tcp().set("NCCL_LL_BUFFSIZE", "16777216"), &[(Host, Host)]).assert_lanes(&["tcp"]);
}

#[test]
fn ucx_from_the_system() {
    ucx_suite(ucx(Ucx::System), &ALL_PAIRINGS);
}

#[test]
fn ucx_from_conda_forge() {
    ucx_suite(ucx(Ucx::CondaForge), &[(Host, Host), (Vmm, Legacy)]);
}

fn with_acks_reversed(setup: Setup) -> Setup {
    setup.set("NCCL_UCX_PUT_ACK_DELAY", "1").set("NCCL_UCX_PUT_ACK_SKIP", "1")
}

#[test]
fn ucx_from_the_system_with_both_ack_settings() {
    ucx_suite(ucx(Ucx::System).map(with_acks_reversed), &[(Host, Host)]);
}

#[test]
fn ucx_from_conda_forge_with_both_ack_settings() {
    ucx_suite(ucx(Ucx::CondaForge).map(with_acks_reversed), &[(Host, Host)]);
}

fn with_shared_memory(setup: Setup) -> Setup {
    with_acks_reversed(setup).set("NCCL_UCX_TLS", "sm,tcp")
}

#[test]
fn ucx_on_the_transports_that_the_user_names() {
    ucx_suite(ucx(Ucx::CondaForge).map(with_shared_memory), &[(Host, Host)]);
}

#[test]
fn ucx_from_the_system_on_the_transports_that_the_user_names() {
    ucx_suite(ucx(Ucx::System).map(with_shared_memory), &[(Host, Host)]);
}

#[test]
fn ucx_puts_where_the_site_has_turned_its_newer_protocols_off() {
    ucx_suite(ucx(Ucx::CondaForge).map(|setup| setup.set("UCX_PROTO_ENABLE", "n")), &[(Host, Host)]);
}

/// The lanes that each side lists, and the one that they must agree on where they share no directory.
fn agree_on(lane: &str, [sender, receiver]: [&str; 2]) {
    let site = Setup::default().set("UCX_TLS", if lane == "tcp" { "nonesuch" } else { "" });
    let [sender, receiver] = [sender, receiver].map(|lanes| site.clone().set("PUTLANE_LANES", lanes));
    let report = two_sided(&sender.set("PUTLANE_DIR", "/"), &receiver, |side| {
        every_size_arrives_and_nothing_beside_it(&mut Comm::open(&start(), &side, Host), side.sends);
        assert_eq!(std::fs::read_to_string("/proc/self/maps").unwrap().contains("libucp"), lane == "ucx");
    });
    report.assert_lanes(&[lane]);
}

#[test]
fn tcp_is_chosen_when_no_directory_is_shared() {
    agree_on("tcp", ["", ""]);
}

#[test]
fn ucx_is_chosen_when_the_sender_lacks_tcp() {
    if Ucx::System.prefix().is_some() {
        agree_on("ucx", ["shm,ucx", ""]);
    }
}

#[test]
fn ucx_is_chosen_when_the_receiver_lacks_tcp() {
    if Ucx::System.prefix().is_some() {
        agree_on("ucx", ["", "shm,ucx"]);
    }
}

fn one_gibibyte(setup: Setup, memory: Memory, lane: &str) {
    let report = two_sided(&setup, &setup, |side| {
        let plugin = start();
        let mut comm = Comm::open(&plugin, &side, memory);
        let buffer = comm.buffer(1 << 30);
        if side.sends { comm.send_pattern(buffer, 1) } else { comm.receive_pattern(buffer, buffer.len, 1) }
    });
    assert_eq!(report.sent_on(lane), 1 << 30);
}

#[test]
fn one_gibibyte_on_shm() {
    one_gibibyte(Setup::default(), Host, "shm");
}

#[test]
fn one_gibibyte_on_tcp() {
    one_gibibyte(tcp(), Host, "tcp");
}

#[test]
fn one_gibibyte_on_ucx() {
    ucx(Ucx::CondaForge).into_iter().for_each(|setup| one_gibibyte(setup, Host, "ucx"));
}
