//! Memory that one member maps, and others import from its handle.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use putlane_core::Error as CoreError;
use putlane_core::handle::Exported;
use putlane_core::lane::Lane;
use putlane_core::region::{MemoryKind, Span};
use putlane_core::table::Key;

use super::local::Local;
use super::member::Member;
use super::pace::Pace;
use super::{Group, Target, invalid};
use crate::Result;

/// The room for an exported handle.
pub const HANDLE_BYTES: usize = 256;

/// A region of this process. Once it is dropped, nothing is relayed into it.
pub struct Map {
    /// Its group.
    pub group: Arc<Group>,
    /// Its addresses.
    pub span: Span,
    pub(super) kind: MemoryKind,
    pub(super) region: Key,
}

/// Another member's map.
pub struct Import {
    /// The way to it.
    pub target: Target,
    /// Its group.
    pub group: Arc<Group>,
}

impl Map {
    /// Maps memory for export.
    ///
    /// # Safety
    /// The memory must stay valid until the map is dropped.
    pub unsafe fn new(group: &Arc<Group>, span: Span) -> Result<Self> {
        // SAFETY: the caller's promise.
        let map = unsafe { Self::register(group, span) }?;
        // Otherwise the progress thread would do it at the first put, and might wait for the caller's context.
        let has_cuda = group.runtime.settings.lanes.has(Lane::Cuda);
        for rank in (0..group.ranks()).filter(|_| map.kind == MemoryKind::Gpu) {
            let is_near = group.state().members[rank].as_ref().map(|member| member.wires.is_near);
            if is_near.is_some_and(|is_near| !is_near || !has_cuda) {
                group.introduce(rank, map.region, true)?;
            }
        }
        Ok(map)
    }

    /// # Safety
    /// As [`Self::new`].
    pub(super) unsafe fn register(group: &Arc<Group>, span: Span) -> Result<Self> {
        group.status()?;
        let local = Local::new(group, span)?;
        let kind = local.kind;
        let inserted = group.state().locals.insert(local);
        Ok(Self {
            group: group.clone(),
            span,
            kind,
            region: inserted.map_err(|_| CoreError::Full("table of maps"))?,
        })
    }

    /// The handle from which any member can import it.
    pub fn export(&self) -> Result<[u8; HANDLE_BYTES]> {
        let (state, mut out) = (self.group.state(), [0; HANDLE_BYTES]);
        let local = state.locals.get(self.region).ok_or(CoreError::Stale("map"))?;
        local.export(self.group.ids[self.group.rank], self.region, false).0.encode(&mut out)?;
        Ok(out)
    }

    /// Ends it now, even if a call on another thread still holds it.
    pub fn revoke(&self) {
        let mut state = self.group.state();
        let Some(local) = state.locals.remove(self.region) else { return };
        local.is_gone.store(true, Ordering::Relaxed);
        state.members.iter_mut().flatten().for_each(|member| member.forget(self.region));
        // A connection that had a message open in it has failed, which the group must hear now.
        self.group.drive(&mut state, None, false);
        drop(state);
        if self.kind == MemoryKind::Gpu {
            self.group.settle_gpu();
        }
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        self.revoke();
    }
}

impl Import {
    /// Imports a handle. `None` if its owner does not answer in the group's time.
    pub fn new(group: &Arc<Group>, handle: &[u8]) -> Result<Option<Self>> {
        group.status()?;
        let Exported { owner, region, .. } = Exported::decode(handle).map_err(invalid)?;
        let rank = group.ids.iter().position(|&id| id == owner);
        let rank = rank.ok_or_else(|| invalid("the handle was not exported by a member of this group"))?;
        let target = group.reach(rank, region, &mut Pace::new(group.timeout))?;
        Ok(target.map(|target| Self { target, group: group.clone() }))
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
    /// Registers one of our regions with a connection to `rank`, unless it is known there, and returns its key.
    /// No lock is held meanwhile, since that may wait for the caller's CUDA context.
    pub(super) fn introduce(&self, rank: usize, region: Key, receives: bool) -> Result<Key> {
        fn known(member: &mut Member, receives: bool, region: Key) -> Entry<'_, Key, Key> {
            if receives { member.sinks.entry(region) } else { member.sources.entry(region) }
        }
        let mut state = self.state();
        let &Local { span, kind, .. } = state.locals.get(region).ok_or(CoreError::Stale("map"))?;
        let member = state.member(rank)?;
        if let Entry::Occupied(entry) = known(member, receives, region) {
            return Ok(*entry.get());
        }
        let wires = member.wires.clone();
        drop(state);
        // SAFETY: promised when it was mapped. Unmapping ends the registration, or else we do below.
        let key = unsafe {
            if receives { wires.receiving.register(span, kind) } else { wires.sending.register(span, kind) }
        }?;
        let mut state = self.state();
        let is_mapped = state.locals.get(region).is_some();
        let kept = match known(state.member(rank)?, receives, region) {
            Entry::Vacant(entry) if is_mapped => return Ok(*entry.insert(key)),
            Entry::Vacant(_) => Err(CoreError::Stale("map").into()),
            Entry::Occupied(entry) => Ok(*entry.get()),
        };
        if receives { wires.receiving.deregister(key) } else { wires.sending.deregister(key) }.and(kept)
    }
}
