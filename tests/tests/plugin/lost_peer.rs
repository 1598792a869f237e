//! A peer that dies is an error within seconds; one that is only stopped is not, and cannot hold up an abort.

use std::io::{Read, Write};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nccl_sys::host::Outcome;
use nccl_sys::net::HANDLE_BYTES;
use nccl_sys::{CUDA_ERROR, REMOTE_ERROR, SYSTEM_ERROR, Status};
use putlane_tests::conformance::{End, Slice, UNTOUCHED};
use putlane_tests::lanes::OnLane;
use putlane_tests::needs::has_firewall;
use putlane_tests::plugin::Memory::{Host, Legacy, Vmm};
use putlane_tests::plugin::{Comm, start, transfer};
use putlane_tests::process::{Setup, Side, children, die, isolated, signal, two_sided, with_a_death};
use putlane_tests::{eventually, on_each_lane, pattern};

/// More than any ring or socket buffer holds, so that a send is sure to be caught in the middle.
const LONG: usize = 64 << 20;

#[track_caller]
fn fails_soon<T>(expected: Status, mut call: impl FnMut() -> Outcome<Option<T>>) {
    let began = Instant::now();
    assert_eq!(eventually(|| call().transpose()).err(), Some(expected));
    assert!(began.elapsed() < Duration::from_secs(5));
}

/// On `tcp` a short message needs no receive, so some may leave before the loss is known.
#[track_caller]
fn short_sends_fail_soon(comm: &mut Comm, lane: &OnLane, buffer: Slice) {
    let mut open = None;
    fails_soon(REMOTE_ERROR, || {
        open = match open {
            None => comm.try_send(buffer)?,
            Some(send) => comm.test(send)?.is_none().then_some(send),
        };
        Ok(open.filter(|_| lane.control != "tcp"))
    });
}

fn survivor_hears(lane: &OnLane, body: impl FnOnce(&mut Comm, &Side)) {
    let report = with_a_death(&lane.setup, |side| body(&mut Comm::open(&start(), &side, lane.memory), &side));
    report.assert_says("lost peer ");
    report.assert_says(&format!(" on lane {}: ", lane.control));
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

/// Returns this side's request once a long message has begun.
fn begin_long_message(comm: &mut Comm, side: &Side) -> (usize, Slice) {
    let buffer = comm.buffer(LONG);
    let request = if side.sends {
        comm.write(buffer, &vec![1; LONG]);
        comm.send(buffer)
    } else {
        let request = comm.receive(&[buffer]);
        // The record that announces the receive may need this side's progress to leave. Seldom, so that a TCP
        // socket fills up.
        side.socket.set_nonblocking(true).unwrap();
        while (&side.socket).read(&mut [0]).is_err() {
            assert_eq!(comm.test(request), Ok(None));
            sleep(Duration::from_millis(5));
        }
        side.socket.set_nonblocking(false).unwrap();
        request
    };
    if side.sends {
        (&side.socket).write_all(&[0]).unwrap();
    }
    side.meet();
    (request, buffer)
}

/// A long send is rarely all in TCP's hands already. It is then done, and the next one fails.
fn send_fails_soon(comm: &mut Comm, lane: &OnLane, (request, buffer): (usize, Slice)) {
    let mut has_left = false;
    fails_soon(REMOTE_ERROR, || {
        has_left = has_left || comm.test(request)?.is_some();
        if has_left { comm.try_send(buffer) } else { Ok(None) }
    });
    assert!(!has_left || lane.control == "ucx");
}

// A GPU-to-GPU copy is one step that needs neither side once it has begun.
on_each_lane!(the_sender_dies_in_a_message: shm cuda_staged tcp tcp_gpu system_ucx conda_forge_ucx);
fn the_sender_dies_in_a_message(lane: OnLane) {
    survivor_hears(&lane, |comm, side| {
        let (request, _) = begin_long_message(comm, side);
        if side.sends { die() } else { fails_soon(REMOTE_ERROR, || comm.test(request)) }
    });
}

on_each_lane!(the_receiver_dies_in_a_message: shm cuda_staged tcp tcp_gpu system_ucx conda_forge_ucx);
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

on_each_lane!(the_listener_dies_while_connecting: shm tcp system_ucx);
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

on_each_lane!(the_caller_dies_while_connecting: shm tcp system_ucx);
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
        assert!(comm.read(buffer).iter().all(|&byte| byte == 1));
        side.meet();
    });
}

// The kernel's own limit on silence would also end a connection whose window stays closed.
on_each_lane!(a_stopped_receiver_with_full_sockets_is_not_lost: tcp);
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
        assert!(comm.read(buffer).iter().all(|&byte| byte == 1));
        side.meet();
    });
}

