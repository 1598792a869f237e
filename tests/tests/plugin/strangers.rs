//! Only the holder of a handle gets in, and what it then writes is checked.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use nccl_sys::REMOTE_ERROR;
use nccl_sys::host::Plugin;
use nccl_sys::net::HANDLE_BYTES;
use putlane_core::base::lanes::Reach;
use putlane_core::link::control::{ControlMessage, Invitation, Secret};
use putlane_core::put::ring::channel::{self, Channel, Wire, join, split};
use putlane_lanes::{Listener, Profile, Runtime};
use putlane_platform::host::{Segment, Side};
use putlane_tests::conformance::{End, Slice};
use putlane_tests::lanes::OnLane;
use putlane_tests::needs::has_descriptors;
use putlane_tests::plugin::{Comm, Memory, start, transfer};
use putlane_tests::process::{Setup, count_entries, isolated, limit_descriptors};
use putlane_tests::{eventually, on_each_lane, pattern};

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

fn socket_file(id: u64) -> PathBuf {
    PathBuf::from(std::env::var("PUTLANE_DIR").unwrap()).join(format!("putlane-{id:016x}.sock"))
}

/// Calls the listener that this test made.
fn call(invitation: &Invitation) -> Box<dyn Stream> {
    match invitation.local {
        Some(id) => Box::new(UnixStream::connect(socket_file(id)).unwrap()),
        None => Box::new(TcpStream::connect(invitation.remote.unwrap()).unwrap()),
    }
}

on_each_lane!(strangers_get_nothing_and_do_not_keep_the_peer_out: shm tcp system_ucx);
fn strangers_get_nothing_and_do_not_keep_the_peer_out(lane: OnLane) {
    isolated(&lane.setup, || {
        let (plugin, mut handle) = (start(), [0; HANDLE_BYTES]);
        let listener = plugin.listen(0, &mut handle).unwrap();
        let (invitation, open) = (Invitation::decode(&handle).unwrap(), count_entries("/proc/self/fd"));
        let knock = |secret| ControlMessage::Knock(secret).encode(&mut [0; 64]).unwrap().to_vec();
        let openings =
            [vec![], pattern(1, 100), knock(invitation.secret)[..20].to_vec(), knock(Secret([0; 16]))];
        let stranger = |index: usize| {
            let mut stream = call(&invitation);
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

// A group has up to 1024 members, and any of them may be slow between its call and its knock.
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
        let invitation = listener.invitation();
        let silent_caller = |_| {
            let stream = call(&invitation);
            assert!(listener.accept().unwrap().is_none());
            stream
        };
        let mut callers: Vec<_> = (0..PEERS).map(silent_caller).collect();
        // Each welcome on `ucx` makes a worker, so there it is enough that the oldest callers were kept.
        callers.truncate(if lane.control == "ucx" { 10 } else { PEERS });
        let knock = ControlMessage::RemoteKnock(
            invitation.secret,
            Reach { ucx: true, tcp: true, ..Reach::default() },
        );
        let knock = knock.encode(&mut [0; 64]).unwrap().to_vec();
        callers.iter_mut().for_each(|caller| caller.write_all(&knock).unwrap());
        // None of them says hello, and that holds up no other.
        assert!(listener.accept().unwrap().is_none());
        for caller in &mut callers {
            let mut answer = [0; 4096];
            let len = caller.read(&mut answer).unwrap();
            let answer = ControlMessage::decode(&answer[..len]);
            assert!(matches!(answer, Ok(ControlMessage::Welcome(..) | ControlMessage::TcpWelcome(..))));
        }
    });
}

#[test]
fn the_only_file_is_a_socket_for_its_owner() {
    isolated(&Setup::default(), || {
        // SAFETY: it touches no memory.
        unsafe { libc::umask(0) };
        let files = || count_entries(&std::env::var("PUTLANE_DIR").unwrap());
        let (plugin, mut handle, before) = (start(), [0; HANDLE_BYTES], files());
        let listener = plugin.listen(0, &mut handle).unwrap();
        let socket = socket_file(Invitation::decode(&handle).unwrap().local.unwrap());
        assert_eq!((socket.metadata().unwrap().mode(), files()), (libc::S_IFSOCK | 0o600, before + 1));
        let _connection = Comm::pair_through(&plugin, listener, handle);
        assert_eq!(files(), before);
    });
}

/// The segment of this process's one connection.
fn segment() -> std::fs::File {
    let mut descriptors = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let is_segment =
        |path: &PathBuf| path.read_link().is_ok_and(|to| to.starts_with("/memfd:putlane (deleted)"));
    std::fs::File::options().read(true).write(true).open(descriptors.find(is_segment).unwrap()).unwrap()
}

#[test]
fn junk_in_the_shared_rings_is_never_taken_for_a_message() {
    isolated(&Setup::default(), || {
        let plugin = start();
        for seed in 0..50 {
            let (mut sender, mut receiver) = Comm::pair(&plugin);
            let (from, to) = (sender.buffer(1000), receiver.buffer(1000));
            transfer(&mut sender, from.part(0, 0), &mut receiver, to, 1);
            let request = receiver.receive(&[to]);
            assert!(segment().set_len(4096).is_err(), "a peer could shrink it, and so cause SIGBUS");
            segment().write_all_at(&pattern(seed, 1 << 20), 0).unwrap();
            assert!([Ok(None), Err(REMOTE_ERROR)].contains(&sender.try_send(from)));
            assert!([Ok(None), Err(REMOTE_ERROR)].contains(&receiver.test(request)));
            drop(sender);
            if seed == 0 {
                assert_eq!(eventually(|| receiver.test(request).transpose()), Err(REMOTE_ERROR));
            }
            receiver.expect_untouched(to);
        }
    });
}

/// The length of the receive that forged records are aimed at.
const LEN: u64 = 100_000;

/// A connection with one receive open, and a second mapping of its rings through which a test plays the peer.
struct Victim<'a> {
    sender: Comm<'a>,
    receiver: Comm<'a>,
    source: Slice,
    /// The receiver's whole buffer, of which the receive has the first half.
    memory: Slice,
    request: usize,
    rings: Segment,
    /// Where the next record of either side belongs. Each message so far took one line in each ring.
    position: u32,
    /// The receiver's progress counter, and the body of the ready record that it has written.
    progress: u32,
    ready: [u64; 5],
}

