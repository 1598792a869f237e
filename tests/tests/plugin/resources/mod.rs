//! What connections take from the system.

mod leaks;
mod shortages;

use nccl_sys::net::HANDLE_BYTES;
use putlane_tests::conformance::End;
use putlane_tests::lanes::OnLane;
use putlane_tests::plugin::{Comm, start, transfer};
use putlane_tests::process::count_entries;

/// Descriptors, threads and mappings. The fake driver's GPU memory shows in the first and the last.
fn holdings() -> [usize; 3] {
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    [count_entries("/proc/self/fd"), count_entries("/proc/self/task"), mappings]
}

/// Loads the plugin, moves a message, and tears down: in order, or with requests open as an abort does.
fn life_cycle(lane: &OnLane, aborts: bool) {
    let plugin = start();
    let (mut sender, mut receiver) = Comm::pair(&plugin);
    (sender.memory, receiver.memory) = (lane.memory, lane.memory);
    let (from, to) = (sender.buffer(70_000), receiver.buffer(70_000));
    transfer(&mut sender, from, &mut receiver, to, 1);
    if aborts {
        let request = receiver.receive(&[to]);
        assert_eq!(receiver.test(request), Ok(None));
        sender.try_send(from).unwrap();
        plugin.listen(0, &mut [0; HANDLE_BYTES]).unwrap();
    }
    drop((receiver, sender));
    plugin.finalize().unwrap();
}
