//! A group of the Rust API between the two sides of a test.

use std::io::{Read, Write};
use std::time::Duration;

use putlane_api::Group;

use crate::process::Side;

pub const PATIENCE: Duration = Duration::from_secs(60);

/// Gives our bytes to the other side, and fills `theirs`.
pub fn swap(side: &Side, ours: &[u8], theirs: &mut [u8]) {
    (&side.socket).write_all(ours).unwrap();
    (&side.socket).read_exact(theirs).unwrap();
}

pub fn join(side: &Side) -> Group {
    let rank = usize::from(side.sends);
    let joined = Group::join(rank, 2, PATIENCE, |ours, all| {
        all[rank * ours.len()..][..ours.len()].copy_from_slice(ours);
        swap(side, ours, &mut all[(1 - rank) * ours.len()..][..ours.len()]);
        Ok(())
    });
    joined.unwrap()
}
