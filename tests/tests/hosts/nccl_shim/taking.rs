//! Which calls it takes, and NCCL's contract for those.

use std::ffi::c_void;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;

use nccl_sys::{IN_PROGRESS, REMOTE_ERROR};
use putlane_tests::command::succeeds;
use putlane_tests::eventually;
use putlane_tests::process::{Report, Setup, count_entries, die, two_sided, with_a_death};

use super::{Rank, UINT8, call, open, preloaded};

const SUM: i32 = 0;
const PRODUCT: i32 = 1;

/// An all-reduce of 1000 bytes, a product, and one of just over 1 MiB if `with_long`.
fn run(first: &Setup, second: &Setup, expected: fn(&Rank) -> u8, with_long: bool) -> Report {
    let report = two_sided(first, second, |side| {
        let rank = Rank::join(&side);
        assert_eq!(
            [rank.all_reduce(1000, SUM), rank.all_reduce(999, PRODUCT), rank.all_reduce(0, SUM)],
            [0; 3]
        );
        assert_eq!(rank.result(), expected(&rank));
        assert!(!with_long || rank.all_reduce((1 << 20) + 1, SUM) == 0);
        // SAFETY: the communicator is not used again.
        assert_eq!(unsafe { call!(rank.nccl, ncclCommDestroy(rank.comm)) }, 0);
        side.meet();
        let left = std::fs::read_dir(std::env::var("PUTLANE_DIR").unwrap()).unwrap().flatten();
        assert_eq!(
            left.filter(|entry| entry.file_name().to_string_lossy().starts_with("putlane-")).count(),
            0
        );
    });
    report.assert_says("ran all-reduce of 999");
    report
}

#[test]
fn beside_our_plugin_it_takes_every_size() {
    let report = run(&preloaded(), &preloaded(), |_| 3, true);
    report.assert_says("runs collectives of every size among 2 ranks as its own kernels, over host memory");
    report.assert_says(&format!(
        "peer=collectives rank=0 lane=shm messages=2 direct={0} bytes={0}",
        1001 + (1 << 20)
    ));
    assert!(!report.text.contains("ran all-reduce of 10"), "{}", report.text);
}

#[test]
fn beside_nccls_shm_it_takes_up_to_1_mib() {
    let setup = preloaded().set("NCCL_SHM_DISABLE", "0");
    let report = run(&setup, &setup, |_| 3, true);
    report.assert_says("of up to 1024 KiB");
    report.assert_says("ran all-reduce of 1048577");
}

#[test]
fn beside_p2p_it_takes_gpu_memory_if_it_is_on() {
    let setup = preloaded().set("NCCL_P2P_DISABLE", "0").set("PUTLANE_COLLECTIVES", " On");
    assert_eq!(run(&setup, &setup, |_| 3, false).collectives_lane(), Some("cuda"));
}

#[test]
fn otherwise_all_ranks_forward_everything_and_one_line_says_why() {
    let with = |name, value| preloaded().set(name, value);
    let both = |name, value, reason| (with(name, value), with(name, value), reason);
    let one = |name, value, reason| (preloaded(), with(name, value), reason);
    for (first, second, reason) in [
        both("NCCL_P2P_DISABLE", "0", "because it may have P2P"),
        both("NCCL_LAUNCH_ORDER_IMPLICIT", "1", "because NCCL_LAUNCH_ORDER_IMPLICIT"),
        both("PUTLANE_LANES", "tcp", "because PUTLANE_LANES lacks shm"),
        both("FAKE_NCCL_RELEASE", "29900", "because we do not know its release 29900"),
        both("FAKE_CUDA_REFUSE", "cuMemHostRegister_v2", "because cuMemHostRegister_v2 failed"),
        one("FAKE_CUDA_REFUSE", "cuModuleLoadData", "because cuModuleLoadData failed"),
        one("FAKE_CUDA_REFUSE", "cuLaunchKernel", "because cuLaunchKernel failed"),
        one("CUDA_DEVICE_MAX_CONNECTIONS", "1", "because CUDA_DEVICE_MAX_CONNECTIONS is 1"),
        one("PUTLANE_BUFFERS", "gpu", "because two ranks differ in PUTLANE_BUFFERS"),
        one("FAKE_NCCL_RELEASE", "22907", "because two ranks differ in the release"),
        one("PUTLANE_COLLECTIVES", "sometimes", "PUTLANE_COLLECTIVES takes auto, on or off"),
        one("PUTLANE_DISABLE", "1", ""),
        one("LD_PRELOAD", "", ""),
    ] {
        let report = run(&first, &second, |rank| 1 + rank.number as u8, false);
        report.assert_says(reason);
        assert_eq!(report.text.matches("ran all-reduce of 1000").count(), 2, "{}", report.text);
    }
}

