//! A peer that dies is an error within seconds. One that closes once it is done is none.

use std::io::{Read, Write};
use std::thread::sleep;
use std::time::Duration;

use nccl_sys::REMOTE_ERROR;
use nccl_sys::net::HANDLE_BYTES;
use putlane_tests::conformance::End;
use putlane_tests::lanes::OnLane;
use putlane_tests::plugin::{Comm, start};
use putlane_tests::process::{Side, die, two_sided, with_a_death};
use putlane_tests::{eventually, on_each_lane, pattern};

use super::{begin_long_message, fails_soon, send_fails_soon, short_sends_fail_soon};

fn survivor_hears(lane: &OnLane, body: impl FnOnce(&mut Comm, &Side)) {
    let report = with_a_death(&lane.setup, |side| body(&mut Comm::open(&start(), &side, lane.memory), &side));
    report.assert_says("lost peer ");
    // Before any data has moved, the connection has only the lane of its records.
    let names = |lane| report.text.contains(&format!(" on lane {lane}: "));
    assert!(names(lane.control) || names(lane.data), "{}", report.text);
}

on_each_lane!(a_death_is_told_once_with_the_world_rank_and_the_lane_of_the_data);
fn a_death_is_told_once_with_the_world_rank_and_the_lane_of_the_data(lane: OnLane) {
    let report = with_a_death(&lane.setup.clone().set("RANK", "5").set("WORLD_SIZE", "8"), |side| {
        let plugin = start();
        let mut comms = [(); 3].map(|()| Comm::open(&plugin, &side, lane.memory));
        let requests = comms.each_mut().map(|comm| {
            let buffer = comm.pass_message(side.sends, 100_000);
            (!side.sends).then(|| comm.receive(&[buffer]))
        });
        side.meet();
        for (comm, request) in comms.iter_mut().zip(requests) {
            let request = request.unwrap_or_else(|| die());
            fails_soon(REMOTE_ERROR, || comm.test(request));
        }
    });
    assert_eq!(report.text.matches("lost peer ").count(), 1, "{}", report.text);
    report.assert_says(&format!(" (rank 5) on lane {}: ", lane.data));
}

on_each_lane!(an_idle_sender_dies);
fn an_idle_sender_dies(lane: OnLane) {
    survivor_hears(&lane, |comm, side| {
        let buffer = comm.buffer(1000);
        let request = (!side.sends).then(|| comm.receive(&[buffer]));
        side.meet();
        let request = request.unwrap_or_else(|| die());
        fails_soon(REMOTE_ERROR, || comm.test(request));
    });
}

on_each_lane!(an_idle_receiver_dies);
fn an_idle_receiver_dies(lane: OnLane) {
    survivor_hears(&lane, |comm, side| {
        let buffer = comm.buffer(1000);
        side.meet();
        if !side.sends {
            die();
        }
        short_sends_fail_soon(comm, &lane, buffer);
    });
}

on_each_lane!(a_forked_child_does_not_hide_a_death: shm tcp system_ucx);
fn a_forked_child_does_not_hide_a_death(lane: OnLane) {
    survivor_hears(&lane, |comm, side| {
        let buffer = comm.buffer(1000);
        // SAFETY: the child only waits until the surviving side has ended.
        unsafe {
            if !side.sends && libc::fork() == 0 {
                libc::poll(&mut libc::pollfd { fd: 0, events: libc::POLLRDHUP, revents: 0 }, 1, -1);
                libc::_exit(0);
            }
        }
        side.meet();
        if !side.sends {
            die();
        }
        short_sends_fail_soon(comm, &lane, buffer);
    });
}

// A GPU-to-GPU copy is one step that needs neither side once it has begun.
on_each_lane!(the_sender_dies_in_a_message: shm cuda_staged tcp tcp_transformed tcp_gpu system_ucx conda_forge_ucx);
fn the_sender_dies_in_a_message(lane: OnLane) {
    survivor_hears(&lane, |comm, side| {
        let (request, _) = begin_long_message(comm, side);
        if side.sends { die() } else { fails_soon(REMOTE_ERROR, || comm.test(request)) }
    });
}

on_each_lane!(the_receiver_dies_in_a_message: shm cuda_staged tcp tcp_transformed tcp_gpu system_ucx conda_forge_ucx);
fn the_receiver_dies_in_a_message(lane: OnLane) {
    survivor_hears(&lane, |comm, side| {
        let send = begin_long_message(comm, side);
        if side.sends { send_fails_soon(comm, &lane, send) } else { die() }
    });
}

