//! How the plugin chooses between host and GPU buffers, what that costs, and what it says.

mod encryption;
mod gpu_buffers;
mod windows;

use nccl_sys::INVALID_USAGE;
use nccl_sys::net::{PTR_CUDA, PTR_HOST};
use putlane_platform::cuda::Context;
use putlane_tests::conformance::End;
use putlane_tests::plugin::{Comm, Memory, ask_the_fake_driver, communicator, load, logger, start, transfer};
use putlane_tests::process::{Report, Setup, children, count_entries, isolated, two_sided};

/// A rank of NCCL on a site that lets any device have GPU buffers.
fn rank() -> Setup {
    Setup::default().fake_gpu().set("FAKE_NCCL_VERSION", "23207").set("NCCL_NET_GDR_LEVEL", "SYS")
}

fn asking_for_gpu_buffers() -> Setup {
    rank().set("PUTLANE_BUFFERS", "gpu")
}

/// Makes a communicator as NCCL does: all ranks initialise the plugin, ask about it, and then connect.
fn job_of(ranks: [Setup; 2], memory: Memory) -> Report {
    two_sided(&ranks[0], &ranks[1], |side| {
        let (context, directory) = (Context::primary(0).unwrap(), std::env::var("PUTLANE_DIR").unwrap());
        let (_entered, plugin) = (context.enter().unwrap(), communicator(12));
        let offered = plugin.properties(0).unwrap().ptr_support;
        assert_eq!(offered, if memory == Memory::Host { PTR_HOST } else { PTR_HOST | PTR_CUDA });
        assert!(directory == "/proc" || count_entries(&directory) <= 2, "there is nothing but the logs");
        side.meet();
        let mut comm = Comm::open(&plugin, &side, memory);
        comm.pass_message(side.sends, 100_000);
        side.meet();
        assert_eq!(plugin.properties(0).unwrap().ptr_support, offered);
        assert_eq!(ask_the_fake_driver::<i32>("fake_contexts_made"), i32::from(memory != Memory::Host));
        assert_eq!(
            children().len(),
            usize::from(memory == Memory::Legacy),
            "only that memory needs the helper"
        );
    })
}

fn job(rank: Setup, memory: Memory) -> Report {
    job_of([rank.clone(), rank], memory)
}

fn notices(report: &Report) -> Vec<&str> {
    report.text.lines().filter(|line| line.starts_with("putlane: ") && !line.contains(" sent ")).collect()
}

#[track_caller]
fn assert_one_line(report: &Report, words: &str) {
    assert!(matches!(notices(report)[..], [line] if line.contains(words)), "{}", report.text);
}

#[test]
fn the_default_is_host_buffers_with_no_second_context_and_one_line() {
    let report = job(rank().set("FAKE_CUDA_MPS", "1").set("WORLD_SIZE", "2"), Memory::Host);
    report.assert_lanes(&["shm"]);
    assert_one_line(&report, "(rank 0 of its communicator) sends on lane shm");
}

#[test]
fn auto_is_the_default() {
    job(rank().set("PUTLANE_BUFFERS", "Auto"), Memory::Host).assert_lanes(&["shm"]);
}

#[test]
fn host_buffers_can_be_asked_for() {
    job(rank().set("PUTLANE_BUFFERS", " Host"), Memory::Host).assert_lanes(&["shm"]);
}

#[test]
fn gpu_buffers_can_be_asked_for() {
    let report = job(asking_for_gpu_buffers().set("FAKE_CUDA_MPS", "1"), Memory::Vmm);
    report.assert_lanes(&["cuda"]);
    assert_one_line(&report, " sends on lane cuda");
}

#[test]
fn quiet_hides_the_lane_but_not_the_fall_back() {
    let report = job(asking_for_gpu_buffers().set("PUTLANE_QUIET", "on"), Memory::Vmm);
    report.assert_lanes(&["cuda-staged"]);
    assert_one_line(&report, "start MPS");
}

#[test]
fn ranks_without_a_shared_directory_are_told() {
    let report = job_of([rank().set("PUTLANE_DIR", "/proc"), rank()], Memory::Host);
    report.assert_lanes(&["tcp"]);
    report.assert_says("a peer on this machine is reached through the network");
}

#[test]
fn a_network_that_was_asked_for_is_no_fall_back() {
    assert_one_line(&job(rank().set("PUTLANE_LANES", "tcp"), Memory::Host), "lane tcp");
}

