//! Exported handles, connection handles, greetings and terms: whole, damaged, and from another version.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use putlane_core::Error;
use putlane_core::base::codec::Format;
use putlane_core::base::lanes::{LaneId, Reach};
use putlane_core::base::table::TableKey;
use putlane_core::link::control::{CONTROL, ControlMessage, LISTEN_HANDLE, ListenHandle, PeerInfo, Secret};
use putlane_core::memory::export::{self, MemoryHandle};
use putlane_core::memory::region::RegionKey;
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_core::nccl::terms::{self, Terms};
use putlane_core::nccl::tuning::Steering;

const FORMATS: [Format; 4] = [export::FORMAT, LISTEN_HANDLE, CONTROL, terms::FORMAT];

fn decode(format: &Format, bytes: &[u8]) -> Result<(), Error> {
    match format.magic {
        magic if magic == LISTEN_HANDLE.magic => ListenHandle::decode(bytes).map(drop),
        magic if magic == CONTROL.magic => ControlMessage::decode(bytes).map(drop),
        magic if magic == terms::FORMAT.magic => Terms::decode(bytes).map(drop),
        _ => MemoryHandle::decode(bytes).map(drop),
    }
}

fn sealed(format: &Format, body: &[u8]) -> Vec<u8> {
    format.seal(&mut [0; 1024], |writer| _ = writer.put(body)).unwrap().to_vec()
}

fn handle<'a>(numbers: [u64; 7], keys: &'a [Vec<u8>; 4]) -> MemoryHandle<'a> {
    let kind = if numbers[0].is_multiple_of(2) { MemoryKind::Host } else { MemoryKind::Gpu };
    let span = Span { base: numbers[2], len: numbers[3] };
    let mut handle = MemoryHandle::new(numbers[0], RegionKey::from_bits(numbers[1]), kind, span);
    (handle.allocation, handle.buffer_id) = (Span { base: numbers[4], len: numbers[5] }, numbers[6]);
    LaneId::ALL.iter().zip(keys).for_each(|(&lane, key)| handle.set_key(lane, key));
    handle
}

fn listen_handle() -> ListenHandle {
    ListenHandle::new(Secret([7; 16]), Some(11), "127.0.0.1:258".parse().ok())
}

fn samples() -> [Vec<u8>; 4] {
    let keys = [vec![1, 2], vec![], vec![], vec![3]];
    let hello = ControlMessage::Hello(PeerInfo { name: "a:1", lane_address: &[5] });
    let exported = handle([1, 2, 3, 4, 5, 6, 7], &keys).encode(&mut [0; 256]).unwrap().to_vec();
    let terms = Terms {
        steering: Steering::Off,
        protocols: 0x302,
        ll_buffer: 4,
        simple_buffer: 5,
        send_chunk: 6,
        machine: 7,
    };
    let hello = hello.encode(&mut [0; 256]).unwrap().to_vec();
    [exported, listen_handle().encode().to_vec(), hello, terms.encode().to_vec()]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn handles_come_back_whole(numbers: [u64; 7], keys in [(); 4].map(|()| vec(any::<u8>(), 0..100))) {
        let (exported, mut out) = (handle(numbers, &keys), [0; 1024]);
        assert_eq!(MemoryHandle::decode(exported.encode(&mut out).unwrap()), Ok(exported));
    }

    #[test]
    fn control_messages_come_back_whole(secret: [u8; 16], name in ".{0,30}", bytes in vec(any::<u8>(), 0..300), number: u64) {
        let (side, key) = (PeerInfo { name: &name, lane_address: &bytes }, RegionKey::from_bits(number));
        let messages = [
            ControlMessage::ConnectRequest(Secret(secret), Reach::default()), ControlMessage::Hello(side),
            ControlMessage::ConnectReply { peer: side, reach: Reach::default(), staging_bytes: number as u32 },
            ControlMessage::Failure(&name), ControlMessage::Export(&bytes), ControlMessage::Imported(key), ControlMessage::Revoke(key),
        ];
        for message in messages {
            assert_eq!(ControlMessage::decode(message.encode(&mut [0; 1024]).unwrap()), Ok(message));
        }
    }

    #[test]
    fn junk_in_a_good_envelope_is_parsed_or_called_damaged(kind in 0..12_u8, rest in vec(any::<u8>(), 0..120)) {
        for format in FORMATS {
            let outcome = decode(&format, &sealed(&format, &[&[kind], &rest[..]].concat()));
            assert!([Ok(()), Err(Error::Damaged(format.name))].contains(&outcome), "{outcome:?}");
        }
    }
}

#[test]
fn listen_handles_come_back_whole() {
    for (local, addresses, fitting) in [
        (Some(7), "10.1.2.3:4", 1),
        (None, "10.1.2.3:4 [fd00::1]:5 10.2.0.1:6 10.3.0.1:7 10.4.0.1:8", 3),
        (None, "[fd00::1]:65535 10.1.2.3:4", 1),
        (Some(u64::MAX), "[fd00::1]:1", 1),
        (Some(u64::MAX), "", 0),
    ] {
        let addresses = addresses.split_whitespace().map(|address| address.parse().unwrap());
        let listen_handle = ListenHandle::new(Secret([7; 16]), local, addresses);
        let encrypted = ListenHandle { encrypts: true, ..listen_handle };
        assert_eq!(ListenHandle::decode(&encrypted.encode()), Ok(encrypted));
        assert_eq!(listen_handle.remote.iter().flatten().count(), fitting);
        assert_eq!(ListenHandle::decode(&listen_handle.encode()), Ok(listen_handle));
    }
}

#[test]
fn every_cut_and_every_flipped_bit_is_refused() {
    for (format, good) in FORMATS.iter().zip(samples()) {
        assert_eq!(decode(format, &good), Ok(()));
        for bit in 0..good.len() * 8 {
            let mut bad = good.clone();
            bad[bit / 8] ^= 1 << (bit % 8);
            assert!(decode(format, &bad).is_err() && decode(format, &good[..bit / 8]).is_err());
        }
    }
}

#[test]
fn another_version_is_refused_by_name() {
    for format in FORMATS {
        let newer = sealed(&Format { version: 9, ..format }, &[0; 100]);
        let expected = format!(
            "the peer's {} has version 9, and this putlane speaks version {}",
            format.name, format.version
        );
        assert_eq!(decode(&format, &newer).unwrap_err().to_string(), expected);
    }
}

/// Peers exchange these. A change here needs a new version number.
#[test]
fn the_current_versions_have_these_bytes() {
    let hex = samples().map(|bytes| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>());
    let expected = [
        "504c6d6802002000010201030405060702010200000103003d8cf930153a946b",
        "504c636806003a000707070707070707070707070707070708000000000000007f00000102010000000000000000\
         00000000d256fb7a02d99d84",
        "504c6772060017000203613a3101050897ccfec0928e30",
        "504c6e740500330001020304000000000000000500000000000000060000000000000007000000000000004efc07918a\
         8286b9",
    ];
    assert_eq!(hex, expected);
}
