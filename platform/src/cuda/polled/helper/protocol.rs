//! What the library and its helper say to each other. Both come from one installation.

use putlane_core::base::codec::Format;
use putlane_core::base::sync::AtomicU64;
use putlane_core::group::rma::{Effect, Update};
use putlane_core::memory::import_cache::{AllocationId, MappingKey};
use putlane_core::put::ring::channel::{self, Wire};
use serde::{Deserialize, Serialize};

use crate::cuda::memory::allocation::Mapped;
use crate::cuda::{Direction, GpuCopy};
use crate::host::{Segment, Side};

pub const FORMAT: Format = Format { name: "message of putlane-helper", magic: *b"PLhp", version: 4 };

/// What the library says on the socket.
#[derive(Serialize, Deserialize)]
pub enum HelperRequest<'a> {
    /// It comes first, with the segment of orders.
    Start,
    /// It comes with the memory's descriptor, if that has one, and gets an [`AttachReply`].
    Attach {
        origin: AllocationId,
        len: u64,
        key: &'a [u8],
    },
    Detach(MappingKey),
    /// There are orders in the segment.
    Wake,
}

/// The mapping, or why there is none.
pub type AttachReply<'a> = Result<Mapped, &'a str>;

/// The segment's flag while the helper sleeps.
pub const ASLEEP: u64 = 1;

pub struct OrderRing {
    pub segment: Segment,
    pub side: Side,
}

impl Wire for OrderRing {
    fn inbox(&self) -> &[AtomicU64] {
        self.segment.inbox(self.side)
    }

    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        channel::store(self.segment.inbox(self.side.other()), at, record);
        true
    }
}

/// One piece of work for the helper.
#[derive(Clone, Copy)]
pub enum HelperOrder {
    Copy(GpuCopy),
    Update(Update),
}

/// It stands where a copy has its direction.
const UPDATE: u64 = 3;

pub fn encode(order: HelperOrder) -> [u64; 4] {
    match order {
        HelperOrder::Copy(copy) => [copy.to, copy.from, copy.len, copy.direction as u64],
        HelperOrder::Update(Update { word, value, effect }) => {
            [word, value, (effect == Effect::Store).into(), UPDATE]
        }
    }
}

pub fn decode(order: &[u64]) -> Option<HelperOrder> {
    let &[to, from, len, direction] = order else { return None };
    if direction == UPDATE {
        let effect = if len == 0 { Effect::Add } else { Effect::Store };
        return Some(HelperOrder::Update(Update { word: to, value: from, effect }));
    }
    let direction =
        [Direction::In, Direction::Out, Direction::Across].into_iter().find(|&d| d as u64 == direction)?;
    Some(HelperOrder::Copy(GpuCopy { to, from, len, direction }))
}

#[cfg(test)]
mod tests {
    use putlane_core::base::table::TableKey;

    use super::*;

    #[test]
    fn this_version_has_these_words_and_tags() {
        let copy = GpuCopy { to: 1, from: 2, len: 3, direction: Direction::Across };
        assert_eq!(
            (FORMAT.version, FORMAT.magic, encode(HelperOrder::Copy(copy))),
            (4, *b"PLhp", [1, 2, 3, 2])
        );
        assert_eq!(
            encode(HelperOrder::Update(Update { word: 8, value: 5, effect: Effect::Store })),
            [8, 5, 1, 3]
        );
        let body = |request| {
            let sealed = FORMAT.encode(&request, &mut [0; 64]).unwrap().to_vec();
            sealed[8..sealed.len() - 8].to_vec()
        };
        let attach = HelperRequest::Attach {
            origin: AllocationId { owner: 5, base: 6, buffer_id: 7 },
            len: 8,
            key: &[9],
        };
        let requests = [
            HelperRequest::Start,
            attach,
            HelperRequest::Detach(MappingKey::from_bits(4)),
            HelperRequest::Wake,
        ];
        assert_eq!(requests.map(body), [&[0][..], &[1, 5, 6, 7, 8, 1, 9], &[2, 4], &[3]]);
    }
}
