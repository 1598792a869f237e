//! A member's memory, with what a put into it needs besides.

use putlane_core::group::rma::{MAX_COPIED, Put, longest_in_batch};
use putlane_core::memory::region::MemoryKind;

use super::group::BlockingGroup;
use crate::group::doorbell::Doorbell;
use crate::group::member_memory::MemberMemory;
use crate::runtime::stats::Tally;

/// One rank's part of a window, or an imported map.
pub struct Target {
    pub memory: MemberMemory,
    pub(super) doorbell: Option<Doorbell>,
    /// Counts the puts that pass no connection.
    tally: Option<Tally>,
}

impl Target {
    pub(super) fn new(group: &BlockingGroup, memory: MemberMemory) -> Self {
        let (ours, stats) = (group.member.rank, &group.member.runtime.stats);
        let counts = memory.rank != ours && memory.address.is_some() && stats.is_wanted();
        let tally = counts.then(|| Tally::between(stats, ours, memory.rank));
        Self { doorbell: group.doorbells_to_ring[memory.rank].clone(), memory, tally }
    }

    /// Whether such a put is a copy by the CPU that is over in a moment.
    #[inline]
    pub fn takes_at_once(&self, put: &Put) -> bool {
        self.memory.kind == MemoryKind::Host && self.memory.address.is_some() && put.len <= MAX_COPIED
    }

    /// Whether such a put has read its source by the time that its call returns.
    #[inline]
    pub fn reads_at_once(&self, put: &Put) -> bool {
        let MemberMemory { kind, address, lane, .. } = self.memory;
        put.len == 0
            || (kind == MemoryKind::Host && (address.is_some() || put.len <= longest_in_batch(lane, kind)))
    }

    #[inline]
    pub(super) fn count(&self, len: u64) {
        if let Some(tally) = &self.tally {
            tally.count_put(self.memory.lane, len);
        }
    }
}
