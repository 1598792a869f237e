//! A peer that is only stopped is not lost, and cannot hold up an abort.

use std::io::{Read, Write};
use std::thread::sleep;
use std::time::{Duration, Instant};

use putlane_tests::conformance::{End, UNTOUCHED};
use putlane_tests::lanes::OnLane;
use putlane_tests::plugin::Memory::Host;
use putlane_tests::plugin::{Comm, start};
use putlane_tests::process::{Side, signal, two_sided};
use putlane_tests::{eventually, on_each_lane};

use super::{LONG, begin_long_message, send_fails_soon};

/// Stops one side, janitor and all, and returns its process id to the other.
fn stop(side: &Side, is_us: bool) -> Option<u32> {
    let mut id = std::process::id().to_ne_bytes();
    if is_us {
        (&side.socket).write_all(&id).unwrap();
        // SAFETY: no memory is involved. After `kill`, this thread would run on until another took the signal.
        unsafe { libc::raise(libc::SIGSTOP) };
        return None;
    }
    (&side.socket).read_exact(&mut id).unwrap();
    let id = u32::from_ne_bytes(id);
    eventually(|| {
        std::fs::read_to_string(format!("/proc/{id}/stat")).unwrap().contains(") T ").then_some(())
    });
    Some(id)
}

on_each_lane!(closing_unused_connections_needs_no_peer: tcp system_ucx conda_forge_ucx);
fn closing_unused_connections_needs_no_peer(lane: OnLane) {
    two_sided(&lane.setup, &lane.setup, |side| {
        let plugin = start();
        let mut comms: Vec<_> = (0..8).map(|_| Comm::open(&plugin, &side, Host)).collect();
        let Some(receiver) = stop(&side, !side.sends) else { return };
        let began = Instant::now();
        for mut comm in comms.drain(..) {
            let buffer = comm.buffer(8);
            assert_eq!(comm.try_send(buffer).unwrap().is_some(), lane.control == "tcp");
        }
        assert!(began.elapsed() < Duration::from_secs(5));
        signal(receiver, libc::SIGCONT);
    });
}

on_each_lane!(a_stopped_peer_is_not_lost: shm cuda_staged tcp tcp_gpu system_ucx conda_forge_ucx);
fn a_stopped_peer_is_not_lost(lane: OnLane) {
    let setup = lane.setup.set("PUTLANE_LINK_TIMEOUT", "2s");
    two_sided(&setup, &setup, |side| {
        let plugin = start();
        let mut comm = Comm::open(&plugin, &side, lane.memory);
        let (request, buffer) = begin_long_message(&mut comm, &side);
        if let Some(sender) = stop(&side, side.sends) {
            for _ in 0..600 {
                assert_eq!(comm.test(request), Ok(None));
                sleep(Duration::from_millis(10));
            }
            signal(sender, libc::SIGCONT);
        }
        assert_eq!(comm.wait(request), [LONG]);
        comm.expect_pattern(buffer, 1);
        side.meet();
    });
}

// The kernel's own limit on silence would also end a connection whose window stays closed.
on_each_lane!(a_stopped_receiver_with_full_sockets_is_not_lost: tcp tcp_transformed);
fn a_stopped_receiver_with_full_sockets_is_not_lost(lane: OnLane) {
    let setup = lane.setup.set("PUTLANE_LINK_TIMEOUT", "2s");
    two_sided(&setup, &setup, |side| {
        let plugin = start();
        let mut comm = Comm::open(&plugin, &side, lane.memory);
        let (request, buffer) = begin_long_message(&mut comm, &side);
        if let Some(receiver) = stop(&side, !side.sends) {
            for _ in 0..600 {
                assert_eq!(comm.test(request), Ok(None));
                sleep(Duration::from_millis(10));
            }
            signal(receiver, libc::SIGCONT);
        }
        assert_eq!(comm.wait(request), [LONG]);
        comm.expect_pattern(buffer, 1);
        side.meet();
    });
}

on_each_lane!(nothing_lands_after_deregistration: shm cuda_staged tcp tcp_transformed tcp_gpu system_ucx conda_forge_ucx);
fn nothing_lands_after_deregistration(lane: OnLane) {
    two_sided(&lane.setup, &lane.setup, |side| {
        let plugin = start();
        let mut comm = Comm::open(&plugin, &side, lane.memory);
        let (request, buffer) = begin_long_message(&mut comm, &side);
        let Some(sender) = stop(&side, side.sends) else {
            send_fails_soon(&mut comm, &lane, (request, buffer));
            return side.meet();
        };
        let began = Instant::now();
        comm.deregister(buffer);
        assert!(began.elapsed() < Duration::from_secs(5));
        comm.write(buffer, &vec![UNTOUCHED; LONG]);
        signal(sender, libc::SIGCONT);
        side.meet();
        assert!(comm.test(request).is_err());
        comm.expect_untouched(buffer);
    });
}
