//! What must hold for any input to each parser. libFuzzer and tests/tests/source/fuzz.rs both run these.

mod compress;
mod frames;
mod puts;
mod records;

use putlane_core::base::codec::Format;
use putlane_core::base::filter;
use putlane_core::base::values;
use putlane_core::group::{GroupMessage, MEMBER_INFO, MESSAGE, MemberInfo};
use putlane_core::link::control::{CONTROL, ControlMessage, LISTEN_HANDLE, ListenHandle};
use putlane_core::memory::export::{self, MemoryHandle};
use putlane_core::nccl::protocols;
use putlane_core::nccl::terms::{self, Terms};
use putlane_core::put::ring::packet::{self, Entry};
use putlane_core::put::ring::rdma::address::{self, RdmaAddress};
use putlane_core::ucc::handle::{self as ucc, Wrapped};

pub type Target = fn(&[u8]);

pub const ALL: [(&str, Target); 10] = [
    ("handles", handles),
    ("greeting", greeting),
    ("records", records::from_a_lying_peer),
    ("packets", packets),
    ("frames", frames::from_a_lying_peer),
    ("settings", settings),
    ("group", group),
    ("puts", puts::from_any_origin),
    ("decode", compress::from_a_lying_peer),
    ("compress", compress::round_trip),
];

/// The input as it is, and in a good envelope, which takes it past the checksum.
fn both_ways(format: &Format, input: &[u8], check: impl Fn(&[u8], &mut [u8])) {
    let (mut sealed, mut out) = (vec![0; input.len() + 64], vec![0; input.len() + 128]);
    check(input, &mut out);
    if let Ok(sealed) = format.seal(&mut sealed, |body| _ = body.put(input)) {
        check(sealed, &mut out);
    }
}

/// Whatever is accepted means the same after it has been written again.
macro_rules! survives_rewriting {
    ($type:ident, $format:expr, $input:expr) => {
        both_ways(&$format, $input, |bytes, out| {
            if let Ok(parsed) = $type::decode(bytes) {
                assert_eq!($type::decode(parsed.encode(out).unwrap()), Ok(parsed));
            }
        })
    };
}

fn handles(input: &[u8]) {
    survives_rewriting!(MemoryHandle, export::FORMAT, input);
    survives_rewriting!(Wrapped, ucc::FORMAT, input);
}

fn greeting(input: &[u8]) {
    survives_rewriting!(ControlMessage, CONTROL, input);
    survives_rewriting!(RdmaAddress, address::FORMAT, input);
    both_ways(&LISTEN_HANDLE, input, |bytes, _| {
        if let Ok(parsed) = ListenHandle::decode(bytes) {
            assert_eq!(ListenHandle::decode(&parsed.encode()), Ok(parsed));
        }
    });
    both_ways(&terms::FORMAT, input, |bytes, _| {
        if let Ok(parsed) = Terms::decode(bytes) {
            assert_eq!(parsed.check(&parsed.encode()), Ok(()));
        }
    });
}

fn group(input: &[u8]) {
    survives_rewriting!(GroupMessage, MESSAGE, input);
    both_ways(&MEMBER_INFO, &[&[0; 8], &1u64.to_le_bytes(), input].concat(), |bytes, _| {
        if let Ok(parsed) = MemberInfo::decode(bytes, 0, 1) {
            assert_eq!(MemberInfo::decode(&parsed.encode(), 0, 1), Ok(parsed));
        }
    });
}

fn packets(input: &[u8]) {
    let (mut rewritten, numbered) = (vec![0; 4], [&[0; 4], input].concat());
    let parsed = packet::read(&numbered, 0, |entry: Entry| {
        rewritten.extend(entry.header().iter().chain(entry.bytes()));
        Ok::<_, putlane_core::Error>(())
    });
    assert!(if parsed.is_ok() { rewritten == numbered } else { numbered.starts_with(&rewritten) });
}

fn settings(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let read = |text: &str| {
        let numbers = (values::number(text), values::size(text), values::seconds(text), values::ports(text));
        let ll = (protocols::ll128(text), protocols::carried(text), protocols::longest_ll_message(text));
        (values::switch(text), values::lanes(text), numbers, ll)
    };
    assert_eq!(read(&text), read(&format!(" {}\r\n", text.to_ascii_uppercase())));
    let selects = |list: &str| filter::selects(list, "mlx5_0", Some(1));
    assert_eq!(selects(&text), selects(&format!(" {text} ")));
}
