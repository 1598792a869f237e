//! Peers that die, stop or are cut off, and copies that fail.

mod cut_links;
mod deaths;
mod gpu_faults;
mod stops;

use std::io::{Read, Write};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nccl_sys::host::Outcome;
use nccl_sys::{REMOTE_ERROR, Status};
use putlane_tests::conformance::{End, Slice};
use putlane_tests::eventually;
use putlane_tests::lanes::OnLane;
use putlane_tests::plugin::Comm;
use putlane_tests::process::Side;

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

/// Returns this side's request once a long message has begun.
fn begin_long_message(comm: &mut Comm, side: &Side) -> (usize, Slice) {
    let buffer = comm.buffer(LONG);
    let request = if side.sends {
        // Equal bytes would be compressed until the sockets took them all.
        comm.write(buffer, &putlane_tests::pattern(1, LONG));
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
