//! The receiver on `tcp`, with a test that plays the sender and may write anything.

use std::io::{Read, Write};
use std::net::TcpStream;

use nccl_sys::host::Plugin;
use nccl_sys::net::HANDLE_BYTES;
use nccl_sys::{INVALID_USAGE, REMOTE_ERROR};
use putlane_core::base::lanes::Reach;
use putlane_core::link::control::{ControlMessage, ListenHandle, PeerInfo, Secret};
use putlane_core::put::stream::{Frame, Header, Question, SHORT, SocketSet, StreamBlock};
use putlane_tests::conformance::{End, Slice};
use putlane_tests::lanes::tcp;
use putlane_tests::plugin::{Comm, start};
use putlane_tests::process::isolated;
use putlane_tests::{eventually, pattern};

/// The length of the open receive. It is too long to be LL's, so the kernel writes straight into it.
const LEN: u32 = 2 << 20;

/// A receiver with one receive open, and the other end of its control socket.
struct Victim<'a> {
    receiver: Comm<'a>,
    /// Its whole buffer, of which the receive has the start.
    memory: Slice,
    request: usize,
    control_socket: TcpStream,
    /// What admitted the control socket.
    secret: Secret,
}

fn say(mut socket: &TcpStream, message: ControlMessage) {
    socket.write_all(message.encode(&mut [0; 256]).unwrap()).unwrap();
}

impl<'a> Victim<'a> {
    fn new(plugin: &'a Plugin, len: u32) -> Self {
        let mut handle = [0; HANDLE_BYTES];
        let listener = plugin.listen(0, &mut handle).unwrap();
        let ListenHandle { secret, remote, .. } = ListenHandle::decode(&handle).unwrap();
        let mut control_socket = TcpStream::connect(remote[0].unwrap()).unwrap();
        control_socket.set_nodelay(true).unwrap();
        say(&control_socket, ControlMessage::ConnectRequest(secret, Reach { tcp: true, ..Reach::default() }));
        say(&control_socket, ControlMessage::Hello(PeerInfo { name: "a test", lane_address: &[] }));
        // SAFETY: the listener is open.
        let raw = eventually(|| unsafe { plugin.accept(listener) }.unwrap());
        let mut reply = [0; 1024];
        let reply_len = control_socket.read(&mut reply).unwrap();
        assert!(matches!(
            ControlMessage::decode(&reply[..reply_len]),
            Ok(ControlMessage::ConnectReply { reach: Reach { tcp: true, .. }, .. })
        ));
        let mut receiver = Comm::new(plugin, raw, false, None);
        let memory = receiver.buffer(2 * LEN as usize);
        let request = receiver.receive(&[memory.part(0, len as usize)]);
        Self { receiver, memory, request, control_socket, secret }
    }

    fn write(&mut self, bytes: &[u8]) {
        self.control_socket.write_all(bytes).unwrap();
    }

    /// Drives the receiver until the socket has something to read, or has ended. The receive must stay open.
    fn await_answer(&mut self, socket: &TcpStream) {
        socket.set_nonblocking(true).unwrap();
        eventually(|| {
            assert_eq!(self.receiver.test(self.request), Ok(None));
            let is_waiting = |cause: std::io::Error| cause.kind() == std::io::ErrorKind::WouldBlock;
            (!socket.peek(&mut [0]).is_err_and(is_waiting)).then_some(())
        });
        socket.set_nonblocking(false).unwrap();
    }

    fn ask_for_data_socket(&mut self) -> ListenHandle {
        self.write(&Frame::Ask(Question { wants_ready: false, data_sockets: 1 }).encode());
        let Frame::Offer { listen_handle, .. } = self.next_frame() else { panic!("no offer") };
        listen_handle
    }

    fn next_frame(&mut self) -> Frame {
        self.await_answer(&self.control_socket.try_clone().unwrap());
        let mut bytes = Vec::new();
        loop {
            bytes.push(0);
            self.control_socket.read_exact(bytes.last_chunk_mut::<1>().unwrap()).unwrap();
            if let Some((frame, _)) = Frame::decode(&bytes).unwrap() {
                return frame;
            }
        }
    }
}

fn call(offer: ListenHandle, secret: Secret) -> TcpStream {
    let socket = TcpStream::connect(offer.remote[0].unwrap()).unwrap();
    say(&socket, ControlMessage::ConnectRequest(secret, Reach::default()));
    socket
}

fn message(total: u32, len: u32, data_sockets: u8) -> Frame {
    Frame::Message(
        Header { total: total.into(), ..Header::default() },
        StreamBlock { len, data_sockets: SocketSet(data_sockets) },
    )
}

fn with(mut frame: Frame, change: impl FnOnce(&mut Header)) -> Frame {
    if let Frame::Message(header, _) = &mut frame {
        change(header);
    }
    frame
}