/// One ring, as the side that writes it sees it.
struct Ring<'a>(&'a [AtomicU64]);

impl Wire for Ring<'_> {
    fn inbox(&self) -> &[AtomicU64] {
        self.0
    }

    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        channel::store(self.0, at, record);
        true
    }
}

impl<'a> Victim<'a> {
    fn new(plugin: &'a Plugin) -> Self {
        let (mut sender, mut receiver) = Comm::pair(plugin);
        // GPU buffers are exported, so the sender writes them at the address that a record states.
        (sender.memory, receiver.memory) = (Memory::Vmm, Memory::Vmm);
        let (source, memory) = (sender.buffer(LEN as usize), receiver.buffer(2 * LEN as usize));
        let rings = Segment::open(segment().into(), 0).unwrap();
        let words = || rings.inbox(Side::Sender).iter().map(|word| word.load(Ordering::Relaxed));
        transfer(&mut sender, source.part(0, 0), &mut receiver, memory, 1);
        let before: Vec<_> = words().collect();
        let request = receiver.receive(&[memory.part(0, LEN as usize)]);
        let at = words().zip(before).position(|(now, before)| now != before).unwrap();
        let record: Vec<_> = words().skip(at).take(7).collect();
        let (position, progress) = (split(record[0]).0, split(record[1]).1);
        let ready = record[2..].try_into().unwrap();
        Self { sender, receiver, source, memory, request, rings, position, progress, ready }
    }

    /// The id of the open receive.
    fn id(&self) -> u32 {
        split(self.ready[0]).0
    }

    /// Writes a record with the right position and checksum into the ring that `reader` polls.
    fn forge(&self, reader: Side, progress: u32, body: &[u64]) {
        assert!(Channel::new(self.position).send(&mut Ring(self.rings.inbox(reader)), progress, body));
    }
}

