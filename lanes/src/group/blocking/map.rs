//! Memory that one member maps, and others import from its handle.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use putlane_core::Error as CoreError;
use putlane_core::group::GroupMessage;
use putlane_core::memory::export::MemoryHandle;
use putlane_core::memory::region::{MemoryKind, RegionKey, Span};
use putlane_core::put::ring::route::may_map;
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, Result};

use super::group::BlockingGroup;
use super::target::Target;
use crate::group::member_memory::{MemberMemory, UnmapWait};
use crate::group::relay::Relay;
use crate::group::windows;
use crate::memory::{ImportedRegion, Region};

/// The room for an exported handle.
pub const HANDLE_BYTES: usize = 256;

/// A region of this process. Once it is dropped, nothing is relayed into it.
pub struct Map {
    pub(super) region: Arc<Region>,
    pub(super) group: Arc<BlockingGroup>,
}

impl Map {
    /// Maps memory for export.
    ///
    /// # Safety
    /// The memory must stay valid until the map is revoked or dropped.
    pub unsafe fn new(group: &Arc<BlockingGroup>, span: Span) -> Result<Self> {
        // SAFETY: the caller keeps the memory for as long as the map needs it.
        let (map, member) = (unsafe { Self::register(group, span) }?, &group.member);
        // Otherwise the thread would do it at the first put, and might wait for the caller's context meanwhile.
        let relays = |control| may_map(control, member.runtime.settings.lanes, map.region.kind()).is_err();
        if (0..member.ranks()).any(|rank| rank != member.rank && relays(member.control_lanes[rank])) {
            member.prepare(&map.region)?;
        }
        Ok(map)
    }

    /// # Safety
    /// The memory must stay valid until the map is revoked or dropped.
    pub(super) unsafe fn register(group: &Arc<BlockingGroup>, span: Span) -> Result<Self> {
        // SAFETY: the caller keeps the memory until the map has revoked the region, which dropping it does.
        let region = unsafe { windows::register(&group.member, span, |on_gpu| group.start_gpu(on_gpu)) }?;
        Ok(Self { region, group: group.clone() })
    }

    /// The handle from which any member can import it.
    pub fn export(&self) -> Result<[u8; HANDLE_BYTES]> {
        if self.region.is_revoked.load(Ordering::Relaxed) {
            return Err(CoreError::Stale("map").into());
        }
        // It names us as a member, so that no other group takes it.
        let (mut handle, mut out) = (self.region.handle(), [0; HANDLE_BYTES]);
        handle.owner = self.group.member.ids[self.group.member.rank];
        handle.encode(&mut out)?;
        Ok(out)
    }

    /// Ends the map now, even if a call on another thread still holds it.
    pub fn revoke(&self) {
        let was_live = windows::revoke(&self.group.member, &self.region, |_, _| Ok(()));
        if was_live && self.region.kind() == MemoryKind::Gpu {
            self.group.settle_gpu();
        }
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        self.revoke();
    }
}

/// A map of any member's, as one that has its handle reaches it.
pub struct ImportedMap {
    pub target: Target,
    _unmaps: UnmapWait,
    pub group: Arc<BlockingGroup>,
}

impl ImportedMap {
    /// Imports a handle. `None` if its owner does not answer in the group's time.
    pub fn new(group: &Arc<BlockingGroup>, handle: &[u8]) -> Result<Option<Self>> {
        let member = &group.member;
        member.status()?;
        let MemoryHandle { owner, region, .. } = MemoryHandle::decode(handle).map_err(Error::argument)?;
        let foreign = || Error::argument("the handle was not exported by a member of this group");
        let rank = member.ids.iter().position(|&id| id == owner).ok_or_else(foreign)?;
        let mut memory = if rank == member.rank {
            let own = member.state().relay.links.local.regions.get(&region).cloned();
            MemberMemory::own(rank, &own.ok_or(CoreError::Stale("map"))?)
        } else {
            let Some(import) = request_import(group, rank, region)? else { return Ok(None) };
            MemberMemory::imported(member, rank, &import, || group.gpu_mapper())
        };
        // Nobody knows how a map's other importers reach it, so its owner makes every addition.
        memory.adds_directly &= memory.kind == MemoryKind::Host;
        Ok(Some(Self {
            _unmaps: UnmapWait(memory.kind),
            target: Target::new(group, memory),
            group: group.clone(),
        }))
    }
}

impl Drop for ImportedMap {
    fn drop(&mut self) {
        if self.target.memory.kind == MemoryKind::Gpu {
            self.group.settle_gpu();
        }
    }
}

fn request_import(
    group: &BlockingGroup,
    rank: usize,
    region: RegionKey,
) -> Result<Option<Arc<ImportedRegion>>> {
    let mut state = group.member.state();
    state.failure()?;
    let Relay { protocol, links, .. } = &mut state.relay;
    let number = protocol.request(links, rank, GroupMessage::ImportRequest(region))?;
    drop(state);
    group.member.wait(&mut Waiter::new(group.member.timeout), |state| {
        state.failure()?;
        if !state.relay.protocol.has_reply(rank, number)? {
            return Ok(None);
        }
        Ok(Some(state.relay.import(rank, region).ok_or(CoreError::Stale("map"))?))
    })
}