on_each_lane!(nothing_lands_after_deregistration: shm cuda_staged tcp tcp_gpu system_ucx conda_forge_ucx);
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

on_each_lane!(a_cut_link_is_reported_in_the_set_time: tcp system_ucx conda_forge_ucx);
fn a_cut_link_is_reported_in_the_set_time(lane: OnLane) {
    if !has_firewall() {
        return;
    }
    let report = isolated(&lane.setup.clone().set("PUTLANE_LINK_TIMEOUT", "2s").own_network(), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(1000), receiver.buffer(1000));
        transfer(&mut sender, from, &mut receiver, to, 1);
        let drop_all =
            "add table inet cut; add chain inet cut in { type filter hook input priority 0; policy drop; }";
        assert!(Command::new("nft").arg(drop_all).status().unwrap().success());
        let request = receiver.receive(&[to]);
        fails_soon(REMOTE_ERROR, || receiver.test(request));
        short_sends_fail_soon(&mut sender, &lane, from);
    });
    report.assert_says("timed out");
}

on_each_lane!(only_our_own_sockets_probe_a_silent_link: system_ucx conda_forge_ucx);
fn only_our_own_sockets_probe_a_silent_link(lane: OnLane) {
    if !has_firewall() {
        return;
    }
    isolated(&lane.setup.own_network(), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(1000), receiver.buffer(1000));
        transfer(&mut sender, from, &mut receiver, to, 1);
        // A socket shows its keepalive timer once nothing else is due on it.
        sleep(Duration::from_millis(500));
        let listing = Command::new("ss").args(["-tnoH", "state", "established"]).output().unwrap().stdout;
        let listing = String::from_utf8(listing).unwrap();
        assert!(listing.lines().count() >= 4 && listing.matches("keepalive").count() == 2, "{listing}");
    });
}

#[test]
fn a_dead_helper_is_an_error() {
    let report = isolated(&putlane_tests::lanes::cuda(), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        (sender.memory, receiver.memory) = (Legacy, Host);
        let (from, to) = (sender.buffer(1000), receiver.buffer(1000));
        transfer(&mut sender, from, &mut receiver, to, 1);
        children().into_iter().for_each(|helper| signal(helper, libc::SIGKILL));
        sleep(Duration::from_millis(100));
        let request = receiver.receive(&[to]);
        fails_soon(SYSTEM_ERROR, || sender.try_send(from).and_then(|send| sender.test(send.unwrap())));
        fails_soon(REMOTE_ERROR, || receiver.test(request));
    });
    report.assert_says("lost putlane-helper");
}

#[test]
fn the_helper_does_not_outlive_a_killed_process() {
    with_a_death(&putlane_tests::lanes::cuda(), |side| {
        let plugin = start();
        let mut comm = Comm::open(&plugin, &side, Legacy);
        if side.sends {
            comm.buffer(1000);
            (&side.socket).write_all(&children()[0].to_ne_bytes()).unwrap();
            die();
        }
        let mut id = [0; 4];
        (&side.socket).read_exact(&mut id).unwrap();
        let state = || std::fs::read_to_string(format!("/proc/{}/stat", u32::from_ne_bytes(id)));
        eventually(|| (!state().is_ok_and(|state| !state.contains(") Z "))).then_some(()));
    });
}

fn a_gpu_fault_fails_both_ends(setup: Setup) {
    let report =
        isolated(&setup.fake_gpu().by_default("PUTLANE_LANES", putlane_tests::lanes::ALWAYS_CUDA), || {
            let plugin = start();
            let (mut sender, mut receiver) = Comm::pair(&plugin);
            (sender.memory, receiver.memory) = (Vmm, Vmm);
            let (from, to) = (sender.buffer(1024), receiver.buffer(1024));
            transfer(&mut sender, from, &mut receiver, to, 1);
            // SAFETY: the plugin's one thread does not read the environment.
            unsafe { std::env::set_var("FAKE_CUDA_FAULT", "1") };
            let (request, mut send) = (receiver.receive(&[to]), None);
            fails_soon(CUDA_ERROR, || match send {
                None => sender.try_send(from).map(|started| send = started).map(|()| None),
                Some(send) => sender.test(send),
            });
            fails_soon(REMOTE_ERROR, || receiver.test(request));
        });
    report.assert_says("it failed: ");
}

#[test]
fn a_failed_copy_fails_both_ends() {
    a_gpu_fault_fails_both_ends(Setup::default());
}

#[test]
fn a_failed_batch_kernel_fails_both_ends() {
    a_gpu_fault_fails_both_ends(Setup::default().set("FAKE_CUDA_MPS", "1"));
}