#[test]
fn frames_that_cannot_be_true_are_refused_and_write_nothing() {
    const MISFIT: &str = "a block that does not fit its message";
    let for_another_tag = |header: &mut Header| (header.tag, header.is_early) = (1, true);
    let bytes = |frame: Frame| frame.encode().to_vec();
    let forgeries = [
        ("is larger than", INVALID_USAGE, bytes(message(LEN + 1, 64, 0))),
        (MISFIT, REMOTE_ERROR, bytes(message(64, 65, 0))),
        (MISFIT, REMOTE_ERROR, bytes(message(64, 0, 0))),
        (MISFIT, REMOTE_ERROR, bytes(message(LEN, (1 << 20) + 1, 0))),
        ("a data socket has ended", REMOTE_ERROR, bytes(message(LEN, 64, 1))),
        ("not posted", REMOTE_ERROR, bytes(with(message(64, 64, 0), |header| header.tag = 1))),
        ("too long", REMOTE_ERROR, bytes(with(message(SHORT + 1, SHORT + 1, 0), for_another_tag))),
        ("without credit", REMOTE_ERROR, bytes(with(message(0, 0, 0), for_another_tag)).repeat(257)),
        ("out of place", REMOTE_ERROR, bytes(Frame::More(StreamBlock { len: 64, ..StreamBlock::default() }))),
        ("out of place", REMOTE_ERROR, bytes(Frame::Credit { absorbed: 0, freed: 0, is_answer: false })),
        ("no known kind", REMOTE_ERROR, vec![0xFF; 20]),
    ];
    const MARK: &str = "forging a frame";
    let report = isolated(&tcp(), || {
        let plugin = start();
        for (_, status, bytes) in &forgeries {
            let mut victim = Victim::new(&plugin, LEN);
            eprintln!("{MARK}");
            victim.write(&[bytes, &pattern(1, 1000)[..]].concat());
            assert_eq!(eventually(|| victim.receiver.test(victim.request).transpose()), Err(*status));
            victim.receiver.expect_untouched(victim.memory);
        }
    });
    let logs: Vec<_> = report.text.split(MARK).skip(1).collect();
    assert_eq!(logs.len(), forgeries.len());
    for (log, (reason, ..)) in logs.iter().zip(forgeries) {
        assert!(log.contains(reason), "no {reason:?} in:\n{log}");
    }
}

#[test]
fn no_word_of_an_ll_buffer_is_written_before_all_of_it_has_come() {
    isolated(&tcp(), || {
        let (plugin, payload) = (start(), pattern(1, 4096));
        let mut victim = Victim::new(&plugin, 4096);
        // The frame comes in parts too.
        for part in [&message(4096, 4096, 0).encode(), &payload[..4093]].concat().chunks(13) {
            victim.write(part);
            assert_eq!(victim.receiver.test(victim.request), Ok(None));
            victim.receiver.expect_untouched(victim.memory.part(0, 4096));
        }
        victim.write(&payload[4093..]);
        assert_eq!(victim.receiver.wait(victim.request), [4096]);
        victim.receiver.expect_pattern(victim.memory.part(0, 4096), 1);
    });
}

#[test]
fn a_data_socket_is_admitted_only_by_the_secret_that_came_on_the_control_socket() {
    isolated(&tcp(), || {
        let plugin = start();
        let mut victim = Victim::new(&plugin, LEN);
        let listen_handle = victim.ask_for_data_socket();
        assert_ne!(listen_handle.secret, victim.secret);
        let mut stranger = call(listen_handle, Secret([0; 16]));
        victim.await_answer(&stranger);
        assert_eq!(stranger.read(&mut [0]).unwrap_or(0), 0);
        let mut data_socket = call(listen_handle, listen_handle.secret);
        victim.await_answer(&data_socket);
        assert_eq!(data_socket.read(&mut [0; 2]).unwrap(), 1);
        // What a data socket carries beyond its block stays in the socket.
        victim.write(&message(1000, 1000, 1).encode());
        data_socket
            .write_all(&[1000u32.to_le_bytes().into(), pattern(1, 1000), pattern(2, 1000)].concat())
            .unwrap();
        assert_eq!(victim.receiver.wait(victim.request), [1000]);
        victim.receiver.expect_pattern(victim.memory.part(0, 1000), 1);
        victim.receiver.expect_untouched(victim.memory.part(1000, LEN as usize));
    });
}

#[test]
fn a_piece_that_cannot_be_true_is_refused_and_writes_nothing_beyond_its_block() {
    let report = isolated(&tcp(), || {
        let plugin = start();
        for stated_len in [0u32, 1001, u32::MAX, 500] {
            let mut victim = Victim::new(&plugin, LEN);
            let offer = victim.ask_for_data_socket();
            let mut data_socket = call(offer, offer.secret);
            victim.await_answer(&data_socket);
            victim.write(&message(1000, 1000, 1).encode());
            data_socket.write_all(&[stated_len.to_le_bytes().into(), pattern(2, 2000)].concat()).unwrap();
            assert_eq!(eventually(|| victim.receiver.test(victim.request).transpose()), Err(REMOTE_ERROR));
            victim.receiver.expect_untouched(victim.memory.part(1000, LEN as usize));
        }
    });
    report.assert_says("a piece of an impossible length");
    report.assert_says("a compressed piece that cannot be decoded");
}
