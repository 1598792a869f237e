//! A member's memory as this process reaches it: mapped if that is possible, and otherwise by relay.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::LaneId;
use putlane_core::gpu::gpu_pair::Rules;
use putlane_core::group::WindowPart;
use putlane_core::group::rma::{Put, SIGNAL_BYTES};
use putlane_core::memory::region::{MemoryKind, RegionKey};
use putlane_core::put::ring::route::{mapped_lane, may_map, staged_lane};
use putlane_platform::cuda::{Context, SharedCopier, finish_unmaps, pair};
use putlane_platform::{Error, Result, log};

use super::member::Member;
use crate::memory::{ImportedRegion, Region};

/// The copier in which a front maps its peers' GPU memory, that copier's context, and the rules for a pair of GPUs.
pub type GpuMapper<'a> = (&'a SharedCopier, &'a Arc<Context>, Rules);

/// Dropped after mapped memory of this kind, it waits for the unmaps. Those may be made in the caller's context, which
/// the caller may end next.
pub struct UnmapWait(pub MemoryKind);

impl Drop for UnmapWait {
    fn drop(&mut self) {
        if self.0 == MemoryKind::Gpu {
            finish_unmaps();
        }
    }
}

/// One rank's part of a window, or an imported map.
pub struct MemberMemory {
    /// Its owner.
    pub rank: usize,
    pub size: u64,
    pub kind: MemoryKind,
    /// The lane that puts take.
    pub lane: LaneId,
    /// Where this process maps it. Without that, puts are relayed.
    pub address: Option<u64>,
    /// The copier that has a peer's GPU memory at that address.
    pub(super) copier: Option<SharedCopier>,
    /// Whether our additions at that address are atomic with all others.
    pub(super) adds_directly: bool,
    pub(super) region: RegionKey,
    /// Whether it starts on a multiple of 8, here and in its owner. A map need not, and then takes no signal.
    pub(super) is_aligned: bool,
    pub(super) is_revoked: Arc<AtomicBool>,
    /// What keeps the memory at its address: our region, an import, or a GPU's attachment.
    _hold: Option<Arc<dyn Any + Send + Sync>>,
}

impl MemberMemory {
    /// One of our own regions.
    pub(super) fn own(rank: usize, region: &Arc<Region>) -> Self {
        let (span, kind) = (region.span(), region.kind());
        Self {
            rank,
            size: span.len,
            kind,
            lane: mapped_lane(kind),
            address: Some(span.base),
            copier: None,
            adds_directly: true,
            region: region.id,
            is_aligned: span.base.is_multiple_of(SIGNAL_BYTES),
            is_revoked: region.is_revoked.clone(),
            _hold: Some(region.clone()),
        }
    }

    /// A member's part of a window, which it has not exported. It ends with our own part.
    pub(super) fn unexported<F>(
        member: &Member<F>,
        rank: usize,
        region: RegionKey,
        part: WindowPart,
        ours: &Region,
    ) -> Self {
        let refusal = may_map(member.control_lanes[rank], member.runtime.settings.lanes, part.kind).err();
        let memory = Self::relayed(member, rank, region, part, &ours.is_revoked);
        memory.log(Some(refusal.unwrap_or("its memory is not shareable")));
        memory
    }

    /// A region that a member has exported. `mapper` is called only if that is GPU memory which may be mapped.
    pub(super) fn imported<'a, F>(
        member: &Member<F>,
        rank: usize,
        import: &Arc<ImportedRegion>,
        mapper: impl FnOnce() -> Result<GpuMapper<'a>>,
    ) -> Self {
        let part = WindowPart { size: import.span.len, kind: import.kind };
        let mut memory = Self::relayed(member, rank, import.region, part, &import.is_revoked);
        let refusal = memory.map(member, import, mapper).err();
        memory.is_aligned = (import.span.base | memory.address.unwrap_or(0)).is_multiple_of(SIGNAL_BYTES);
        memory.log(refusal);
        memory
    }

    /// It is an error if this put, or a get of the same offsets, cannot be made.
    #[inline]
    pub(super) fn check(&self, put: &Put) -> Result<()> {
        put.check(self.size)?;
        if put.signal.is_some() && !self.is_aligned {
            return Err(Error::argument("a signal needs a target whose address is a multiple of 8"));
        }
        if self.is_revoked.load(Relaxed) { Err(CoreError::Stale("target's memory").into()) } else { Ok(()) }
    }

    fn relayed<F>(
        member: &Member<F>,
        rank: usize,
        region: RegionKey,
        WindowPart { size, kind }: WindowPart,
        is_revoked: &Arc<AtomicBool>,
    ) -> Self {
        Self {
            rank,
            size,
            kind,
            lane: staged_lane(member.control_lanes[rank], kind, kind),
            address: None,
            copier: None,
            adds_directly: false,
            region,
            is_aligned: true,
            is_revoked: is_revoked.clone(),
            _hold: None,
        }
    }

    /// An error changes nothing, and says why puts must be relayed.
    fn map<'a, F>(
        &mut self,
        member: &Member<F>,
        import: &Arc<ImportedRegion>,
        mapper: impl FnOnce() -> Result<GpuMapper<'a>>,
    ) -> Result<()> {
        let lanes = member.runtime.settings.lanes;
        may_map(member.control_lanes[self.rank], lanes, self.kind).map_err(Error::argument)?;
        let offset = import.allocation.offset_of(import.span);
        let offset = offset.map_err(|_| Error::argument("its memory lies in several allocations"))?;
        let base;
        if self.kind == MemoryKind::Host {
            base = import.host_address().map_err(Error::clone)?;
            self.adds_directly = true;
            self._hold = Some(import.clone());
        } else {
            let (copier, context, rules) = mapper()?;
            let mut attachment = import.attach(copier)?;
            base = attachment.wait()?;
            pair::admit(context, &attachment, rules)?;
            self.adds_directly = pair::has_atomics(context, &attachment);
            self.copier = Some(copier.clone());
            self._hold = Some(Arc::new(attachment));
        }
        (self.address, self.lane) = (Some(base + offset), mapped_lane(self.kind));
        Ok(())
    }

    fn log(&self, refusal: Option<impl std::fmt::Display>) {
        let reason = refusal.map(|reason| format!(", relayed: {reason}")).unwrap_or_default();
        log::info(format_args!("putting to rank {} on lane {}{reason}", self.rank, self.lane.name()));
    }
}
