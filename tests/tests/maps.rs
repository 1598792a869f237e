//! Maps through the Rust interface, which unlike the C API can put a signal into one.

use std::io::{Read, Write};
use std::time::Duration;

use putlane_core::region::Span;
use putlane_core::window::{Put, Signal};
use putlane_lanes::Runtime;
use putlane_lanes::window::{Group, HANDLE_BYTES, Import, Map};
use putlane_platform::ErrorKind;
use putlane_platform::host::shareable;
use putlane_tests::process::{Setup, Side, two_sided};

/// Gives our bytes to the other side, and fills `theirs`.
fn swap(side: &Side, ours: &[u8], theirs: &mut [u8]) {
    (&side.socket).write_all(ours).unwrap();
    (&side.socket).read_exact(theirs).unwrap();
}

#[test]
fn a_signal_needs_an_aligned_map_and_its_refusal_changes_nothing() {
    two_sided(&Setup::default(), &Setup::default(), |side| {
        let rank = usize::from(side.sends);
        let allgather = |ours: &[u8], all: &mut [u8]| {
            all[rank * ours.len()..][..ours.len()].copy_from_slice(ours);
            swap(&side, ours, &mut all[(1 - rank) * ours.len()..][..ours.len()]);
            Ok(())
        };
        let group = Group::join(Runtime::new(0), (rank, 2), Duration::from_secs(60), allgather).unwrap();
        let mut private = [0u64; 4];
        // The peer maps the first kind of memory, and relays its puts into the second.
        for memory in [shareable::allocate(32).unwrap().cast::<u64>(), private.as_mut_ptr()] {
            for (shift, expected, word) in [(4, Err(ErrorKind::Argument), 0), (0, Ok(true), 7)] {
                // SAFETY: the memory outlives the map, and the barriers keep the peer's put away from our read.
                unsafe {
                    let map = Map::new(&group, Span { base: memory as u64 + shift, len: 24 }).unwrap();
                    let mut handle = [0; HANDLE_BYTES];
                    swap(&side, &map.export().unwrap(), &mut handle);
                    let import = Import::new(&group, &handle).unwrap().unwrap();
                    let put = Put { offset: 0, len: 0, signal: Some(Signal { offset: 8, value: 7 }) };
                    assert_eq!(group.put(&import.target, put, 0, None).map_err(|error| error.kind), expected);
                    group.barrier().unwrap();
                    assert_eq!(memory.cast::<[u64; 4]>().read(), [0, word, 0, 0]);
                    group.barrier().unwrap();
                }
            }
        }
        group.close(false);
    });
}
