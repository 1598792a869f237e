//! The bytes of each format's body. Peers exchange these, so a change needs a new version.
//!
//! The envelope around a body is pinned in `envelopes`.

use putlane_core::Error;
use putlane_core::base::codec::Format;
use putlane_core::base::lanes::Reach;
use putlane_core::base::sync::AtomicU64;
use putlane_core::base::table::TableKey;
use putlane_core::link::control::{
    CONTROL, ControlMessage, Label, ListenHandle, MeshMessage, PeerInfo, PullProbe, Secret,
};
use putlane_core::memory::region::RegionKey;
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_core::nccl::collectives::{STANDING, Standing};
use putlane_core::put::ring::channel::{Channel, Wire};
use putlane_core::put::ring::packet::Entry;
use putlane_core::put::ring::rdma::address::{self, RailAddress, RdmaAddress};
use putlane_core::put::ring::{
    Destination, PostedBuffer, PutState, ReceiveLane, Receiver, RingTerms, Route, SendLane, Sender, Transport,
};
use putlane_core::put::stream::{Frame, Header, Matching, Question, SocketSet, StreamBlock};
use putlane_core::ucc::handle::{self, HandleContents, Wrapped};

pub const LISTEN_HANDLE: ListenHandle =
    ListenHandle { secret: Secret([7; 16]), local: Some(11), remote: [None; 3], encrypts: false };

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// `header` is the magic and the version. In `body`, spaces mean nothing and `#n` is the 64-bit number n.
#[track_caller]
pub fn assert_sealed(format: &Format, sealed: &[u8], header: &str, body: &str) {
    let field = |word: &str| {
        word.strip_prefix('#')
            .map_or(word.into(), |number| hex(&number.parse::<u64>().unwrap().to_le_bytes()))
    };
    let len = format.stated_len(sealed).unwrap();
    assert_eq!(&sealed[..6], header.as_bytes());
    assert_eq!(hex(&sealed[8..len - 8]), body.split_whitespace().map(field).collect::<String>());
}

#[test]
fn control_messages() {
    let (peer, region) = (PeerInfo { name: "a:1", lane_address: &[5] }, RegionKey::from_bits(3));
    let on_tcp = Reach { tcp: true, ..Reach::default() };
    let on_rdma = Reach {
        ucx: true,
        rdma: true,
        tcp: false,
        shares_workers: true,
        traffic_class: Some(96),
        coding_threads: 8,
    };
    for (message, body) in [
        (
            ControlMessage::ConnectRequest(Secret([7; 16]), on_rdma),
            "00 07070707070707070707070707070707 01 01 00 01 0160 08",
        ),
        (
            ControlMessage::ConnectReply { peer, reach: on_tcp, staging_bytes: 258 },
            "01 03613a31 0105 00 00 01 00 00 00 8202",
        ),
        (ControlMessage::Hello(peer), "02 03613a31 0105"),
        (ControlMessage::Failure("no"), "03 026e6f"),
        (ControlMessage::Export(&[9]), "04 0109"),
        (ControlMessage::Imported(region), "05 03"),
        (ControlMessage::Revoke(region), "06 03"),
        (ControlMessage::Mesh(MeshMessage::Rank(1)), "07 00 01"),
        (ControlMessage::Mesh(MeshMessage::Declined { label: 1, posted: 2 }), "07 01 01 02"),
        (ControlMessage::Mesh(MeshMessage::Unmapped { mapping: 1, posted: 2 }), "07 02 01 02"),
        (ControlMessage::Group(&[9]), "08 0109"),
        (ControlMessage::Pulls(PullProbe { process: 1, address: 2, value: 3 }), "09 01 02 03"),
        (ControlMessage::StagingWanted, "0a"),
        (ControlMessage::Staging(4, &[9]), "0b 04 0109"),
        (ControlMessage::Greeting(Label([7; 16]), &[9]), "0c 07070707070707070707070707070707 0109"),
    ] {
        let sealed = message.encode(&mut [0; 128]).unwrap().to_vec();
        assert_sealed(&CONTROL, &sealed, "PLgr\x06\0", body);
        assert_eq!(ControlMessage::decode(&sealed), Ok(message));
    }
}

