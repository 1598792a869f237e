//! A group of the Rust API between the two sides of a test.

use std::io::{Read, Write};
use std::time::Duration;

use putlane_api::Group;

use crate::process::{Report, Side};

pub const PATIENCE: Duration = Duration::from_secs(60);

/// Gives our bytes to the other side, and fills `theirs`.
pub fn swap(side: &Side, ours: &[u8], theirs: &mut [u8]) {
    (&side.socket).write_all(ours).unwrap();
    (&side.socket).read_exact(theirs).unwrap();
}

pub fn join(side: &Side) -> Group {
    join_with_limit(side, PATIENCE)
}

pub fn join_with_limit(side: &Side, limit: Duration) -> Group {
    let rank = usize::from(side.sends);
    let joined = Group::join(rank, 2, limit, |ours, all| {
        all[rank * ours.len()..][..ours.len()].copy_from_slice(ours);
        swap(side, ours, &mut all[(1 - rank) * ours.len()..][..ours.len()]);
        Ok(())
    });
    joined.unwrap()
}

/// Values of a signal, in which the low half, the high half and both change.
pub const WIDE_SIGNALS: [u64; 6] =
    [0xffff_fff0, 0x1_0000_0005, 0x3_0000_0005, 0x3_ffff_ffff, 0x4_0000_0000, 0xf123_4567_89ab_cdef];

/// The word that `FAKE_CUDA_WATCH` names must have taken the [`WIDE_SIGNALS`] and no other value.
#[track_caller]
pub fn assert_signals_were_whole(report: &Report) {
    let values = report.text.lines().filter_map(|line| line.strip_prefix("the watched word holds "));
    assert_eq!(Vec::from_iter(values.map(|value| value.parse::<u64>().unwrap())), WIDE_SIGNALS);
}
