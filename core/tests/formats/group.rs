//! The bytes of what the members of a group say to each other. A change needs a new version.

use std::ops::Range;

use putlane_core::Error;
use putlane_core::base::codec::Format;
use putlane_core::base::table::TableKey;
use putlane_core::base::time::{Duration, Instant};
use putlane_core::group::rma::{
    BATCH_BYTES, BufferKey, CLOSE_AFTER, GpuWrite, PAUSE_AFTER, Payload, PeerRelay, Put, RelayRx, RelayTx,
    RelayedPut, Signal,
};
use putlane_core::group::{
    CONTACT, CollectiveOp, Contact, GroupMessage, MEMBER_INFO, MESSAGE, MemberInfo, Vote, WindowPart,
};
use putlane_core::memory::region::{MemoryKind, RegionKey, Span};
use putlane_core::ucc::bootstrap::RankInfo;

use crate::pinned::{LISTEN_HANDLE, assert_sealed, hex};

#[test]
fn group_messages() {
    let vote = |op| GroupMessage::Vote(Vote { op, detail: 9 });
    for (message, body) in [
        (vote(CollectiveOp::Barrier), "00 00 09"),
        (vote(CollectiveOp::Register(None)), "00 0100 09"),
        (
            vote(CollectiveOp::Register(Some(WindowPart { size: 300, kind: MemoryKind::Host }))),
            "00 0101 ac02 00 09",
        ),
        (
            vote(CollectiveOp::Register(Some(WindowPart { size: 300, kind: MemoryKind::Gpu }))),
            "00 0101 ac02 01 09",
        ),
        (vote(CollectiveOp::Routed), "00 02 09"),
        (vote(CollectiveOp::Deregister(7)), "00 03 07 09"),
        (GroupMessage::ImportRequest(RegionKey::from_bits(3)), "01 03"),
        (GroupMessage::Reply, "03"),
        (GroupMessage::Wake, "04"),
        (GroupMessage::Farewell(6), "05 06"),
        (GroupMessage::DrainRequest, "02"),
    ] {
        let sealed = message.encode(&mut [0; GroupMessage::BYTES]).unwrap().to_vec();
        assert_sealed(&MESSAGE, &sealed, "PLgp\x06\0", body);
        assert_eq!(GroupMessage::decode(&sealed), Ok(message));
    }
}

#[test]
fn what_ranks_first_gather() {
    let listen_handle = hex(&LISTEN_HANDLE.encode());
    let contact = Contact { id: 3, listen_handle: LISTEN_HANDLE };
    let member: [u8; 256] = MemberInfo { rank: 1, ranks: 2, contact: Some(contact) }.encode();
    assert_sealed(&MEMBER_INFO, &member, "PLgc\x06\0", &format!("#1 #2 #3 {listen_handle}"));
    let contact: [u8; 128] = contact.encode();
    assert_sealed(&CONTACT, &contact, "PLgh\x06\0", &format!("#3 {listen_handle}"));
    let rank: [u8; 62] = RankInfo { listen_handle: Some(LISTEN_HANDLE), spare_descriptors: 5 }.encode();
    assert_eq!(hex(&rank), listen_handle + "05000000");
}

#[test]
fn a_member_of_version_one_is_refused_by_name() {
    let old = Format { version: 1, ..MEMBER_INFO }
        .seal(&mut [0; 256], |body| _ = body.u64(0).u64(1).u64(3))
        .unwrap()
        .to_vec();
    let refusal = MemberInfo::decode(&old, 0, 1).unwrap_err().to_string();
    assert_eq!(refusal, "the peer's group member's address has version 1, and this putlane speaks version 6");
}

/// A link that notes the batches that it sends, and on which nothing arrives.
struct BatchTap {
    batches: [Vec<u8>; 2],
    sent: Vec<Vec<u8>>,
}

impl RelayTx for BatchTap {
    type Error = Error;

    fn batch(&mut self, index: usize) -> &mut [u8] {
        &mut self.batches[index]
    }

    fn is_loadable(&self, source: BufferKey) -> bool {
        source.to_bits() == 2
    }

    fn load(&mut self, _: BufferKey) -> Result<Option<u32>, Error> {
        Ok(Some(0))
    }

    fn finish_load(&mut self, _: u32, index: usize, part: Range<usize>) -> Result<bool, Error> {
        self.batches[index][part].copy_from_slice(&55u64.to_le_bytes());
        Ok(true)
    }