#[test]
fn an_rdma_address() {
    let rail = |worker, ordinal| RailAddress { worker, ordinal, packed: &[5] };
    let ours = RdmaAddress { mailbox: 9, rails: [rail(1, 2), rail(3, 4)].into_iter().collect() };
    let sealed = ours.encode(&mut [0; 128]).unwrap().to_vec();
    assert_sealed(&address::FORMAT, &sealed, "PLra\x02\0", "09 02 01 02 0105 03 04 0105");
    assert_eq!(RdmaAddress::decode(&sealed), Ok(ours));
    let without_rails = RdmaAddress { mailbox: 9, rails: Default::default() };
    assert!(RdmaAddress::decode(without_rails.encode(&mut [0; 128]).unwrap()).is_err());
}

#[test]
fn a_ucc_handle() {
    let mapping = HandleContents { id: 1, span: Span { base: 2, len: 3 }, offloaded: true };
    let sealed = Wrapped { mapping, lifeline: LISTEN_HANDLE.encode(), native: &[9] }
        .encode(&mut [0; 128])
        .unwrap()
        .to_vec();
    assert_sealed(
        &handle::FORMAT,
        &sealed,
        "PLuh\x01\0",
        &format!("#1 #2 #3 01 {} 0100 09", hex(&LISTEN_HANDLE.encode())),
    );
}

#[test]
fn the_entries_of_a_packet() {
    let entries = [Entry::Record(7, &[0; 8]), Entry::Payload(258, &[0; 3]), Entry::Question, Entry::Answer];
    let expected = [
        "000000000700000008000000",
        "010000000201000003000000",
        "020000000000000000000000",
        "030000000000000000000000",
    ];
    assert_eq!(entries.map(|entry| hex(&entry.header())), expected);
}

#[test]
fn the_frames_of_a_control_socket() {
    let block = StreamBlock { len: 2, data_sockets: SocketSet(3) };
    let header = Header { tag: -1, total: 4, order: Matching::Next, is_early: false };
    let early = Header { is_early: true, ..Header::default() };
    let offer = format!("06000200 00000000 00000000 0000000000000000 {}", hex(&LISTEN_HANDLE.encode()));
    for (frame, expected) in [
        (Frame::Message(header, block), "01010300 02000000 ffffffff 0400000000000000"),
        (Frame::Message(early, block), "01020300 02000000 00000000 0000000000000000"),
        (Frame::More(block), "02000300 02000000 00000000 0000000000000000"),
        (
            Frame::Ask(Question { wants_ready: true, data_sockets: 2 }),
            "03010200 00000000 00000000 0000000000000000",
        ),
        (Frame::Ready { receive: 1, tag: 2, len: 3 }, "04000000 01000000 02000000 0300000000000000"),
        (
            Frame::Credit { absorbed: 1, freed: 2, is_answer: true },
            "05010000 01000000 02000000 0000000000000000",
        ),
        (Frame::Offer { data_socket: 2, listen_handle: LISTEN_HANDLE }, &offer),
    ] {
        let bytes = frame.encode();
        assert_eq!(hex(&bytes), expected.replace(' ', ""));
        assert_eq!(Frame::decode(&bytes), Ok(Some((frame, bytes.len()))));
        assert_eq!(Frame::decode(&bytes[..bytes.len() - 1]), Ok(None));
    }
}

/// One end of a ring, which notes the records that it writes.
struct Tap<'a> {
    inbox: &'a [AtomicU64],
    outbox: &'a [AtomicU64],
    route: Route<()>,
    records: Vec<Vec<u64>>,
}

impl Wire for Tap<'_> {
    fn inbox(&self) -> &[AtomicU64] {
        self.inbox
    }

    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        putlane_core::put::ring::channel::store(self.outbox, at, record);
        self.records.push(record.to_vec());
        true
    }
}

