//! What connections take is bounded and given back, also after a fork or a kill.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nccl_sys::net::HANDLE_BYTES;
use putlane_tests::conformance::End;
use putlane_tests::lanes::OnLane;
use putlane_tests::plugin::{Comm, start, transfer};
use putlane_tests::process::{
    Setup, count_entries, die, isolated, limit_descriptors, status_kib, with_a_death,
};
use putlane_tests::{eventually, on_each_lane};

use super::{holdings, life_cycle};

fn resident_kib() -> usize {
    status_kib("VmRSS:")
}

on_each_lane!(a_thousand_life_cycles_leak_nothing: shm cuda cuda_staged tcp system_ucx);
fn a_thousand_life_cycles_leak_nothing(lane: OnLane) {
    // UCX takes ten times as long to start as a whole cycle on the other lanes, so it is kept started.
    isolated(&lane.setup.clone().set("PUTLANE_STATS", "0"), || {
        let _keeps_ucx = (lane.control == "ucx").then(start);
        let cycles = |count: usize| {
            (0..2 * count).for_each(|cycle| life_cycle(&lane, cycle % 2 == 1));
            (holdings(), resident_kib())
        };
        let ((before, resident_before), (_, resident_after)) = (cycles(20), cycles(1000));
        // A thread that has done its work is listed until it has been scheduled once more.
        let after = eventually(|| Some(holdings()).filter(|after| after[1] <= before[1]));
        assert!(after[0] == before[0] && after[2] <= before[2] + 4, "{before:?}, then {after:?}");
        assert!(resident_after < resident_before + 1024, "{resident_before} KiB, then {resident_after}");
    });
}

on_each_lane!(an_idle_connection_gives_its_pages_back: shm tcp tcp_encrypted system_ucx conda_forge_ucx);
fn an_idle_connection_gives_its_pages_back(lane: OnLane) {
    isolated(&lane.setup, || {
        let plugin = start();
        let used_pair = |_| {
            let (mut sender, mut receiver) = Comm::pair(&plugin);
            let (from, to) = (sender.buffer(60_000), receiver.buffer(60_000));
            (0..80).for_each(|seed| transfer(&mut sender, from, &mut receiver, to, seed));
            sender.release(from);
            receiver.release(to);
            (sender, receiver)
        };
        // UCX's own memory for a worker is beyond our reach, so there only the rings count.
        let resident = || status_kib(if lane.control == "ucx" { "RssShmem:" } else { "VmRSS:" });
        let (_first, before) = (used_pair(0), resident());
        let pairs: Vec<_> = (0..10).map(used_pair).collect();
        eventually(|| (resident() < before + 128 * 2 * pairs.len()).then_some(()));
    });
}

on_each_lane!(one_thread_polls_512_connects: shm tcp system_ucx);
fn one_thread_polls_512_connects(lane: OnLane) {
    isolated(&lane.setup, || {
        limit_descriptors(1 << 16);
        let (plugin, mut handles) = (start(), vec![[0; HANDLE_BYTES]; 512]);
        let mut pending: Vec<_> = handles
            .iter_mut()
            .map(|handle| (plugin.listen(0, handle).unwrap(), handle, None, None))
            .collect();
        eventually(|| {
            for (listener, handle, sender, receiver) in &mut pending {
                *sender = sender.or_else(|| plugin.connect(0, handle).unwrap());
                // SAFETY: the listener is open.
                *receiver = receiver.or_else(|| unsafe { plugin.accept(*listener) }.unwrap());
            }
            pending.iter().all(|(_, _, sender, receiver)| sender.and(*receiver).is_some()).then_some(())
        });
    });
}

#[test]
fn the_next_run_removes_what_a_killed_one_left() {
    with_a_death(&Setup::default(), |side| {
        let files = || count_entries(&std::env::var("PUTLANE_DIR").unwrap());
        if side.sends {
            side.meet();
            start().listen(0, &mut [0; HANDLE_BYTES]).unwrap();
            side.meet();
            die();
        }
        let before = files();
        side.meet();
        side.meet();
        assert_eq!(files(), before + 1);
        eventually(|| (start().finalize().is_ok() && files() == before).then_some(()));
    });
}

on_each_lane!(forking_and_exiting_with_live_connections_are_safe);
fn forking_and_exiting_with_live_connections_are_safe(lane: OnLane) {
    isolated(&lane.setup, || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        (sender.memory, receiver.memory) = (lane.memory, lane.memory);
        let (from, to) = (sender.buffer(1 << 20), receiver.buffer(1 << 20));
        for seed in 0..5 {
            transfer(&mut sender, from, &mut receiver, to, seed);
            // SAFETY: the child only runs the exit handlers, as a data loader's worker does at its end.
            assert!(unsafe { Command::new("false").pre_exec(|| libc::exit(0)).status() }.unwrap().success());
        }
        receiver.receive(&[to]);
        std::mem::forget((sender, receiver));
    });
}