fn falls_back(rank: Setup, cause: &str) {
    let report = job(rank, Memory::Host);
    let told = notices(&report)
        .into_iter()
        .filter(|line| line.contains("using host buffers") && line.contains(cause));
    assert_eq!(told.count(), 2, "{}", report.text);
}

#[test]
fn without_a_second_context_the_job_runs_on_host_buffers() {
    let rank = asking_for_gpu_buffers().set("FAKE_CUDA_REFUSE", "cuCtxCreate_v2");
    falls_back(rank.set("PUTLANE_DIR", "/proc"), "a compute mode that allows it");
}

#[test]
fn a_gpu_whose_buffers_nccl_keeps_gets_no_second_context() {
    falls_back(asking_for_gpu_buffers().set("FAKE_CUDA_GEFORCE", "1"), "GPUDirect RDMA");
}

#[test]
fn nccls_buffers_from_cuda_malloc_get_the_helper() {
    job(asking_for_gpu_buffers().set("NCCL_CUMEM_ENABLE", "0"), Memory::Legacy)
        .assert_lanes(&["cuda-staged"]);
}

#[test]
fn without_the_helper_those_buffers_stay_on_the_host() {
    let rank =
        asking_for_gpu_buffers().set("NCCL_CUMEM_ENABLE", "0").set("FAKE_CUDA_REFUSE", "cuCtxCreate_v2");
    falls_back(rank, "with NCCL_CUMEM_ENABLE=0: lost putlane-helper");
}

#[test]
fn ranks_with_other_chunk_sizes_are_told() {
    let report = job_of([rank(), rank().set("NCCL_P2P_NET_CHUNKSIZE", "1048576")], Memory::Host);
    report.assert_says("two ranks disagree on NCCL_P2P_NET_CHUNKSIZE");
}

#[test]
fn disabled_the_plugin_declines_and_the_api_refuses() {
    let report = isolated(&rank().set("PUTLANE_DISABLE", "1"), || {
        for table in [8, 12] {
            assert_eq!(load(table).init(logger()), Err(INVALID_USAGE));
        }
        let refusal = putlane_api::Group::join(0, 1, putlane_tests::group::PATIENCE, |ours, all| {
            all.copy_from_slice(ours);
            Ok(())
        });
        assert!(refusal.err().unwrap().to_string().contains("PUTLANE_DISABLE is on"));
    });
    report.assert_says("PUTLANE_DISABLE is on");
}

/// NCCL makes 4 connections to a peer for sends, and 4 for each of a ring's and a tree's up to 4 neighbours. Both
/// ends of each are in this process, and pin separately.
fn sixty_four_peers_pin_at_most_512_mib(setup: Setup, lane: &str) {
    let report = isolated(&setup.fake_gpu().set("PUTLANE_BUFFERS", "gpu"), || {
        putlane_tests::process::limit_descriptors(8192);
        let plugin = start();
        let connect = |seed| {
            let (mut sender, mut receiver) = Comm::pair(&plugin);
            (sender.memory, receiver.memory) = (Memory::Vmm, Memory::Vmm);
            // The last is longer than the shortest ring.
            let len = if seed == 0 { 1_000_000 } else { 1000 };
            let (from, to) = (sender.buffer(len), receiver.buffer(len));
            transfer(&mut sender, from, &mut receiver, to, seed);
            (sender, receiver)
        };
        let pinned = || ask_the_fake_driver::<usize>("fake_registered_bytes");
        let connections: Vec<_> = (0..(64 + 4) * 4).rev().map(connect).collect();
        assert!((128 << 20..=512 << 20).contains(&pinned()), "{} MiB", pinned() >> 20);
        drop(connections);
        // A thread of ours unpins the rings.
        putlane_tests::eventually(|| (pinned() == 0).then_some(()));
        let _alone = connect(1);
        assert_eq!(pinned() >> 20, 8, "a later connection has a whole ring again");
    });
    report.assert_lanes(&[lane]);
}

#[test]
fn pinned_memory_is_bounded_on_one_machine() {
    if putlane_tests::needs::has_descriptors() {
        sixty_four_peers_pin_at_most_512_mib(Setup::default(), "cuda-staged");
    }
}

#[test]
fn pinned_memory_is_bounded_on_tcp() {
    if putlane_tests::needs::has_descriptors() {
        sixty_four_peers_pin_at_most_512_mib(Setup::default().set("PUTLANE_DIR", "/proc"), "tcp");
    }
}
