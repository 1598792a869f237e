//! The steps by which a member registers memory, agrees on a window with the others, and revokes its part.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::Error as CoreError;
use putlane_core::base::table::TableKey;
use putlane_core::group::rma::SIGNAL_BYTES;
use putlane_core::group::{CollectiveOp, Vote, WindowPart};
use putlane_core::memory::region::{RegionKey, Span};
use putlane_platform::cuda::Allocation;
use putlane_platform::memory::Hint;
use putlane_platform::os::pages::Pages;
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, Result};

use super::leaving::LEAVING_LIMIT;
use super::member::Member;
use super::member_memory::{GpuMapper, MemberMemory};
use super::relay::Relay;
use super::state::Front;
use crate::memory::{Region, Role};

/// It is an error if this memory cannot be a part of a window, whose signals must be aligned.
pub fn check_alignment(span: Span) -> Result<()> {
    let misaligned = || Error::argument("a window's address must be a multiple of 8");
    span.base.is_multiple_of(SIGNAL_BYTES).then_some(()).ok_or_else(misaligned)
}

/// Makes a region that relayed operations can reach. `admit` may refuse GPU memory.
///
/// # Safety
/// The memory must stay valid until the region has been [revoked](revoke).
pub unsafe fn register<F: Front>(
    member: &Member<F>,
    span: Span,
    admit: impl FnOnce(&Allocation) -> Result<()>,
) -> Result<Arc<Region>> {
    member.status()?;
    let Span { base, len } = span;
    if base == 0 || len == 0 || base.checked_add(len).is_none() {
        return Err(Error::argument(format_args!("{len} bytes at {base:#x} cannot be registered")));
    }
    require_headroom(member)?;
    let registry = &member.runtime.registry;
    let memory = registry.describe(span, Hint::HostIfWritable)?;
    memory.gpu.as_ref().map_or(Ok(()), admit)?;
    let region = Arc::new(registry.register(memory, Role::Target, member.fabrics.iter().map(Arc::as_ref))?);
    member.state().relay.links.local.regions.insert(region.id, region.clone());
    Ok(region)
}

/// Rust aborts when an allocation fails, so a registration first makes sure of room for all that it may allocate. At worst
/// the tables of regions double, of which there is one for each member on this machine.
fn require_headroom<F: Front>(member: &Member<F>) -> Result<()> {
    const LEAST: usize = 2 << 20;
    const PER_ENTRY: usize = 512;
    let regions = member.state().relay.links.local.regions.len() + 1;
    let tables = member.control_lanes.iter().filter(|lane| lane.is_local()).count();
    let headroom = Pages::new(LEAST + regions * tables * PER_ENTRY);
    headroom.map(drop).map_err(|error| error.during("registering memory"))
}

/// Ends a region, so that nothing more is relayed into it. `after_telling` is called with the rank of each importer.
/// False if it had ended before.
pub fn revoke<F: Front>(
    member: &Member<F>,
    region: &Region,
    after_telling: impl Fn(&mut Relay, usize) -> Result<()>,
) -> bool {
    if region.is_revoked.swap(true, Relaxed) {
        return false;
    }
    // The member that made a get may see it end before we do.
    let _ = member.wait(&mut Waiter::new(LEAVING_LIMIT), |state| {
        let mut buffers = state.relay.links.local.buffers.iter();
        Ok((!buffers.any(|(_, buffer)| buffer.is_reply && region.span().contains(buffer.span))).then_some(()))
    });
    let mut state = member.state();
    if let Err(error) = state.relay.revoke(region, after_telling) {
        member.fail_locked(&mut state, error);
    }
    member.rouse(&mut state);
    true
}

/// What the members have offered for a window.
pub struct Offers {
    /// By rank. Each describes that member's part.
    pub votes: Vec<Vote>,
    /// Whether every other member has been sent our part, and so may map it.
    pub is_exported_to_all: bool,
}

/// Offers our part of a window, within a collective call. A member that has none must vote too, so that all fail.
pub fn offer<F: Front>(member: &Member<F>, ours: Option<&Region>, waiter: &mut Waiter) -> Result<Offers> {
    let exported = ours.map_or(Ok(false), |region| export_to_local_peers(member, region));
    let is_exported_to_all = exported.map_err(|error| member.fail(error))?;
    let part = ours.map(|region| WindowPart { size: region.span().len, kind: region.kind() });
    let key = ours.map_or(0, |region| region.id.to_bits());
    Ok(Offers { votes: member.vote(waiter, CollectiveOp::Register(part), |_| key)?, is_exported_to_all })
}

/// Each member's part of a window, by rank. Its export has come before its vote. An error must end the group.
pub fn find_parts<'a, F: Front>(
    member: &Member<F>,
    ours: &Arc<Region>,
    votes: &[Vote],
    mapper: impl Fn() -> Result<GpuMapper<'a>>,
) -> Result<Vec<MemberMemory>> {
    let find = |(rank, vote): (usize, &Vote)| {
        let region = RegionKey::from_bits(vote.detail);
        let CollectiveOp::Register(Some(part)) = vote.op else {
            return Err(CoreError::Protocol("it offered no memory").into());
        };
        let import = member.state().relay.import(rank, region);
        let memory = match &import {
            _ if rank == member.rank => MemberMemory::own(rank, ours),
            Some(import) => MemberMemory::imported(member, rank, import, &mapper),
            None => MemberMemory::unexported(member, rank, region, part, ours),
        };
        if (memory.size, memory.kind) != (part.size, part.kind) || !memory.is_aligned {
            return Err(CoreError::Protocol("it exported other memory than it offered").into());
        }
        if let Some(import) = import.filter(|_| memory.address.is_some()) {
            import.close_descriptor();
        }
        Ok(memory)
    };
    votes.iter().enumerate().map(find).collect()
}

/// Exports a window's part to each member that might map it. True if that is every one.
fn export_to_local_peers<F: Front>(member: &Member<F>, region: &Region) -> Result<bool> {
    let (state, mut is_everyone) = (member.state(), true);
    let pairs = state.relay.links.peers.iter().flatten().map(|peer| &peer.pair);
    for receiving in pairs.filter(|pair| pair.rank != member.rank).map(|pair| &pair.receiving) {
        if receiving.lane().is_local() && region.direct_extent(receiving.fabric).is_some() {
            receiving.export(region)?;
        } else {
            is_everyone = false;
        }
    }
    Ok(is_everyone)
}
