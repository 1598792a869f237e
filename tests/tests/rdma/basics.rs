//! Host buffers on one connection.

use std::time::{Duration, Instant};

use nccl_sys::net::HANDLE_BYTES;
use nccl_sys::{REMOTE_ERROR, SYSTEM_ERROR};
use putlane_tests::conformance::buffers_come_and_go;
use putlane_tests::hosts::Ucx;
use putlane_tests::plugin::Memory::{Host, Shareable};
use putlane_tests::plugin::{Comm, conform, start};
use putlane_tests::process::{Report, Setup, Side, die, isolated, status_kib, two_sided, with_a_death};
use putlane_tests::rdma::{accounted_for, on_adapter, on_adapter_with};
use putlane_tests::{eventually, stream};

/// Runs a test on the adapter, whose own counter must account for the bytes.
fn on_rdma([delay, skip]: [&str; 2], test: impl FnOnce(&Setup) -> Report) {
    let Some(setup) = on_adapter() else { return };
    accounted_for(|| test(&setup.set("NCCL_UCX_PUT_ACK_DELAY", delay).set("NCCL_UCX_PUT_ACK_SKIP", skip)));
}

fn suite(setup: &Setup) -> Report {
    let report = two_sided(setup, setup, |side| conform(&side, &[(Host, Host)]));
    report.assert_lanes(&["ucx"]);
    report
}

#[test]
fn conforms_with_delayed_acknowledgements() {
    on_rdma(["1", "0"], suite);
}

#[test]
fn conforms_when_asked_to_hurry_and_to_skip_them() {
    on_rdma(["0", "1"], suite);
}

/// Debian 12 has UCX 1.13, which by itself cannot connect over another maker's adapter than Mellanox's.
#[test]
fn conforms_with_the_systems_ucx() {
    let Some(setup) = on_adapter_with(Ucx::System) else { return };
    accounted_for(|| suite(&setup));
}

/// Only RC endpoints can share a worker.
#[test]
fn conforms_with_a_peer_that_needs_a_worker_for_each_connection() {
    on_rdma(["1", "0"], |setup| {
        let report =
            two_sided(setup, &setup.clone().set("UCX_TLS", "ud"), |side| conform(&side, &[(Host, Host)]));
        report.assert_says("its own UCX worker");
        report
    });
}

fn burst(side: &Side, bits: u32, count: usize, passed: impl FnMut(usize)) -> Result<(), nccl_sys::Status> {
    let plugin = start();
    stream::run(&mut Comm::open(&plugin, side, Host), side.sends, 1, bits, count, passed)
}

#[test]
fn long_bursts_lose_no_put() {
    on_rdma(["1", "0"], |setup| {
        two_sided(setup, setup, |side| {
            for (bits, count) in [(8, 20_000), (19, 4000)] {
                let mut passed = 0;
                burst(&side, bits, count, |_| passed += 1).unwrap();
                assert_eq!(passed, count);
            }
        })
    });
}

/// UCX caches registrations, and an adapter goes on using the old pages unless UCX saw them go.
#[test]
fn memory_that_was_given_back_is_registered_anew() {
    on_rdma(["1", "0"], |setup| {
        two_sided(setup, setup, |side| {
            let plugin = start();
            let mut comm = Comm::open(&plugin, &side, Shareable);
            buffers_come_and_go(&mut comm, side.sends);
            for seed in 0..2 {
                stream::run(&mut comm, side.sends, seed, 15, 100, drop).unwrap();
                // Long enough for an idle connection to be trimmed.
                std::thread::sleep(Duration::from_secs(3));
            }
        })
    });
}

#[test]
fn a_low_memlock_limit_is_named() {
    let Some(setup) = on_adapter() else { return };
    let limited = setup.wrapped(&["prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"]);
    let report = isolated(&limited, || {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        let listener = plugin.listen(0, &mut handle).unwrap();
        let status = eventually(|| {
            plugin.connect(0, &mut handle).unwrap();
            // SAFETY: the listener is open.
            unsafe { plugin.accept(listener) }.err()
        });
        assert_eq!(status, SYSTEM_ERROR);
    });
    report.assert_says("`ulimit -l` is only 64");
}

#[test]
fn a_worker_locks_less_than_its_trial_did() {
    on_rdma(["1", "0"], |setup| {
        two_sided(setup, setup, |side| {
            let plugin = start();
            let mut comm = Comm::open(&plugin, &side, Host);
            stream::run(&mut comm, side.sends, 1, 16, 300, drop).unwrap();
            let locked = status_kib("VmPin:");
            assert!((1..48 << 10).contains(&locked), "{locked} KiB");
            eprintln!("figure: {locked} KiB locked");
        })
    });
}

fn one_side_is_killed(sender_dies: bool) {
    on_rdma(["1", "0"], |setup| {
        let report = with_a_death(setup, |side| {
            let (mut passed, mut last) = (0, Instant::now());
            let outcome = burst(&side, 19, usize::MAX, |_| {
                (passed, last) = (passed + 1, Instant::now());
                if passed == 100 && side.sends == sender_dies {
                    die();
                }
            });
            assert!(outcome == Err(REMOTE_ERROR) && last.elapsed() < Duration::from_secs(5), "{outcome:?}");
        });
        report.assert_says("lost peer");
        report
    });
}

#[test]
fn the_sender_is_killed() {
    one_side_is_killed(true);
}

#[test]
fn the_receiver_is_killed() {
    one_side_is_killed(false);
}
