//! Compression and encryption on `tcp`, as somebody on the path sees them.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::FromRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nccl_sys::INVALID_USAGE;
use nccl_sys::host::{Outcome, Plugin};
use nccl_sys::net::HANDLE_BYTES;
use putlane_core::link::control::ListenHandle;
use putlane_tests::conformance::{End, UNTOUCHED};
use putlane_tests::lanes::{compressed, tcp};
use putlane_tests::machines::{Machines, received_on};
use putlane_tests::needs::has_namespaces;
use putlane_tests::plugin::Memory::Host;
use putlane_tests::plugin::{Comm, start, transfer};
use putlane_tests::process::{Report, Setup, count_entries, isolated, two_sided};
use putlane_tests::{eventually, pattern};

/// The seeds of a pattern that shrinks, and of one that cannot.
const SHRINKS: usize = 1;
const NOISE: usize = 2;
const LONG: usize = 1 << 20;

/// Sends long messages from one process to another.
fn stream(sender: &Setup, receiver: &Setup, seed: usize, then: impl FnOnce(bool)) -> Report {
    two_sided(sender, receiver, |side| {
        let plugin = start();
        let mut comm = Comm::open(&plugin, &side, Host);
        let buffer = comm.buffer(LONG);
        for _ in 0..40 {
            if side.sends {
                comm.send_pattern(buffer, seed)
            } else {
                comm.receive_pattern(buffer, LONG, seed)
            }
        }
        then(side.sends);
    })
}

#[test]
fn messages_are_compressed_only_if_both_sides_allow_it() {
    let [on, off] = [" On", "0"].map(|value| tcp().set("PUTLANE_COMPRESS", value));
    let report = stream(&on, &tcp(), SHRINKS, drop);
    report.assert_says("sends on lane tcp, compressed\n");
    assert!((1.1..1.2).contains(&report.compression()), "{}", report.text);
    for report in [stream(&on, &off, SHRINKS, drop), stream(&off, &on, SHRINKS, drop)] {
        report.assert_says("sends on lane tcp\n");
        assert_eq!(report.compression(), 1.0);
    }
}

#[test]
fn noise_goes_raw() {
    assert_eq!(stream(&compressed(tcp()), &tcp(), NOISE, drop).compression(), 1.0);
}

#[test]
fn a_slow_wire_is_noticed_and_carries_fewer_bytes() {
    let layout = "direct eth0 10.1.0 && a link set eth0 gso_max_size 16000
        tc -n a qdisc add dev eth0 root tbf rate 200mbit burst 18000 limit 16m";
    let Some(machines) = Machines::new(layout) else { return };
    let report = stream(&machines.on("a"), &machines.on("b"), SHRINKS, |sends| {
        assert!(sends || received_on("eth0") < 38 * LONG as u64);
    });
    report.assert_says("sends on lane tcp, compressed while the wire is the limit\n");
    assert!(report.compression() > 1.1, "{}", report.text);
}

#[test]
fn both_sides_encrypt_if_either_asks() {
    let [on, off] = ["on", "off"].map(|value| Setup::default().set("PUTLANE_ENCRYPT", value));
    let [on, off] = [on, off].map(|setup| setup.set("PUTLANE_LANES", "ucx,tcp"));
    for (sender, receiver) in [(&on, &off), (&off, &on)] {
        stream(sender, receiver, NOISE, drop).assert_says(", encrypted\n");
    }
}

#[test]
fn on_one_machine_the_handshake_leads_to_shared_memory() {
    let [on, off] = ["on", "off"].map(|value| Setup::default().set("PUTLANE_ENCRYPT", value));
    stream(&off, &on, NOISE, drop).assert_says("sends on lane shm\n");
}

#[test]
fn encryption_never_takes_ucx() {
    let report = isolated(&Setup::default().set("PUTLANE_LANES", "ucx").set("PUTLANE_ENCRYPT", "on"), || {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        plugin.listen(0, &mut handle).unwrap();
        assert_eq!(eventually(|| plugin.connect(0, &mut handle).transpose()), Err(INVALID_USAGE));
    });
    report.assert_says("only lane tcp can do");
}

/// What has passed a relay: from the caller, and to it.
type Capture = Arc<Mutex<[Vec<u8>; 2]>>;

/// Stands between one caller and a listener, and flips a bit of the byte at an offset in one direction. It takes no second
/// call.
fn relay(listener: SocketAddr, flipped: Option<(usize, usize)>) -> (SocketAddr, Capture) {
    let (entrance, capture) = (TcpListener::bind("127.0.0.1:0").unwrap(), Capture::default());
    let result = (entrance.local_addr().unwrap(), capture.clone());
    std::thread::spawn(move || {
        let sockets = [entrance.accept().unwrap().0, TcpStream::connect(listener).unwrap()];
        drop(entrance);
        let forward = |direction: usize| {
            let ((mut from, mut to), mut bytes) = ((&sockets[direction], &sockets[1 - direction]), [0; 4096]);
            while let Ok(len @ 1..) = from.read(&mut bytes) {
                let passed = &mut capture.lock().unwrap()[direction];
                if let Some((_, at)) = flipped.filter(|&(way, _)| way == direction)
                    && let Some(byte) = bytes[..len].get_mut(at.wrapping_sub(passed.len()))
                {
                    *byte ^= 1 << (at % 8);
                }
                passed.extend(&bytes[..len]);
                let _ = to.write_all(&bytes[..len]);
            }
            let _ = to.shutdown(Shutdown::Both);
        };
        std::thread::scope(|scope| [0, 1].map(|direction| _ = scope.spawn(move || forward(direction))));
    });
    result
}

