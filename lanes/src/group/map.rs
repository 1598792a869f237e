//! Memory that one member maps, and others import from its handle.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use putlane_core::Error as CoreError;
use putlane_core::base::table::Key;
use putlane_core::group::rma::Need;
use putlane_core::memory::export::MemoryHandle;
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_core::put::ring::route::may_map;
use putlane_platform::memory::Hint;
use putlane_platform::{Error, ErrorKind, Result};

use super::life::LEAVING_LIMIT;
use super::member::{Group, Mode};
use super::peer::Peer;
use super::state::State;
use super::target::{Target, Unmapped};
use crate::memory::{self, Region, Role};
use putlane_platform::os::wait::Waiter;

/// The room for an exported handle.
pub const HANDLE_BYTES: usize = 256;

/// A region of this process. Once it is dropped, nothing is relayed into it.
pub struct Map {
    pub(super) region: Arc<Region>,
    pub(super) group: Arc<Group>,
}

/// Another member's map.
pub struct Import {
    target: Target,
    _unmapped: Unmapped,
    group: Arc<Group>,
}

impl Map {
    /// Maps memory for export.
    ///
    /// # Safety
    /// The memory must stay valid until the map is revoked or dropped.
    pub unsafe fn new(group: &Arc<Group>, span: Span) -> Result<Self> {
        // SAFETY: the caller's promise.
        let map = unsafe { Self::register(group, span) }?;
        // Otherwise the thread would do it at the first put, and might wait for the caller's context meanwhile.
        let relays = |rank: usize| {
            may_map(group.ranks[rank].control, group.runtime.settings.lanes, map.region.kind()).is_err()
        };
        if (0..group.ranks()).any(|rank| rank != group.rank && relays(rank)) {
            group.prepare(&map.region)?;
        }
        Ok(map)
    }

    /// # Safety
    /// As [`Self::new`].
    pub(super) unsafe fn register(group: &Arc<Group>, span: Span) -> Result<Self> {
        group.status()?;
        if span.base == 0 || span.len == 0 || span.base.checked_add(span.len).is_none() {
            return Err(Error::argument(format_args!(
                "{} bytes at {:#x} cannot be registered",
                span.len, span.base
            )));
        }
        let registry = &group.runtime.registry;
        let memory = registry.describe(span, Hint::HostIfWritable)?;
        if let Some(allocation) = memory.gpu.as_ref().filter(|_| group.mode == Mode::Calls) {
            group.start_gpu(allocation)?;
        }
        let fabrics = group.fabrics.iter().map(Arc::as_ref);
        let region = Arc::new(registry.register(memory, Role::Target, fabrics)?);
        group.state().links.local.regions.insert(region.id, region.clone());
        Ok(Self { region, group: group.clone() })
    }

    /// Its group.
    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// The handle from which any member can import it.
    pub fn export(&self) -> Result<[u8; HANDLE_BYTES]> {
        if self.region.is_revoked.load(Ordering::Relaxed) {
            return Err(CoreError::Stale("map").into());
        }
        // It names us as a member, so that no other group takes it.
        let (mut handle, mut out) = (self.region.handle(), [0; HANDLE_BYTES]);
        handle.owner = self.group.ranks[self.group.rank].id;
        handle.encode(&mut out)?;
        Ok(out)
    }

    /// Ends it now, even if a call on another thread still holds it.
    pub fn revoke(&self) {
        if self.region.is_revoked.swap(true, Ordering::Relaxed) {
            return;
        }
        // The member that made a get may see it end before we do.
        let _ = self.group.wait(&mut Waiter::new(LEAVING_LIMIT), |state| {
            let mut loans = state.links.local.loans.iter();
            Ok((!loans.any(|(_, loan)| loan.is_reply && self.region.span().contains(loan.span)))
                .then_some(()))
        });
        let mut state = self.group.state();
        if let Err(error) = state.revoke(&self.region, self.group.mode) {
            self.group.fail_locked(&mut state, error);
        }
        self.group.rouse(&mut state);
        drop(state);
        if self.region.kind() == MemoryKind::Gpu {
            self.group.settle_gpu();
        }
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        self.revoke();
    }
}

