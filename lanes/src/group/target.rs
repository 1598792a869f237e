//! A member's memory, and the best way into it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::LaneId;
use putlane_core::base::table::Key;
use putlane_core::gpu::gpu_pair::Rules;
use putlane_core::group::rma::{Put, SIGNAL_BYTES};
use putlane_core::memory::region::MemoryKind;
use putlane_core::put::ring::route::{mapped_lane, may_map, staged_lane};
use putlane_platform::cuda::{Attachment, SharedCopier, finish_unmaps, pair};
use putlane_platform::{Error, ErrorKind, Result, log};

use super::doorbell::Doorbell;
use super::member::{Group, Mode};
use crate::memory::{Import, Region};
use crate::runtime::stats::Tally;
use putlane_platform::cuda::ordered;

/// What keeps the memory at a target's address.
enum Hold {
    Own { _region: Arc<Region> },
    Host { _import: Arc<Import> },
    Gpu { _attachment: Attachment },
}

/// Dropped after targets of this kind, it waits for their unmaps. Those may be made in the caller's context, which the
/// caller may end next.
pub(super) struct Unmapped(pub MemoryKind);

impl Drop for Unmapped {
    fn drop(&mut self) {
        if self.0 == MemoryKind::Gpu {
            finish_unmaps();
        }
    }
}

/// A peer's region, mapped.
struct Mapped {
    address: u64,
    copier: Option<SharedCopier>,
    has_atomics: bool,
    hold: Hold,
}

/// One rank's part of a window, or an imported map.
pub struct Target {
    pub(super) rank: usize,
    pub(super) size: u64,
    pub(super) lane: LaneId,
    pub(super) address: Option<u64>,
    /// Ours that has GPU memory at that address. `None` if it is the CPU or the caller's context that does.
    pub(super) copier: Option<SharedCopier>,
    /// Whether our additions at that address are atomic with all others.
    pub(super) adds_directly: bool,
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

    /// Whether a put, or a get of the same offsets, can be made.
    #[inline]
    pub(super) fn check(&self, put: &Put) -> Result<()> {
        put.check(self.size)?;
        if put.signal.is_some() && !self.is_aligned {
            return Err(Error::argument("a signal needs a target whose address is a multiple of 8"));
        }
        if self.is_revoked.load(Relaxed) { Err(CoreError::Stale("target's memory").into()) } else { Ok(()) }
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
        let (span, kind) = (region.span(), region.kind());
        let mut target = Target {
            rank: self.rank,
            size: span.len,
            lane: mapped_lane(kind),
            address: Some(span.base),
            copier: None,
            adds_directly: true,
            kind,
            region: region.id,
            is_aligned: span.base.is_multiple_of(SIGNAL_BYTES),
            is_revoked: region.is_revoked.clone(),
            doorbell: self.ranks[self.rank].doorbell.clone(),
            tally: None,
            _hold: Some(Hold::Own { _region: region.clone() }),
        };
        if self.mode == Mode::Queues && kind == MemoryKind::Gpu {
            let resources = &self.runtime.resources;
            let direct =
                region.gpu_access().filter(|access| !resources.gpu_rules(&access.context).avoids_turns);
            let (copier, address) = direct.map(|access| access.resolve(span)).unzip();
            (target.address, target.copier) = (address, copier.cloned());
            if address.is_none() {
                target.lane = staged_lane(self.ranks[self.rank].control, kind, kind);
            }
        }
        target
    }

    /// The way to a member's part of a window that it has not exported. It ends with our own part.
    pub(super) fn relayed_target(
        &self,
        rank: usize,
        (region, size, kind): (Key, u64, MemoryKind),
        ours: &Arc<Region>,
    ) -> Target {
        let control = self.ranks[rank].control;
        let refusal = may_map(control, self.runtime.settings.lanes, kind)
            .err()
            .unwrap_or("its memory is not shareable");
        let lane = staged_lane(control, kind, kind);
        log::info(format_args!("putting to rank {rank} on lane {}, relayed: {refusal}", lane.name()));
        Target {
            rank,
            size,
            lane,
            address: None,
            copier: None,
            adds_directly: false,
            kind,
            region,
            doorbell: None,
            _hold: None,
            ..self.own_target(ours)
        }
    }

    /// The way to a region that a member has exported, which is mapped if that is possible. `ours` is our part of the
    /// same window.
    pub(super) fn imported_target(&self, rank: usize, import: &Arc<Import>, ours: Option<&Region>) -> Target {
        let (kind, mapped) = (import.kind, self.map_import(rank, import, ours));
        let lane = if mapped.is_ok() {
            mapped_lane(kind)
        } else {
            staged_lane(self.ranks[rank].control, kind, kind)
        };
        let reason = mapped.as_ref().err().map(|reason| format!(", relayed: {reason}")).unwrap_or_default();
        log::info(format_args!("putting to rank {rank} on lane {}{reason}", lane.name()));
        let mut mapped = mapped.ok();
        let address = mapped.as_ref().map(|mapped| mapped.address);
        let counts = address.is_some() && self.mode == Mode::Calls && self.runtime.stats.is_wanted();
        Target {
            rank,
            size: import.span.len,
            lane,
            address,
            copier: mapped.as_mut().and_then(|mapped| mapped.copier.take()),
            adds_directly: mapped.as_ref().is_some_and(|mapped| mapped.has_atomics),
            kind,
            region: import.region,
            is_aligned: (import.span.base | address.unwrap_or(0)).is_multiple_of(SIGNAL_BYTES),
            is_revoked: import.is_revoked.clone(),
            doorbell: self.ranks[rank].doorbell.clone(),
            tally: counts.then(|| Tally::between(&self.runtime.stats, self.rank, rank)),
            _hold: mapped.map(|mapped| mapped.hold),
        }
    }

    /// An error says why puts must be relayed.
    fn map_import(&self, rank: usize, import: &Arc<Import>, ours: Option<&Region>) -> Result<Mapped> {
        may_map(self.ranks[rank].control, self.runtime.settings.lanes, import.kind)
            .map_err(Error::argument)?;
        let offset = import.allocation.offset_of(import.span);
        let offset = offset.map_err(|_| Error::argument("its memory lies in several allocations"))?;
        if import.kind == MemoryKind::Host {
            let (base, hold) =
                (import.host_address().map_err(Error::clone)?, Hold::Host { _import: import.clone() });
            return Ok(Mapped { address: base + offset, copier: None, has_atomics: true, hold });
        }
        let resources = &self.runtime.resources;
        let (copier, context, rules) = if self.mode == Mode::Calls {
            let lacking = || Error::new(ErrorKind::Cuda, "this thread has no CUDA context");
            let gpu = self.gpu_in(|| ordered::current_context().ok_or_else(lacking))?;
            (&gpu.imports, &gpu.context, Rules { limit: resources.gpu_limit(), avoids_turns: false })
        } else {
            let access = ours.and_then(|ours| ours.gpu_access().zip(Some(ours.span())));
            let (access, span) = access.ok_or_else(|| Error::argument("our own part has no GPU copier"))?;
            (access.resolve(span).0, &access.context, resources.gpu_rules(&access.context))
        };
        let mut attachment = import.attach(copier)?;
        let base = attachment.wait()?;
        pair::admit(context, &attachment, rules)?;
        Ok(Mapped {
            address: base + offset,
            copier: (self.mode == Mode::Queues).then(|| copier.clone()),
            has_atomics: pair::has_atomics(context, &attachment),
            hold: Hold::Gpu { _attachment: attachment },
        })
    }
}