    fn send_batch(&mut self, index: usize, len: usize) -> Result<Option<u32>, Error> {
        self.sent.push(self.batches[index][..len].to_vec());
        Ok(Some(0))
    }

    fn send(&mut self, _: BufferKey) -> Result<Option<u32>, Error> {
        Ok(Some(0))
    }

    fn is_sent(&mut self, _: u32) -> Result<bool, Error> {
        Ok(true)
    }

    fn release(&mut self, _: BufferKey) {}

    fn reply_from(&mut self, _: RegionKey, _: Span) -> Result<Option<BufferKey>, Error> {
        unreachable!("nothing arrives")
    }
}

impl RelayRx for BatchTap {
    type Error = Error;

    fn receive_batch(&mut self) -> Result<Option<u32>, Error> {
        Ok(None)
    }

    fn batch(&self) -> &[u8] {
        &[]
    }

    fn receive(&mut self, _: RegionKey, _: Span) -> Result<Option<u32>, Error> {
        Ok(None)
    }

    fn received(&mut self, _: u32) -> Result<Option<u64>, Error> {
        Ok(None)
    }

    fn write(&self, _: RegionKey, _: u64, _: &[u8]) -> Result<(), Error> {
        unreachable!("nothing arrives")
    }

    fn write_on_gpu(&mut self, _: RegionKey, _: u64, _: Range<usize>) -> Result<Option<GpuWrite>, Error> {
        unreachable!("nothing arrives")
    }

    fn is_written(&mut self, _: u32) -> Result<bool, Error> {
        unreachable!("nothing arrives")
    }

    fn signal(&self, _: RegionKey, _: Signal) -> Result<(), Error> {
        unreachable!("nothing arrives")
    }

    fn add(&mut self, _: RegionKey, _: Signal) -> Result<Option<u32>, Error> {
        unreachable!("nothing arrives")
    }

    fn store_on_gpu(&mut self, _: RegionKey, _: Signal) -> Result<Option<u32>, Error> {
        unreachable!("nothing arrives")
    }

    fn is_added(&mut self, _: RegionKey, _: u32) -> Result<bool, Error> {
        unreachable!("nothing arrives")
    }

    fn receive_reply(&mut self, _: BufferKey) -> Result<Option<u32>, Error> {
        unreachable!("nothing arrives")
    }

    fn release_destination(&mut self, _: BufferKey) {
        unreachable!("nothing arrives")
    }
}

#[test]
fn the_commands_of_a_batch() {
    let mut link = BatchTap { batches: [(); 2].map(|()| vec![0; BATCH_BYTES]), sent: Vec::new() };
    let (mut relay, put) =
        (PeerRelay::default(), Put { offset: 16, len: 8, signal: Some(Signal { offset: 8, value: 99 }) });
    let (value, [sent, loaded]) =
        (77u64.to_le_bytes(), [1, 2].map(|key| Payload::Buffer(BufferKey::from_bits(key))));
    for (kind, payload) in
        [(MemoryKind::Host, Payload::Copied(&value)), (MemoryKind::Gpu, sent), (MemoryKind::Gpu, loaded)]
    {
        let put = RelayedPut { region: RegionKey::from_bits(9), kind, put, addition: None };
        assert!(relay.outbox.push(&mut link, &put, payload).is_some());
    }
    let mark = relay.outbox.mark();
    relay.outbox.answer(33);
    relay.outbox.note_landed(mark).unwrap();
    for silence in [Duration::ZERO, PAUSE_AFTER, CLOSE_AFTER] {
        relay.progress(&mut link, Instant::default() + silence, |_| ()).unwrap();
    }
    let words = |bytes: &Vec<u8>| bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
    let sent: Vec<Vec<u64>> = link.sent.iter().map(words).collect();
    let batch = [
        &[1, 9, 16, 8, 77][..],
        &[3, 9, 8, 99],
        &[2, 9, 16, 8],
        &[4, 9, 8, 99],
        &[11, 9, 16, 8, 55],
        &[4, 9, 8, 99],
        &[5, 0, 0, 0],
        &[6, 0, 0, 33],
    ];
    assert_eq!(sent, [batch.concat(), vec![7, 0, 0, 0], vec![7, 0, 0, 1]]);
}