/// What the error must say, and the body of the record for a victim.
type Forgery = (&'static str, fn(&Victim) -> Vec<u64>);

/// Runs `call` after each forgery on a connection of its own. It must fail for the stated reason, and write nothing.
fn assert_refused(forgeries: &[Forgery], call: impl Fn(&mut Victim, &[u64])) {
    const MARK: &str = "forging a record";
    let report = isolated(&putlane_tests::lanes::cuda(), || {
        let plugin = start();
        for (_, body) in forgeries {
            let mut victim = Victim::new(&plugin);
            victim.sender.write(victim.source, &pattern(1, LEN as usize));
            let body = body(&victim);
            eprintln!("{MARK}");
            call(&mut victim, &body);
            victim.receiver.expect_untouched(victim.memory);
        }
    });
    let logs: Vec<_> = report.text.split(MARK).skip(1).collect();
    assert_eq!(logs.len(), forgeries.len());
    for (log, (reason, _)) in logs.iter().zip(forgeries) {
        assert!(log.contains(reason), "no {reason:?} in:\n{log}");
    }
}

/// A delivery record has the receive and its buffer, the message's length, the piece's, and where the piece is.
#[test]
fn well_formed_deliveries_that_cannot_be_true_are_refused() {
    const LANDED: u64 = 0;
    const STAGED: u64 = 1;
    const MISFIT: &str = "a delivery that does not fit its buffer";
    const NOT_POSTED: &str = "a delivery for a buffer that is not posted";
    let forgeries: [Forgery; 8] = [
        (MISFIT, |victim| vec![join(victim.id(), 0), LEN + 1, LEN + 1, LANDED]),
        (MISFIT, |victim| vec![join(victim.id(), 0), LEN + 1, 64, STAGED]),
        (MISFIT, |victim| vec![join(victim.id(), 0), 64, 65, STAGED]),
        (MISFIT, |victim| vec![join(victim.id(), 0), LEN, u64::MAX, STAGED]),
        (NOT_POSTED, |victim| vec![join(victim.id(), 1), 64, 64, STAGED]),
        (NOT_POSTED, |victim| vec![join(victim.id() + 1, 0), 64, 64, STAGED]),
        ("a malformed delivery record", |victim| vec![join(victim.id(), 0), 64, 64]),
        ("a malformed inline record", |victim| vec![join(victim.id(), u32::MAX), join(1000, 0), 0]),
    ];
    assert_refused(&forgeries, |victim, body| {
        victim.forge(Side::Receiver, victim.id(), body);
        assert_eq!(victim.receiver.test(victim.request), Err(REMOTE_ERROR));
    });
}

/// A ready record has the receive's id, then the tag, address, length and region of each buffer.
#[test]
fn well_formed_ready_records_that_cannot_be_true_are_refused() {
    fn moved(victim: &Victim, by: i64) -> Vec<u64> {
        let [id, tag, address, len, region] = victim.ready;
        assert_ne!(region, 0, "the buffer must be exported, or no put would go to its address");
        vec![id, tag, address.wrapping_add_signed(by), len, region]
    }
    const OUTSIDE: &str = "it posted a buffer outside its region";
    let forgeries: [Forgery; 5] = [
        (OUTSIDE, |victim| moved(victim, -1)),
        (OUTSIDE, |victim| moved(victim, 1 << 30)),
        (OUTSIDE, |victim| moved(victim, i64::MAX)),
        ("a ready record out of sequence", |victim| {
            [&[join(victim.id() + 1, 0)], &victim.ready[1..]].concat()
        }),
        ("a malformed ready record", |victim| victim.ready[..4].into()),
    ];
    assert_refused(&forgeries, |victim, body| {
        victim.forge(Side::Sender, victim.progress, body);
        assert_eq!(eventually(|| victim.sender.try_send(victim.source).transpose()), Err(REMOTE_ERROR));
    });
}

#[test]
fn a_peer_cannot_overstate_a_legacy_buffer() {
    putlane_tests::imports::a_peer_cannot_overstate_a_legacy_buffer(&Setup::default().fake_gpu());
}
