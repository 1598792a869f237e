//! `tcp` on the kernel's own sockets, while the network fails. The core's simulator has many more cases of each kind.

use std::io::{Read, Write};
use std::os::fd::BorrowedFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nccl_sys::REMOTE_ERROR;
use nccl_sys::net::HANDLE_BYTES;
use putlane_tests::conformance::End;
use putlane_tests::faults::{CUT, filter_input, lift_filter};
use putlane_tests::lanes::tcp;
use putlane_tests::machines::Machines;
use putlane_tests::needs::has_firewall;
use putlane_tests::plugin::Memory::Host;
use putlane_tests::plugin::{Comm, start, transfer};
use putlane_tests::process::{Report, Setup, exit_at_once, is_rerun, isolated, two_sided};
use putlane_tests::{eventually, pattern};
use rustix::net::{connect_unspec, getpeername, getsockname};

const LONG: usize = 200_000;

/// Runs `body` with a loopback interface and a firewall of its own.
fn alone(setup: Setup, body: impl FnOnce()) -> Option<Report> {
    (is_rerun() || has_firewall()).then(|| isolated(&setup.own_network(), body))
}

fn last_message_arrives_after_an_exit(earlier: Option<usize>) {
    let Some(machines) = Machines::new("direct eth0 10.1.0") else { return };
    two_sided(&machines.on("a"), &machines.on("b"), |side| {
        let plugin = start();
        let mut comm = Comm::open(&plugin, &side, Host);
        earlier.inspect(|&len| _ = comm.pass_message(side.sends, len));
        let buffer = comm.buffer(4096);
        if side.sends {
            side.meet();
            comm.send_pattern(buffer, 2);
            exit_at_once();
        }
        filter_input("meta length > 1000 drop");
        side.meet();
        sleep(Duration::from_millis(50));
        let request = comm.receive(&[buffer]);
        assert_eq!(comm.test(request), Ok(None));
        sleep(Duration::from_millis(50));
        lift_filter();
        assert_eq!(comm.wait(request), [buffer.len]);
        comm.expect_pattern(buffer, 2);
    });
}

#[test]
fn a_lost_message_is_sent_again_although_its_sender_has_exited() {
    last_message_arrives_after_an_exit(None);
}

#[test]
fn the_same_holds_while_the_receiver_sends_ready_records() {
    last_message_arrives_after_an_exit(Some(2 << 20));
}

#[test]
fn a_path_that_drops_long_packets_is_an_error_that_names_the_mtu() {
    let report = alone(tcp(), || {
        // A plain socket gives up after 6.2 s.
        std::fs::write("/proc/sys/net/ipv4/tcp_retries2", "4").unwrap();
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(4096), receiver.buffer(4096));
        filter_input("meta length > 1500 drop");
        sender.send_pattern(from, 1);
        let request = receiver.receive(&[to]);
        let test = || receiver.test(request).inspect(|_| sleep(Duration::from_millis(5))).transpose();
        assert_eq!(eventually(test), Err(REMOTE_ERROR));
        assert_eq!(sender.try_send(from), Err(REMOTE_ERROR));
    });
    report.inspect(|report| report.assert_says("MTU"));
}

/// The kernel sends again after 3 s, and then not before 6.2 s.
#[test]
fn an_outage_that_is_shorter_than_the_limit_loses_no_peer() {
    alone(tcp().set("PUTLANE_LINK_TIMEOUT", "5s"), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(2 << 20), receiver.buffer(2 << 20));
        transfer(&mut sender, from, &mut receiver, to, 1);
        filter_input(CUT);
        let mender = std::thread::spawn(|| (sleep(Duration::from_millis(3500)), lift_filter()));
        transfer(&mut sender, from.part(0, 4096), &mut receiver, to, 2);
        assert!(mender.is_finished());
    });
}

#[test]
fn an_idle_connection_outlasts_the_limit() {
    alone(tcp().set("PUTLANE_LINK_TIMEOUT", "2s"), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(LONG), receiver.buffer(LONG));
        (0..20).for_each(|seed| transfer(&mut sender, from, &mut receiver, to, seed));
        sleep(Duration::from_millis(100));
        filter_input(CUT);
        sleep(Duration::from_secs(6));
        lift_filter();
        transfer(&mut sender, from, &mut receiver, to, 2);
    });
}

