//! Only the holder of a handle gets in.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nccl_sys::net::HANDLE_BYTES;
use putlane_core::base::lanes::Reach;
use putlane_core::link::control::{ControlMessage, ListenHandle, Secret};
use putlane_lanes::{Listener, Profile, Runtime};
use putlane_tests::conformance::End;
use putlane_tests::lanes::OnLane;
use putlane_tests::needs::has_descriptors;
use putlane_tests::plugin::{Comm, start, transfer};
use putlane_tests::process::{Setup, count_entries, isolated, limit_descriptors};
use putlane_tests::{on_each_lane, pattern};

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

fn socket_file(id: u64) -> PathBuf {
    PathBuf::from(std::env::var("PUTLANE_DIR").unwrap()).join(format!("putlane-{id:016x}.sock"))
}

/// Calls the listener that this test made.
fn call(listen_handle: &ListenHandle) -> Box<dyn Stream> {
    match listen_handle.local {
        Some(id) => Box::new(UnixStream::connect(socket_file(id)).unwrap()),
        None => Box::new(TcpStream::connect(listen_handle.remote[0].unwrap()).unwrap()),
    }
}

on_each_lane!(strangers_get_nothing_and_do_not_keep_the_peer_out: shm tcp system_ucx);
fn strangers_get_nothing_and_do_not_keep_the_peer_out(lane: OnLane) {
    isolated(&lane.setup, || {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        let listener = plugin.listen(0, &mut handle).unwrap();
        let (listen_handle, open) = (ListenHandle::decode(&handle).unwrap(), count_entries("/proc/self/fd"));
        let request = |secret| {
            ControlMessage::ConnectRequest(secret, Reach::default()).encode(&mut [0; 64]).unwrap().to_vec()
        };
        let openings =
            [vec![], pattern(1, 100), request(listen_handle.secret)[..20].to_vec(), request(Secret([0; 16]))];
        let stranger = |index: usize| {
            let mut stream = call(&listen_handle);
            stream.write_all(&openings[index % 4]).unwrap();
            // SAFETY: the listener is open.
            assert_eq!(unsafe { plugin.accept(listener) }, Ok(None));
            stream
        };
        let strangers: Vec<_> = (0..400).map(stranger).collect();
        assert!(count_entries("/proc/self/fd") <= open + strangers.len() + 64);
        let (mut sender, mut receiver) = Comm::pair_through(&plugin, listener, handle);
        let (from, to) = (sender.buffer(1000), receiver.buffer(1000));
        transfer(&mut sender, from, &mut receiver, to, 1);
        assert!(strangers.into_iter().all(|mut stream| stream.read(&mut [0]).unwrap_or(0) == 0));
    });
}

// A group has up to 1024 members, and any of them may be slow between its call and its connect request.
on_each_lane!(a_crowd_of_1023_real_peers_is_not_taken_for_strangers: shm tcp conda_forge_ucx);
fn a_crowd_of_1023_real_peers_is_not_taken_for_strangers(lane: OnLane) {
    const PEERS: usize = 1023;
    if !has_descriptors() {
        return;
    }
    isolated(&lane.setup, || {
        limit_descriptors(8192);
        let mut listener = Listener::new(&Runtime::start(Profile::default()).unwrap(), 0).unwrap();
        listener.expect(PEERS);
        let listen_handle = listener.listen_handle();
        let silent_caller = |_| {
            let stream = call(&listen_handle);
            assert!(listener.accept().unwrap().is_none());
            stream
        };
        let mut callers: Vec<_> = (0..PEERS).map(silent_caller).collect();
        // Each reply on `ucx` makes a worker, so there it is enough that the oldest callers were kept.
        callers.truncate(if lane.control == "ucx" { 10 } else { PEERS });
        let request = ControlMessage::ConnectRequest(
            listen_handle.secret,
            Reach { ucx: true, tcp: true, ..Reach::default() },
        );
        let request = request.encode(&mut [0; 64]).unwrap().to_vec();
        callers.iter_mut().for_each(|caller| caller.write_all(&request).unwrap());
        // None of them says hello, and that holds up no other.
        assert!(listener.accept().unwrap().is_none());
        for caller in &mut callers {
            let mut answer = [0; 4096];
            let len = caller.read(&mut answer).unwrap();
            let answer = ControlMessage::decode(&answer[..len]);
            assert!(matches!(answer, Ok(ControlMessage::ConnectReply { .. })));
        }
    });
}

#[test]
fn the_only_file_is_a_socket_for_its_owner() {
    isolated(&Setup::default(), || {
        // SAFETY: `umask` takes no pointer.
        unsafe { libc::umask(0) };
        let files = || count_entries(&std::env::var("PUTLANE_DIR").unwrap());
        let (plugin, mut handle, before) = (start(), [0; HANDLE_BYTES], files());
        let listener = plugin.listen(0, &mut handle).unwrap();
        let socket = socket_file(ListenHandle::decode(&handle).unwrap().local.unwrap());
        assert_eq!((socket.metadata().unwrap().mode(), files()), (libc::S_IFSOCK | 0o600, before + 1));
        let _connection = Comm::pair_through(&plugin, listener, handle);
        assert_eq!(files(), before);
    });
}