/// Connects through a relay and sends a short message, or returns the first error of either end.
fn send_through_relay(plugin: &Plugin, flipped: Option<(usize, usize)>) -> Outcome<[Vec<u8>; 2]> {
    let mut handle = [0; HANDLE_BYTES];
    let listener = plugin.listen(0, &mut handle).unwrap();
    let mut listen_handle = ListenHandle::decode(&handle).unwrap();
    let (address, capture) = relay(listen_handle.remote[0].unwrap(), flipped);
    listen_handle.remote[0] = Some(address);
    handle[..ListenHandle::BYTES].copy_from_slice(&listen_handle.encode());
    let mut ends = [None, None];
    let connected = eventually(|| {
        let polled = [true, false].into_iter().zip(&mut ends).filter(|(_, end)| end.is_none()).try_for_each(
            |(sends, end)| {
                // SAFETY: the listener is open.
                let accept = || unsafe { plugin.accept(listener) };
                let raw = if sends { plugin.connect(0, &mut handle) } else { accept() };
                raw.map(|raw| *end = raw.map(|raw| Comm::new(plugin, raw, sends, None)))
            },
        );
        (polled.is_err() || ends.iter().all(Option::is_some)).then_some(polled)
    });
    // SAFETY: it is open, and not used again.
    unsafe { plugin.close_listen(listener) }.unwrap();
    connected?;
    let [mut sender, mut receiver] = ends.map(Option::unwrap);
    let (from, to) = (sender.buffer(100), receiver.buffer(100));
    sender.write(from, &pattern(NOISE as u64, 100));
    let (receive, _) = (receiver.receive(&[to]), sender.send(from));
    let outcome = eventually(|| receiver.test(receive).transpose());
    let expected = if outcome.is_ok() { pattern(NOISE as u64, 100) } else { vec![UNTOUCHED; 100] };
    assert_eq!(receiver.read(to), expected);
    outcome.map(|_| capture.lock().unwrap().clone())
}

#[test]
fn a_flipped_bit_anywhere_is_an_error_and_writes_nothing() {
    let setup = tcp().set("PUTLANE_ENCRYPT", "on").set("NCCL_SOCKET_RETRY_CNT", "0");
    let report = isolated(&setup, || {
        let plugin = start();
        for (direction, passed) in send_through_relay(&plugin, None).unwrap().iter().enumerate() {
            assert!(passed.len() > 100);
            for at in 0..passed.len() {
                assert!(send_through_relay(&plugin, Some((direction, at))).is_err(), "{direction}, {at}");
            }
        }
    });
    report.assert_says("encrypted bytes were altered on their way");
}

/// Every packet on this network namespace's loopback while `body` runs.
fn capture(body: impl FnOnce()) -> Vec<u8> {
    let protocol = (libc::ETH_P_ALL as u16).to_be().into();
    // SAFETY: the call takes no pointer, and the new descriptor has no other owner.
    let mut socket =
        unsafe { UdpSocket::from_raw_fd(libc::socket(libc::AF_PACKET, libc::SOCK_DGRAM, protocol)) };
    socket.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
    let is_running = AtomicBool::new(true);
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let (socket, mut packet, mut packets) = (&mut socket, vec![0; 1 << 17], Vec::new());
            loop {
                match socket.recv(&mut packet) {
                    Ok(len) => packets.extend(&packet[..len]),
                    Err(_) if is_running.load(Relaxed) => {}
                    Err(_) => return packets,
                }
            }
        });
        body();
        is_running.store(false, Relaxed);
        reader.join().unwrap()
    })
}

/// Whether a capture shows the secret, the machine's name, a short message, and a long one.
fn in_clear(setup: Setup, expected: bool) {
    if !has_namespaces() {
        return;
    }
    isolated(&setup.own_network(), || {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        let listener = plugin.listen(0, &mut handle).unwrap();
        let packets = capture(|| {
            let (mut sender, mut receiver) = Comm::pair_through(&plugin, listener, handle);
            let (from, to) = (sender.buffer(LONG), receiver.buffer(LONG));
            let descriptors = count_entries("/proc/self/fd");
            transfer(&mut sender, from.part(0, 1000), &mut receiver, to, 4);
            for _ in 0..10 {
                // The pauses let the capture keep up, and the data sockets open.
                std::thread::sleep(Duration::from_millis(20));
                transfer(&mut sender, from.part(0, 70_000), &mut receiver, to, 6);
            }
            assert!(count_entries("/proc/self/fd") > descriptors + 4);
            transfer(&mut sender, from.part(0, 70_000), &mut receiver, to, 8);
        });
        let secret = ListenHandle::decode(&handle).unwrap().secret.0.to_vec();
        let name = format!("{}:{}", putlane_platform::os::host_name(), std::process::id()).into_bytes();
        let shown = [secret, name, pattern(4, 16), pattern(8, 16)]
            .map(|bytes| packets.windows(bytes.len()).any(|window| window == bytes));
        assert!(packets.len() > 70_000);
        assert_eq!(shown, [expected; 4]);
    });
}

#[test]
fn a_capture_shows_no_secret_and_no_payload() {
    in_clear(tcp().set("PUTLANE_ENCRYPT", "on"), false);
}

#[test]
fn without_encryption_the_same_capture_shows_them() {
    in_clear(tcp(), true);
}