impl Transport for Tap<'_> {
    type Error = Error;
    type Ticket = ();

    fn flush(&mut self) -> Result<bool, Error> {
        Ok(true)
    }
}

impl SendLane for Tap<'_> {
    type Source = ();
    type Place = ();

    fn route(&mut self, _: &(), _: &PostedBuffer, _: u64) -> Result<Option<Route<()>>, Error> {
        Ok(Some(self.route))
    }

    fn start(&mut self, _: &(), _: u64, _: u64, _: Destination<()>) -> Result<Option<()>, Error> {
        Ok(Some(()))
    }

    fn poll(&mut self, _: &mut ()) -> Result<PutState, Error> {
        Ok(PutState::Done)
    }
}

impl ReceiveLane for Tap<'_> {
    type Sink = ();

    fn start(&mut self, _: u32, _: u32, _: &(), _: u64) -> Result<Option<()>, Error> {
        Ok(Some(()))
    }

    fn poll(&mut self, _: &mut ()) -> Result<bool, Error> {
        Ok(true)
    }

    fn fill(&mut self, _: &(), _: &[u8]) -> Result<(), Error> {
        unreachable!("no record is read")
    }

    fn pull(&mut self, _: &(), _: u64, _: u64, _: u64) -> Result<u64, Error> {
        unreachable!("no record is read")
    }
}

#[test]
fn the_records_of_the_put_protocol() {
    let rings = [(); 2].map(|()| [(); 256].map(|()| AtomicU64::new(u64::MAX)));
    let tap = |side: usize| Tap {
        inbox: &rings[side],
        outbox: &rings[1 - side],
        route: Route::Direct(()),
        records: Vec::new(),
    };
    let mut bare = tap(0);
    assert!(Channel::new(5).send(&mut bare, 6, &[7]));
    assert_eq!(bare.records, [[0x1_0000_0005, 0x6_0000_0005, 7, 14_632_674_471_567_013_884]]);

    let (terms, mut ours, mut theirs) = (RingTerms { staging_bytes: 4096, first_id: 64 }, tap(0), tap(1));
    let (mut sender, mut receiver) = (Sender::<Tap, 4, 4>::new(terms), Receiver::<Tap, 4>::new(terms));
    let target = PostedBuffer { tag: 3, span: Span { base: 4, len: 50 }, kind: MemoryKind::Gpu, region: 6 };
    assert_eq!(sender.send_inline(&mut ours, b"ab", 3), Ok(Some(64)));
    for route in [None, Some(Route::Direct(())), Some(Route::Staged { piece: 64 }), Some(Route::Pulled(77))] {
        receiver.post(&mut theirs, &[((), target)], route.is_none()).unwrap();
        if let Some(route) = route {
            ours.route = route;
            sender.send(&mut ours, (), 9, 3).unwrap().unwrap();
        }
    }
    let bodies = |tap: &Tap| -> Vec<Vec<u64>> {
        tap.records.iter().map(|record| record[2..record.len() - 1].to_vec()).collect()
    };
    assert_eq!(
        bodies(&theirs)[..2],
        [[0x1_0000_0040, 0x1_0000_0003, 4, 50, 6], [65, 0x1_0000_0003, 4, 50, 6]]
    );
    let inline = [0xffff_ffff_0000_0040, 0x3_0000_0002, 0x6261];
    assert_eq!(bodies(&ours), [&inline[..], &[65, 9, 9, 0], &[66, 9, 9, 1], &[67, 9, 9, 77]]);
}

#[test]
fn a_ranks_terms_for_collectives() {
    let standing = Standing {
        process: 1,
        nccl_host: 2,
        gpu: 3,
        has_mps: true,
        seen: [(4, true)].into_iter().collect(),
        has_shm: true,
        setting: Some(false),
        has_one_queue: true,
        release: 22809,
        ..Standing::default()
    };
    let mut out = [0; 64];
    let sealed = STANDING.encode(&standing, &mut out).unwrap();
    assert_sealed(&STANDING, sealed, "PLcs\x02\0", "01 02 03 01 010401 00 01 00 00 0100 00 01 99b201");
}
