//! A window of which every member's kernels reach every part.

use std::sync::Arc;

use putlane_core::gpu::gpu_pair::Rules;
use putlane_core::group::{CollectiveOp, agree};
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_platform::cuda::{Context, GpuBuffer, PinnedRange, SharedCopier};
use putlane_platform::host::shareable;
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, ErrorKind, Result};

use crate::group::blocking::group::BlockingGroup;
use crate::group::member::Member;
use crate::group::member_memory::{MemberMemory, UnmapWait};
use crate::group::state::Front;
use crate::group::windows;
use crate::memory::Region;

/// Returns our outcome of a step once all members have taken it, or an error if any has failed. The group goes on.
pub fn together<T>(member: &Member<impl Front>, ours: Result<T>) -> Result<T> {
    let votes = member.vote(&mut Waiter::new(member.timeout), CollectiveOp::Routed, |_| ours.is_ok().into());
    let (ours, votes) = (ours?, votes?);
    match votes.iter().position(|vote| vote.detail == 0) {
        Some(rank) => Err(Error::new(ErrorKind::Remote, format_args!("rank {rank} cannot run collectives"))),
        None => Ok(ours),
    }
}

/// This member's part, zeroed.
struct OwnPart {
    /// It holds host memory itself.
    region: Arc<Region>,
    _on_gpu: Option<GpuBuffer>,
    group: Arc<BlockingGroup>,
}

impl OwnPart {
    fn new(group: &Arc<BlockingGroup>, context: &Arc<Context>, medium: MemoryKind, len: u64) -> Result<Self> {
        let on_gpu =
            (medium == MemoryKind::Gpu).then(|| GpuBuffer::zeroed(context, len as usize)).transpose()?;
        let base = match &on_gpu {
            Some(buffer) => buffer.address(),
            None => shareable::allocate(len as usize)? as u64,
        };
        // SAFETY: the result holds the memory until it has revoked the region. Shareable memory that has been freed stays
        // for as long as a region lies in it.
        let region = unsafe {
            let region = windows::register(&group.member, Span { base, len }, |_| Ok(()));
            if on_gpu.is_none() {
                shareable::free(base as *mut u8)?;
            }
            region?
        };
        Ok(Self { region, _on_gpu: on_gpu, group: group.clone() })
    }
}

impl Drop for OwnPart {
    fn drop(&mut self) {
        windows::revoke(&self.group.member, &self.region, |_, _| Ok(()));
    }
}

/// Nothing is relayed into it. A peer's mapping keeps a part alive, so a member may drop its window at any time.
pub struct MappedWindow {
    /// By rank: where kernels find each part.
    addresses: Vec<u64>,
    // The fields are dropped in this order.
    _pinned: Vec<PinnedRange>,
    _mapped: Vec<MemberMemory>,
    _unmaps: UnmapWait,
    own: OwnPart,
}

impl MappedWindow {
    /// Makes it within a collective call. If any member cannot map a part, all fail, and the group goes on.
    pub fn open(
        group: &Arc<BlockingGroup>,
        context: &Arc<Context>,
        medium: MemoryKind,
        len: u64,
    ) -> Result<Self> {
        let (member, own) = (&group.member, OwnPart::new(group, context, medium, len));
        let offers = windows::offer(
            member,
            own.as_ref().ok().map(|own| &*own.region),
            &mut Waiter::new(member.timeout),
        );
        let (own, votes, _unmaps) = (own?, offers?.votes, UnmapWait(medium));
        agree(votes.iter().map(|vote| vote.op)).map_err(|unequal| Error::new(ErrorKind::Usage, unequal))?;
        let copier = SharedCopier::in_context(context.clone());
        let rules = Rules { limit: member.runtime.resources.gpu_limit(), avoids_turns: false };
        let mapped = windows::find_parts(member, &own.region, &votes, || Ok((&copier, context, rules)));
        let (mapped, mut pinned) = (mapped.map_err(|error| member.fail(error))?, Vec::new());
        let reach = |part: &MemberMemory| {
            let reason = "memory cannot be mapped here; PUTLANE_VERBOSE=1 says why";
            let base = part
                .address
                .ok_or_else(|| Error::new(ErrorKind::Usage, format_args!("rank {}'s {reason}", part.rank)))?;
            if medium == MemoryKind::Gpu {
                return Ok(base);
            }
            // SAFETY: the part stays mapped until after the range is dropped, and so do our owner's kernels.
            let range = unsafe { PinnedRange::new(context, Span { base, len }) }?;
            let address = range.kernel_address();
            pinned.push(range);
            Ok(address)
        };
        let addresses = together(member, mapped.iter().map(reach).collect())?;
        Ok(Self { addresses, _pinned: pinned, _mapped: mapped, _unmaps, own })
    }

    pub fn medium(&self) -> MemoryKind {
        self.own.region.kind()
    }

    pub fn parts(&self) -> &[u64] {
        &self.addresses
    }
}