impl State {
    /// Tells the region's importers. It is an error if relayed data is on its way into the memory or out of it.
    fn revoke(&mut self, region: &Region, mode: Mode) -> Result<()> {
        let local = &mut self.links.local;
        local.regions.remove(&region.id);
        // As the last reference, it would free the memory under this lock.
        local.unprepared.take_if(|waiting| waiting.id == region.id);
        let is_mapped = |span| local.regions.values().any(|other| other.span().contains(span));
        if local.loans.iter().any(|(_, loan)| region.span().contains(loan.span) && !is_mapped(loan.span)) {
            return Err(Error::new(
                ErrorKind::Usage,
                "memory was deregistered while a put or a get was using it",
            ));
        }
        self.links.peers.iter_mut().flatten().for_each(Peer::drain_updates);
        for rank in 0..self.links.peers.len() {
            let Some(Peer { pair, .. }) = &self.links.peers[rank] else { continue };
            if !pair.receiving.revoke(region.id)? {
                continue;
            }
            if pair.receiving.0.send_queued() > 0 {
                self.protocol.note_sent(rank);
                self.need = Need::Now;
            }
            if mode == Mode::Queues {
                self.protocol.request_drain(&mut self.links, rank)?;
                self.need = Need::Now;
            }
        }
        Ok(())
    }

    /// A region that a member has exported to us, and not revoked.
    pub(super) fn import(&self, rank: usize, region: Key) -> Option<Arc<memory::Import>> {
        self.links.peers[rank].as_ref()?.pair.sending.import(region)
    }
}

impl Import {
    /// Imports a handle. `None` if its owner does not answer in the group's time.
    pub fn new(group: &Arc<Group>, handle: &[u8]) -> Result<Option<Self>> {
        group.status()?;
        let MemoryHandle { owner, region, .. } = MemoryHandle::decode(handle).map_err(Error::argument)?;
        let rank = group.ranks.iter().position(|member| member.id == owner);
        let rank =
            rank.ok_or_else(|| Error::argument("the handle was not exported by a member of this group"))?;
        let mut target = if rank == group.rank {
            let own = group.state().links.local.regions.get(&region).cloned();
            group.own_target(&own.ok_or(CoreError::Stale("map"))?)
        } else {
            let Some(import) = group.request_import(rank, region)? else { return Ok(None) };
            group.imported_target(rank, &import, None)
        };
        // Nobody knows how a map's other importers reach it, so its owner makes every addition.
        target.adds_directly &= target.kind == MemoryKind::Host;
        Ok(Some(Self { _unmapped: Unmapped(target.kind), target, group: group.clone() }))
    }

    /// The way to it.
    #[inline]
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Its group.
    #[inline]
    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if self.target.kind == MemoryKind::Gpu {
            self.group.settle_gpu();
        }
    }
}

impl Group {
    /// Readies a region for relayed data and signals. It may make a context, so the caller must hold no lock.
    pub(super) fn prepare(&self, region: &Region) -> Result<()> {
        self.runtime.registry.prepare_copies(region)?;
        region.gpu_access().map_or(Ok(()), |access| access.resolve(region.span()).0.prepare_updates())
    }

    fn request_import(&self, rank: usize, region: Key) -> Result<Option<Arc<memory::Import>>> {
        let mut state = self.state();
        state.failure()?;
        let State { protocol, links, .. } = &mut *state;
        let number = protocol.request_import(links, rank, region)?;
        drop(state);
        self.wait(&mut Waiter::new(self.timeout), |state| {
            state.failure()?;
            if !state.protocol.is_import_served(rank, number)? {
                return Ok(None);
            }
            Ok(Some(state.import(rank, region).ok_or(CoreError::Stale("map"))?))
        })
    }
}