#[test]
fn the_report_says_what_was_taken_and_why_nothing_was() {
    let folder = tempfile::TempDir::new().unwrap();
    let setup = preloaded().set("PUTLANE_STATS_DIR", folder.path());
    let refusing = setup.clone().set("NCCL_P2P_DISABLE", "0");
    let job = |setup: &Setup| {
        two_sided(setup, setup, |side| {
            let rank = Rank::join(&side);
            assert_eq!(rank.all_reduce(1000, SUM), 0);
            rank.result();
            side.meet();
        })
    };
    job(&setup);
    job(&refusing);
    let report = succeeds(Setup::default(), &["report", folder.path().to_str().unwrap()]);
    for words in [": 1 calls, of 1000 B together", "GPU memory: 2.00 MiB", "because it may have P2P"] {
        report.assert_says(words);
    }
}

#[test]
fn a_link_that_loses_writes_is_not_used() {
    let setup = preloaded().set("PUTLANE_BUFFERS", "gpu").set("FAKE_CUDA_LINK", "lossy");
    let [first, second] = ["01", "10"]
        .map(|devices| setup.clone().set("FAKE_CUDA_DEVICES", devices).set("NCCL_P2P_DISABLE", "0"));
    let [first, second] = [(first, "a"), (second, "b")]
        .map(|(setup, host)| setup.set("NCCL_HOSTID", host).set("NCCL_P2P_LEVEL", "SYS"));
    assert_eq!(run(&first, &second, |_| 3, false).collectives_lane(), Some("shm"));
}

#[test]
fn a_group_holds_its_calls_until_its_last_end_and_a_child_has_its_own_team() {
    two_sided(&preloaded(), &preloaded(), |side| {
        let mut rank = Rank::join(&side);
        let parent = rank.comm;
        // SAFETY: the arguments are those of the prototypes.
        unsafe {
            assert_eq!(call!(rank.nccl, ncclCommSplit(parent, 5, 0, &raw mut rank.comm, 0usize)), 0);
            assert_eq!([call!(rank.nccl, ncclGroupStart()), call!(rank.nccl, ncclGroupStart())], [0; 2]);
            assert_eq!(
                [rank.all_reduce(1000, SUM), rank.all_reduce(7, PRODUCT), rank.all_reduce(10, SUM)],
                [0; 3]
            );
            assert_eq!((call!(rank.nccl, ncclGroupEnd()), rank.result()), (0, 1 + rank.number as u8));
            assert_eq!((call!(rank.nccl, ncclGroupEnd()), rank.result()), (0, 6));
        }
    });
}

#[test]
fn a_simulated_group_launches_nothing_and_nccl_sees_its_calls() {
    let report = two_sided(&preloaded(), &preloaded(), |side| {
        let rank = Rank::join(&side);
        // SAFETY: the arguments are those of the prototypes, and the double writes no estimate.
        let statuses = unsafe {
            [
                call!(rank.nccl, ncclGroupStart()),
                rank.all_reduce(1000, SUM),
                call!(rank.nccl, ncclGroupSimulateEnd(0usize)),
            ]
        };
        assert_eq!((statuses, rank.result()), ([0; 3], 1 + rank.number as u8));
    });
    report.assert_says("ran all-reduce of 1000");
}

