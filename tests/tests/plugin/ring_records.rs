//! Both ends on one machine, with a test that plays the peer and may write anything into the rings.

use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use nccl_sys::REMOTE_ERROR;
use nccl_sys::host::Plugin;
use putlane_core::put::ring::channel::{self, Channel, Wire, join, split};
use putlane_platform::host::{Segment, Side};
use putlane_tests::conformance::{End, Slice};
use putlane_tests::plugin::{Comm, Memory, start, transfer};
use putlane_tests::process::{Setup, isolated};
use putlane_tests::{eventually, pattern};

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
