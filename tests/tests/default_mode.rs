//! How the plugin chooses between host and GPU buffers, what that costs, and what it says.

use nccl_sys::net::{PTR_CUDA, PTR_HOST};
use putlane_platform::cuda::Context;
use putlane_tests::conformance::End;
use putlane_tests::plugin::{Comm, Memory, ask_the_fake_driver, communicator, start, transfer};
use putlane_tests::process::{Report, Setup, count_entries, isolated, two_sided};

/// The settings of `putlane run`, for a rank that NCCL takes for a machine of this name.
fn rank_on(host: &str) -> Setup {
    let setup = Setup::default().fake_gpu().set("FAKE_NCCL_VERSION", "23207").set("NCCL_HOSTID", host);
    setup.set("NCCL_NET_GDR_LEVEL", "SYS").set("PUTLANE_BUFFERS", "auto")
}

/// Makes a communicator as NCCL does: all ranks initialise the plugin, ask about it, and then connect.
fn job(ranks: [Setup; 2], has_gpu_buffers: bool) -> Report {
    two_sided(&ranks[0], &ranks[1], |side| {
        let (context, directory) = (Context::primary(0).unwrap(), std::env::var("PUTLANE_DIR").unwrap());
        let (_entered, plugin) = (context.enter().unwrap(), communicator(12));
        side.meet();
        let offered = plugin.properties(0).unwrap().ptr_support;
        assert_eq!(offered, if has_gpu_buffers { PTR_HOST | PTR_CUDA } else { PTR_HOST });
        assert_eq!(ask_the_fake_driver::<i32>("fake_contexts_made"), i32::from(has_gpu_buffers));
        side.meet();
        let mut comm = Comm::open(&plugin, &side, if has_gpu_buffers { Memory::Vmm } else { Memory::Host });
        comm.pass_message(side.sends, 100_000);
        side.meet();
        assert_eq!(plugin.properties(0).unwrap().ptr_support, offered, "the choice outlives the marks");
        assert!(directory == "/proc" || count_entries(&directory) == 2, "only the two logs are left");
    })
}

fn both(change: impl Fn(Setup) -> Setup) -> [Setup; 2] {
    [rank_on("a"), rank_on("b")].map(change)
}

fn notices(report: &Report) -> Vec<&str> {
    report.text.lines().filter(|line| line.starts_with("putlane: ") && !line.contains(" sent ")).collect()
}

#[test]
fn ranks_on_one_machine_get_gpu_buffers_and_one_line() {
    let report = job(both(|rank| rank.set("FAKE_CUDA_MPS", "1")), true);
    report.assert_lanes(&["cuda"]);
    assert!(
        matches!(notices(&report)[..], [line] if line.ends_with("(rank 0) sends on lane cuda")),
        "{}",
        report.text
    );
}

#[test]
fn quiet_hides_the_lane_but_not_the_fall_back() {
    let report = job(both(|rank| rank.set("PUTLANE_QUIET", "on")), true);
    report.assert_lanes(&["cuda-staged"]);
    assert!(matches!(notices(&report)[..], [line] if line.contains("start MPS")), "{}", report.text);
}

#[test]
fn ranks_that_nccl_joins_by_itself_get_no_second_context() {
    job([rank_on("a"), rank_on("a")], false);
}

#[test]
fn a_job_with_ranks_elsewhere_gets_host_buffers() {
    job(both(|rank| rank.set("WORLD_SIZE", "3").set("SLURM_STEP_NUM_TASKS", "1")), false)
        .assert_lanes(&["shm"]);
}

#[test]
fn a_job_whose_ranks_are_all_here_gets_gpu_buffers() {
    job(both(|rank| rank.set("OMPI_COMM_WORLD_SIZE", "2")), true);
}

#[test]
fn one_node_with_only_the_network_gets_gpu_buffers() {
    let rank = rank_on("a").set("NCCL_P2P_DISABLE", "1").set("NCCL_SHM_DISABLE", "1");
    job([rank.clone(), rank], true);
}

#[test]
fn ranks_without_a_shared_directory_get_host_buffers_and_are_told() {
    let report = job([rank_on("a").set("PUTLANE_DIR", "/proc"), rank_on("b")], false);
    report.assert_lanes(&["tcp"]);
    report.assert_says("a peer on this machine is reached through the network");
}

#[test]
fn a_network_that_was_asked_for_is_no_fall_back() {
    let report = job(both(|rank| rank.set("PUTLANE_LANES", "tcp")), false);
    assert!(matches!(notices(&report)[..], [line] if line.ends_with("lane tcp")), "{}", report.text);
}

#[test]
fn host_buffers_can_be_asked_for() {
    job(both(|rank| rank.set("PUTLANE_BUFFERS", " Host")), false).assert_lanes(&["shm"]);
}

fn falls_back(name: &str, value: &str, cause: &str) {
    let report = job(both(|rank| rank.set(name, value)), false);
    report.assert_lanes(&["shm"]);
    let told = notices(&report)
        .into_iter()
        .filter(|line| line.contains("using host buffers") && line.contains(cause));
    assert_eq!(told.count(), 2, "{}", report.text);
}

#[test]
fn without_a_second_context_the_job_runs_on_host_buffers() {
    falls_back("FAKE_CUDA_REFUSE", "cuCtxCreate_v2", "a compute mode that allows it");
}

#[test]
fn a_gpu_whose_buffers_nccl_keeps_gets_no_second_context() {
    falls_back("FAKE_CUDA_GEFORCE", "1", "GPUDirect RDMA");
}

#[test]
fn the_helper_is_not_started_for_nccls_own_buffers_unasked() {
    falls_back("NCCL_CUMEM_ENABLE", "0", "PUTLANE_BUFFERS=gpu");
}

#[test]
fn ranks_with_other_buffer_settings_are_told() {
    let preset = rank_on("b").set("NCCL_MIN_NCHANNELS", "16").set("NCCL_P2P_NET_CHUNKSIZE", "1048576");
    let report = job([rank_on("a"), preset], true);
    assert_eq!(
        report.text.matches("as when only some have `putlane run --gpu`").count(),
        2,
        "{}",
        report.text
    );
    report.assert_says("two ranks disagree on NCCL_P2P_NET_CHUNKSIZE");
}

/// NCCL makes 4 connections to a peer for sends, and 4 for each of a ring's and a tree's up to 4 neighbours. Both
/// ends of each are in this process, and pin separately.
fn sixty_four_peers_pin_at_most_512_mib(setup: Setup, lane: &str) {
    let report = isolated(&setup.fake_gpu().set("NCCL_NET_GDR_LEVEL", "SYS"), || {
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