#[test]
fn a_non_blocking_communicator_launches_only_once_nccl_has() {
    two_sided(&preloaded(), &preloaded(), |side| {
        let (rank, status) = Rank::begin(&side, open("doubles/nccl/libnccl.so.2"), false);
        assert!(status == IN_PROGRESS && (0..50).all(|_| rank.state() == IN_PROGRESS));
        let finish = || {
            // SAFETY: the communicator lives.
            unsafe { rank.nccl.get::<unsafe extern "C" fn(*mut c_void)>("fake_finish").unwrap()(rank.comm) };
            eventually(|| (rank.state() == 0).then_some(()));
        };
        finish();
        // SAFETY: the arguments are those of the prototypes.
        unsafe {
            call!(rank.nccl, ncclGroupStart());
            rank.all_reduce(1000, SUM);
            call!(rank.nccl, ncclSend(rank.buffer.address(), 1usize, UINT8, 0, rank.comm, rank.stream.raw()));
            assert_eq!(call!(rank.nccl, ncclGroupEnd()), IN_PROGRESS);
        }
        assert_eq!((rank.state(), rank.result()), (IN_PROGRESS, 1 + rank.number as u8));
        finish();
        assert_eq!(rank.result(), 3);
        let child = AtomicPtr::<c_void>::default();
        // SAFETY: the arguments are those of the prototype.
        assert_eq!(unsafe { call!(rank.nccl, ncclCommSplit(rank.comm, 0, 0, child.as_ptr(), 0usize)) }, 0);
        assert!(child.load(SeqCst).is_null());
        finish();
        let rank = Rank { comm: child.load(SeqCst), ..rank };
        assert_eq!((rank.all_reduce(1000, SUM), rank.result()), (0, 6));
    });
}

#[test]
fn communicators_that_are_destroyed_or_aborted_leave_nothing() {
    two_sided(&preloaded(), &preloaded(), |side| {
        let cycle = |round: usize| {
            let rank = Rank::join(&side);
            assert_eq!((rank.all_reduce(1000, SUM), rank.result()), (0, 3));
            side.meet();
            // SAFETY: the communicator is not used again.
            let status = unsafe {
                match round % 2 {
                    0 => call!(rank.nccl, ncclCommDestroy(rank.comm)),
                    _ => call!(rank.nccl, ncclCommAbort(rank.comm)),
                }
            };
            assert_eq!(status, 0);
        };
        let shared_mappings =
            || std::fs::read_to_string("/proc/self/maps").unwrap().matches("/memfd:").count();
        let held = || [count_entries("/proc/self/fd"), count_entries("/proc/self/task"), shared_mappings()];
        cycle(0);
        let before = held();
        (0..8).for_each(cycle);
        eventually(|| held().into_iter().zip(before).all(|(now, before)| now <= before).then_some(()));
    });
}

#[test]
fn a_death_is_an_error_only_for_a_rank_that_waits_and_an_abort_releases_that() {
    let report = with_a_death(&preloaded(), |side| {
        let rank = Rank::join(&side);
        if side.sends {
            die();
        }
        std::thread::sleep(std::time::Duration::from_millis(300));
        assert_eq!([rank.state(), rank.all_reduce(1000, SUM)], [0; 2]);
        eventually(|| (!rank.stream.is_idle().unwrap() && rank.state() == REMOTE_ERROR).then_some(()));
        assert!(!rank.stream.is_idle().unwrap());
        // SAFETY: the communicator is not used again.
        assert_eq!(unsafe { call!(rank.nccl, ncclCommAbort(rank.comm)) }, 0);
        rank.stream.synchronize().unwrap();
    });
    report.assert_says("a collective cannot end: rank ");
}
