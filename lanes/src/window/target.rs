//! Another member's memory, and the best way into it.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use putlane_core::Error as CoreError;
use putlane_core::handle::Exported;
use putlane_core::import_cache::Origin;
use putlane_core::lane::Lane;
use putlane_core::region::{MemoryKind, Span};
use putlane_core::table::Key;
use putlane_core::window::{Parcel, SIGNAL_BYTES};

use super::pace::Pace;
use super::state::Lent;
use super::{Group, gpu, invalid};
use crate::cuda::{Imported, Shared};
use crate::host::Mapping;
use crate::stats::Counters;
use crate::{Error, ErrorKind, Result, Runtime, lock, log};

/// What keeps a peer's memory mapped here.
enum Attachment {
    Host { _mapping: Mapping },
    Gpu { _imported: Imported },
}

/// Counts the puts that pass no connection, for `PUTLANE_STATS`.
pub(super) struct Tally {
    messages: AtomicU64,
    bytes: AtomicU64,
    peer: String,
    lane: Lane,
    runtime: Arc<Runtime>,
}

/// One rank's part of a window, or an imported map.
pub struct Target {
    /// Its owner.
    pub rank: usize,
    /// Its size in bytes.
    pub size: u64,
    /// The lane that puts take.
    pub lane: Lane,
    /// Where this process maps it. Without that, puts are relayed.
    pub address: Option<u64>,
    pub(super) kind: MemoryKind,
    pub(super) region: Key,
    /// Whether it starts on a multiple of 8, here and in its owner. A map need not, and then takes no signal.
    pub(super) is_aligned: bool,
    pub(super) is_gone: Arc<AtomicBool>,
    pub(super) tally: Option<Tally>,
    _attachment: Option<Attachment>,
}

impl Group {
    /// The way to one of our own regions.
    pub(super) fn reach_own(&self, region: Key) -> Result<Target> {
        let state = self.state();
        let local = state.locals.get(region).ok_or(CoreError::Stale("map"))?;
        let (Span { base, len: size }, kind, is_gone) = (local.span, local.kind, local.is_gone.clone());
        let (rank, address) = (self.rank, Some(base));
        Ok(Target {
            rank,
            size,
            lane: direct_lane(kind),
            address,
            kind,
            region,
            is_aligned: base.is_multiple_of(SIGNAL_BYTES),
            is_gone,
            tally: None,
            _attachment: None,
        })
    }

    /// Asks a region's owner for it, and maps it if that is possible. `None` if the owner does not answer in time.
    pub(super) fn reach(&self, rank: usize, region: Key, pace: &mut Pace) -> Result<Option<Target>> {
        if rank == self.rank {
            return self.reach_own(region).map(Some);
        }
        let Some((lent, is_near)) = self.ask(rank, region, pace)? else { return Ok(None) };
        if lent.handle.is_empty() {
            return Err(CoreError::Stale("map").into());
        }
        let handle = Exported::decode(&lent.handle)?;
        let (offset, kind) = (handle.allocation.offset_of(handle.span)?, handle.kind);
        let attached =
            if is_near { self.attach(&handle, &lent) } else { Err(invalid("it does not share PUTLANE_DIR")) };
        let (lane, reason) = match &attached {
            Ok(_) => (direct_lane(kind), String::new()),
            Err(reason) => {
                (if is_near { Lane::staged(kind, kind) } else { Lane::Ucx }, format!(", relayed: {reason}"))
            }
        };
        log::info(format_args!("putting to rank {rank} on lane {}{reason}", lane.name()));
        let (address, _attachment) =
            attached.ok().map(|(base, attachment)| (base + offset, attachment)).unzip();
        let tally =
            (address.is_some() && self.runtime.settings.stats).then(|| Tally::new(&self.runtime, rank, lane));
        let (size, is_gone) = (handle.span.len, lent.is_gone);
        let is_aligned = (handle.span.base | address.unwrap_or(0)).is_multiple_of(SIGNAL_BYTES);
        Ok(Some(Target { rank, size, lane, address, kind, region, is_aligned, is_gone, tally, _attachment }))
    }

    fn ask(&self, rank: usize, region: Key, pace: &mut Pace) -> Result<Option<(Lent, bool)>> {
        let mut state = self.state();
        state.next_ticket += 1;
        let ticket = state.next_ticket;
        let wires = &state.member(rank)?.wires;
        let is_near = wires.is_near;
        wires.tell(Parcel::Ask { ticket, region }, None)?;
        state.asks.insert(ticket, (region, None));
        drop(state);
        let lent = self.wait(pace, true, |state| {
            match state.asks.get_mut(&ticket).and_then(|(_, lent)| lent.take()) {
                None => state.member(rank).map(|_| None),
                lent => Ok(lent),
            }
        });
        self.state().asks.remove(&ticket);
        Ok(lent?.map(|lent| (lent, is_near)))
    }

    /// Maps the allocation around a region. An error says why puts must be relayed.
    fn attach(&self, handle: &Exported, lent: &Lent) -> Result<(u64, Attachment)> {
        let (lane, descriptor) = (direct_lane(handle.kind), lent.descriptor.as_ref().map(AsFd::as_fd));
        if !self.runtime.settings.lanes.has(lane) {
            return Err(invalid(format_args!("PUTLANE_LANES lacks {}", lane.name())));
        }
        let key = handle.key(lane).ok_or_else(|| invalid("its memory is not shareable"))?;
        let Span { base, len } = handle.allocation;
        if handle.kind == MemoryKind::Host {
            let file =
                descriptor.ok_or_else(|| invalid("its descriptor did not arrive; raise `ulimit -n`"))?;
            let mapping = Mapping::new(file, len as usize)?;
            return Ok((mapping.base() as u64, Attachment::Host { _mapping: mapping }));
        }
        let lacking = || Error::new(ErrorKind::Cuda, "this thread has no CUDA context");
        let gpu = self.gpu_in(|| gpu::current_context().ok_or_else(lacking))?;
        let origin = Origin { owner: handle.owner, base, buffer_id: handle.buffer_id };
        let imported = Imported::open(&gpu.context, &Shared { origin, len, key, descriptor })?;
        Ok((imported.address, Attachment::Gpu { _imported: imported }))
    }
}

fn direct_lane(kind: MemoryKind) -> Lane {
    if kind == MemoryKind::Gpu { Lane::Cuda } else { Lane::Shm }
}

impl Tally {
    fn new(runtime: &Arc<Runtime>, rank: usize, lane: Lane) -> Self {
        lock(&runtime.stats).opened();
        Self {
            messages: 0.into(),
            bytes: 0.into(),
            peer: format!("rank-{rank}"),
            lane,
            runtime: runtime.clone(),
        }
    }

    pub fn count(&self, len: u64) {
        self.messages.fetch_add(1, Relaxed);
        self.bytes.fetch_add(len, Relaxed);
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        let mut counters = Counters::default();
        let traffic = &mut counters[self.lane as usize];
        (traffic.messages, traffic.bytes) = (*self.messages.get_mut(), *self.bytes.get_mut());
        traffic.shareable = traffic.bytes;
        lock(&self.runtime.stats).closed(&self.peer, &counters, true);
    }
}
