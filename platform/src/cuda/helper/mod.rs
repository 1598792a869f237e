//! The helper process: an [`Engine`](super::Engine) that shares no lock with the application.
//!
//! Mappings are requested over a socket. Copies are ordered through a record channel, whose progress counter
//! says how many have finished. The helper sleeps on the socket when idle, and ends when its parent does.

mod client;
mod server;

pub(crate) use client::Helper;
use putlane_core::channel::{self, Wire};
use putlane_core::codec::Format;
use putlane_core::sync::AtomicU64;
pub use server::serve;

use super::{Direction, GpuCopy};
use crate::host::{Segment, Side};

const FORMAT: Format = Format { name: "message of putlane-helper", magic: *b"PLhp", version: 1 };

// The first byte of a message.
const START: u8 = 0;
const ATTACH: u8 = 1;
const DETACH: u8 = 2;
const WAKE: u8 = 3;
const ATTACHED: u8 = 4;
const REFUSED: u8 = 5;

/// The segment's flag while the helper sleeps.
const ASLEEP: u64 = 1;

struct Orders {
    segment: Segment,
    side: Side,
}

impl Wire for Orders {
    fn inbox(&self) -> &[AtomicU64] {
        self.segment.inbox(self.side)
    }

    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        channel::store(self.segment.inbox(self.side.other()), at, record);
        true
    }
}

fn encode(copy: GpuCopy) -> [u64; 4] {
    [copy.to, copy.from, copy.len, copy.direction as u64]
}

fn decode(order: &[u64]) -> Option<GpuCopy> {
    let &[to, from, len, direction] = order else { return None };
    let direction =
        [Direction::In, Direction::Out, Direction::Across].into_iter().find(|&d| d as u64 == direction)?;
    Some(GpuCopy { to, from, len, direction })
}