on_each_lane!(a_peer_that_closes_once_it_is_done_fails_no_request);
fn a_peer_that_closes_once_it_is_done_fails_no_request(lane: OnLane) {
    two_sided(&lane.setup, &lane.setup, |side| {
        let plugin = start();
        for is_late in [side.sends, !side.sends] {
            for len in [8, 30_000, 200_000, 1 << 20] {
                let mut comm = Comm::open(&plugin, &side, lane.memory);
                let buffer = comm.buffer(len);
                let request = if side.sends {
                    comm.write(buffer, &pattern(1, len));
                    comm.send(buffer)
                } else {
                    comm.receive(&[buffer])
                };
                // The late side looks so seldom that its peer has gone before the last look.
                let sizes = eventually(|| {
                    let sizes = comm.test(request).unwrap();
                    sleep(Duration::from_millis(if is_late { 40 } else { 0 }));
                    sizes
                });
                assert_eq!(sizes, [len]);
                comm.expect_pattern(buffer, 1);
            }
        }
    });
}

on_each_lane!(the_listener_dies_while_connecting: shm tcp tcp_transformed system_ucx);
fn the_listener_dies_while_connecting(lane: OnLane) {
    let report = with_a_death(&lane.setup, |side| {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        if !side.sends {
            plugin.listen(0, &mut handle).unwrap();
            (&side.socket).write_all(&handle).unwrap();
            side.meet();
            die();
        }
        (&side.socket).read_exact(&mut handle).unwrap();
        assert_eq!(plugin.connect(0, &mut handle), Ok(None));
        side.meet();
        fails_soon(REMOTE_ERROR, || plugin.connect(0, &mut handle));
    });
    report.assert_says(&format!("on lane {}", lane.control));
}

on_each_lane!(the_caller_dies_while_connecting: shm tcp tcp_transformed system_ucx);
fn the_caller_dies_while_connecting(lane: OnLane) {
    let report = with_a_death(&lane.setup, |side| {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        if side.sends {
            (&side.socket).read_exact(&mut handle).unwrap();
            (0..3).for_each(|_| assert_eq!(plugin.connect(0, &mut handle), Ok(None)));
            side.meet();
            die();
        }
        let listener = plugin.listen(0, &mut handle).unwrap();
        (&side.socket).write_all(&handle).unwrap();
        side.meet();
        // SAFETY: the listener is open.
        fails_soon(REMOTE_ERROR, || unsafe { plugin.accept(listener) });
    });
    report.assert_says(&format!("on lane {}", lane.control));
}

on_each_lane!(the_caller_leaves_while_ucx_is_wiring_up: system_ucx conda_forge_ucx);
fn the_caller_leaves_while_ucx_is_wiring_up(lane: OnLane) {
    two_sided(&lane.setup, &lane.setup, |side| {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        // UCX chooses between the two sides' sockets by their ports, which differ each time.
        for _ in 0..12 {
            if side.sends {
                (&side.socket).read_exact(&mut handle).unwrap();
                assert_eq!(plugin.connect(0, &mut handle), Ok(None));
                (0..2).for_each(|_| side.meet());
                let raw = eventually(|| plugin.connect(0, &mut handle).unwrap());
                let mut comm = Comm::new(&plugin, raw, true, None);
                let buffer = comm.buffer(8);
                (0..3).for_each(|_| assert_eq!(comm.try_send(buffer), Ok(None)));
                (0..2).for_each(|_| side.meet());
                drop(comm);
                side.meet();
                continue;
            }
            let listener = plugin.listen(0, &mut handle).unwrap();
            // SAFETY: the listener is open.
            let accept = || unsafe { plugin.accept(listener) }.unwrap();
            (&side.socket).write_all(&handle).unwrap();
            side.meet();
            (0..3).for_each(|_| assert_eq!(accept(), None));
            // The caller's UCX asks for a connection before ours has an endpoint, and is gone before ours answers.
            (0..2).for_each(|_| side.meet());
            sleep(Duration::from_millis(10));
            let mut comm = Comm::new(&plugin, eventually(accept), false, None);
            let buffer = comm.buffer(8);
            (0..2).for_each(|_| side.meet());
            let request = comm.receive(&[buffer]);
            fails_soon(REMOTE_ERROR, || comm.test(request));
        }
    });
}
