//! A member's memory, and the best way into it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use putlane_core::gpu_pair::Rules;
use putlane_core::lanes::LaneId;
use putlane_core::region::MemoryKind;
use putlane_core::rma::SIGNAL_BYTES;
use putlane_core::route::{mapped_lane, may_map, staged_lane};
use putlane_core::table::Key;
use putlane_platform::cuda::{Attachment, pair};
use putlane_platform::{Error, ErrorKind, Result, log};

use super::doorbell::Doorbell;
use super::gpu;
use super::member::Group;
use crate::memory::{Import, Region};
use crate::stats::Tally;

/// What keeps the memory at a target's address.
enum Hold {
    Own { _region: Arc<Region> },
    Host { _import: Arc<Import> },
    Gpu { _attachment: Attachment },
}

/// One rank's part of a window, or an imported map.
pub struct Target {
    pub(super) rank: usize,
    pub(super) size: u64,
    pub(super) lane: LaneId,
    pub(super) address: Option<u64>,
    pub(super) kind: MemoryKind,
    pub(super) region: Key,
    /// Whether it starts on a multiple of 8, here and in its owner. A map need not, and then takes no signal.
    pub(super) is_aligned: bool,
    pub(super) is_revoked: Arc<AtomicBool>,
    pub(super) doorbell: Option<Doorbell>,
    /// Counts the puts that pass no connection.
    tally: Option<Tally>,
    _hold: Option<Hold>,
}

impl Target {
    /// Its owner.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Where it lives.
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// The lane that puts take.
    pub fn lane(&self) -> LaneId {
        self.lane
    }

    /// Where this process maps it. Without that, puts are relayed.
    pub fn address(&self) -> Option<u64> {
        self.address
    }

    #[inline]
    pub(super) fn count(&self, len: u64) {
        if let Some(tally) = &self.tally {
            tally.count_put(self.lane, len);
        }
    }
}

impl Group {
    /// The way to one of our own regions.
    pub(super) fn own_target(&self, region: &Arc<Region>) -> Target {
        Target {
            rank: self.rank,
            size: region.span().len,
            lane: mapped_lane(region.kind()),
            address: Some(region.span().base),
            kind: region.kind(),
            region: region.id,
            is_aligned: region.span().base.is_multiple_of(SIGNAL_BYTES),
            is_revoked: region.is_revoked.clone(),
            doorbell: self.ranks[self.rank].doorbell.clone(),
            tally: None,
            _hold: Some(Hold::Own { _region: region.clone() }),
        }
    }

    /// The way to a member's part of a window that it has not exported, and that is like `ours` in all else.
    pub(super) fn relayed_target(&self, rank: usize, region: Key, ours: &Arc<Region>) -> Target {
        let (control, kind) = (self.ranks[rank].control, ours.kind());
        let refusal = may_map(control, self.runtime.settings.lanes, kind)
            .err()
            .unwrap_or("its memory is not shareable");
        let lane = staged_lane(control, kind, kind);
        log::info(format_args!("putting to rank {rank} on lane {}, relayed: {refusal}", lane.name()));
        Target { rank, lane, address: None, region, doorbell: None, _hold: None, ..self.own_target(ours) }
    }

    /// The way to a region that a member has exported, which is mapped if that is possible.
    pub(super) fn imported_target(&self, rank: usize, import: &Arc<Import>) -> Target {
        let (kind, mapped) = (import.kind, self.map_import(rank, import));
        let lane = if mapped.is_ok() {
            mapped_lane(kind)
        } else {
            staged_lane(self.ranks[rank].control, kind, kind)
        };
        let reason = mapped.as_ref().err().map(|reason| format!(", relayed: {reason}")).unwrap_or_default();
        log::info(format_args!("putting to rank {rank} on lane {}{reason}", lane.name()));
        let (address, hold) = mapped.ok().unzip();
        Target {
            rank,
            size: import.span.len,
            lane,
            address,
            kind,
            region: import.region,
            is_aligned: (import.span.base | address.unwrap_or(0)).is_multiple_of(SIGNAL_BYTES),
            is_revoked: import.is_revoked.clone(),
            doorbell: self.ranks[rank].doorbell.clone(),
            tally: (address.is_some() && self.runtime.stats.is_wanted()).then(|| self.tally_for(rank)),
            _hold: hold,
        }
    }

    fn tally_for(&self, rank: usize) -> Tally {
        let tally = Tally::new(&self.runtime.stats);
        tally.name_peer(&format!("rank-{rank}"));
        tally.name_ranks(self.rank, Some(rank));
        tally
    }

    /// The region's address here. An error says why puts must be relayed.
    fn map_import(&self, rank: usize, import: &Arc<Import>) -> Result<(u64, Hold)> {
        may_map(self.ranks[rank].control, self.runtime.settings.lanes, import.kind)
            .map_err(Error::argument)?;
        let offset = import.allocation.offset_of(import.span);
        let offset = offset.map_err(|_| Error::argument("its memory lies in several allocations"))?;
        if import.kind == MemoryKind::Host {
            let base = import.host_address().map_err(Error::clone)?;
            return Ok((base + offset, Hold::Host { _import: import.clone() }));
        }
        let lacking = || Error::new(ErrorKind::Cuda, "this thread has no CUDA context");
        let gpu = self.gpu_in(|| gpu::current_context().ok_or_else(lacking))?;
        let mut attachment = import.attach(&gpu.imports)?;
        let base = attachment.wait()?;
        let rules = Rules { limit: self.runtime.resources.gpu_limit(), avoids_turns: false };
        pair::admit(&gpu.context, &attachment, rules)?;
        Ok((base + offset, Hold::Gpu { _attachment: attachment }))
    }
}