/// Connects while a firewall refuses for a second.
fn connects(setup: impl Fn(Setup) -> Setup, is_expected: bool) {
    let Some(machines) = Machines::new("direct eth0 10.1.0") else { return };
    two_sided(&setup(machines.on("a")), &machines.on("b"), |side| {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        let raw = if side.sends {
            (&side.socket).read_exact(&mut handle).unwrap();
            let outcome = eventually(|| plugin.connect(0, &mut handle).transpose());
            assert_eq!(outcome.err(), (!is_expected).then_some(REMOTE_ERROR));
            outcome.ok()
        } else {
            filter_input("meta l4proto tcp reject with tcp reset");
            let listener = plugin.listen(0, &mut handle).unwrap();
            (&side.socket).write_all(&handle).unwrap();
            sleep(Duration::from_secs(if is_expected { 1 } else { 3 }));
            lift_filter();
            // SAFETY: the listener is open.
            is_expected.then(|| eventually(|| unsafe { plugin.accept(listener) }.unwrap()))
        };
        if let Some(raw) = raw {
            Comm::new(&plugin, raw, side.sends, None).pass_message(side.sends, 100);
        }
        side.meet();
    });
}

#[test]
fn a_connect_calls_again() {
    connects(|setup| setup, true);
}

#[test]
fn a_connect_calls_again_as_often_as_nccl_is_told_to() {
    connects(|setup| setup.set("NCCL_SOCKET_RETRY_CNT", "2"), false);
}

#[test]
fn a_connect_pauses_as_long_as_nccl_is_told_to() {
    connects(
        |setup| setup.set("NCCL_SOCKET_RETRY_CNT", "2").set("NCCL_SOCKET_RETRY_SLEEP_MSEC", "1500"),
        true,
    );
}

#[test]
fn a_reset_of_idle_data_sockets_is_survived() {
    isolated(&tcp(), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(LONG), receiver.buffer(LONG));
        // SAFETY: a number that is no socket only gets an error, and the connection keeps its sockets open meanwhile.
        let socket = |number| unsafe { BorrowedFd::borrow_raw(number) };
        let connected = || Vec::from_iter((3..100).filter(|&number| getpeername(socket(number)).is_ok()));
        let control_sockets = connected();
        eventually(|| {
            transfer(&mut sender, from, &mut receiver, to, 1);
            (connected().len() == control_sockets.len() + 2 * 4).then_some(())
        });
        (0..50).for_each(|seed| transfer(&mut sender, from, &mut receiver, to, seed));
        // One message waits in the receiver's socket.
        sender.send_pattern(from, 2);
        // The receiver's four share the listener's port.
        let (mut data_sockets, name) = (connected(), |number| getsockname(socket(number)).unwrap());
        data_sockets.retain(|number| !control_sockets.contains(number));
        let is_senders =
            |&&number: &&i32| data_sockets.iter().filter(|&&other| name(other) == name(number)).count() == 1;
        Vec::from_iter(data_sockets.iter().filter(is_senders))
            .into_iter()
            .for_each(|&number| connect_unspec(socket(number)).unwrap());
        assert_eq!(connected(), control_sockets);
        receiver.receive_pattern(to, LONG, 2);
        (0..8).for_each(|seed| transfer(&mut sender, from, &mut receiver, to, seed));
    });
}

#[test]
fn messages_that_are_stuck_in_the_data_sockets_hold_up_no_other_tag() {
    const LEN: usize = 1 << 20;
    isolated(&tcp(), || {
        let plugin = start();
        let (mut sender, mut receiver) = Comm::pair(&plugin);
        let (from, to) = (sender.buffer(LEN), receiver.buffer(LEN));
        (0..50).for_each(|seed| transfer(&mut sender, from, &mut receiver, to, seed));
        let (stuck, mut open, mut sent, mut last_move) = (sender.buffer(LEN), Vec::new(), 0, Instant::now());
        sender.write(stuck, &pattern(1, LEN));
        while last_move.elapsed() < Duration::from_millis(200) {
            if let Some(send) = sender.try_send(stuck).unwrap() {
                (sent, last_move) = (sent + 1, Instant::now());
                open.push(send);
            }
            open.retain(|&send| sender.test(send).unwrap().is_none());
        }
        assert!(open.len() > 1);
        (0..300).for_each(|seed| {
            transfer(&mut sender, from.part(0, LONG).tagged(1), &mut receiver, to.tagged(1), seed)
        });
        for _ in 0..sent {
            let request = receiver.receive(&[to]);
            eventually(|| {
                open.retain(|&send| sender.test(send).unwrap().is_none());
                receiver.test(request).unwrap()
            });
            receiver.expect_pattern(to, 1);
        }
    });
}
