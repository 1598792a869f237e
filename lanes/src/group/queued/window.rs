//! A window of a queued group. It costs no CUDA context and no mapping until operations are about to use it.
//!
//! NCCL registers every window with us, also in a job that only runs collectives on them.

use std::sync::{Arc, OnceLock};

use putlane_core::group::rma::Need;
use putlane_core::group::{GroupMessage, Vote};
use putlane_core::memory::region::{MemoryKind, Span};
use putlane_core::put::ring::route::staged_lane;
use putlane_platform::log::{self, Topic};
use putlane_platform::os::wait::Waiter;
use putlane_platform::{Error, Result};

use super::executor::WorkQueues;
use crate::group::member::Member;
use crate::group::member_memory::{MemberMemory, UnmapWait};
use crate::group::windows;
use crate::memory::Region;

/// This member's part of a window. Once it is dropped, nothing is relayed into it.
pub struct OwnPart {
    pub region: Arc<Region>,
    member: Arc<Member<WorkQueues>>,
}

impl OwnPart {
    /// Ends the part, and asks each member that has it mapped to say when its copies no longer touch it.
    pub fn revoke(&self) {
        windows::revoke(&self.member, &self.region, |relay, rank| {
            relay.need = Need::Now;
            relay.protocol.request(&mut relay.links, rank, GroupMessage::DrainRequest).map(drop)
        });
    }
}

impl Drop for OwnPart {
    fn drop(&mut self) {
        self.revoke();
    }
}

pub struct QueuedWindow {
    pub ours: OwnPart,
    /// By rank: what each member has offered.
    votes: Vec<Vote>,
    parts: OnceLock<Result<Vec<MemberMemory>>>,
    _unmaps: UnmapWait,
}

impl QueuedWindow {
    /// Registers a window, together with all other members.
    ///
    /// # Safety
    /// The memory must stay valid until our part has been revoked or dropped.
    pub unsafe fn register(member: &Arc<Member<WorkQueues>>, span: Span) -> Result<Self> {
        let (_alone, mut waiter) = (member.begin_collective()?, Waiter::new(member.timeout));
        let ours = windows::check_alignment(span).and_then(|()| {
            // SAFETY: the caller keeps the memory until our part has revoked the region, which dropping it does.
            let region = unsafe { windows::register(member, span, |_| Ok(())) }?;
            Ok(OwnPart { region, member: member.clone() })
        });
        let offers = windows::offer(member, ours.as_ref().ok().map(|ours| &*ours.region), &mut waiter);
        let (ours, votes) = (ours?, offers?.votes);
        Ok(Self { _unmaps: UnmapWait(ours.region.kind()), ours, votes, parts: OnceLock::new() })
    }

    /// Each rank's part. The first call may make a context and waits for that, so its caller must hold no lock.
    pub fn parts(&self) -> Result<&[MemberMemory]> {
        let find = || {
            // Without a context, host memory and signals to other ranks still work.
            if let Err(error) = self.prepare() {
                log::notice(
                    Topic::Trouble("windows"),
                    format_args!("ncclPutSignal and GIN will fail: {error}"),
                );
            }
            self.find_parts().map_err(|error| self.ours.member.fail(error))
        };
        self.parts.get_or_init(find).as_deref().map_err(Clone::clone)
    }

    fn prepare(&self) -> Result<()> {
        let OwnPart { member, region } = &self.ours;
        member.prepare(region)?;
        let Some(access) = region.gpu_access() else { return Ok(()) };
        member.state().front.streams.prepare(access.resolve(region.span()).0)
    }

    /// All GPU memory, ours too, is reached through the copier of our own part.
    fn find_parts(&self) -> Result<Vec<MemberMemory>> {
        let OwnPart { member, region } = &self.ours;
        let (resources, span) = (&member.runtime.resources, region.span());
        let mut parts = windows::find_parts(member, region, &self.votes, || {
            let access =
                region.gpu_access().ok_or_else(|| Error::argument("our own part has no GPU copier"))?;
            Ok((access.resolve(span).0, &access.context, resources.gpu_rules(&access.context)))
        })?;
        if let own @ MemberMemory { kind: MemoryKind::Gpu, .. } = &mut parts[member.rank] {
            let direct =
                region.gpu_access().filter(|access| !resources.gpu_rules(&access.context).avoids_turns);
            let (copier, address) = direct.map(|access| access.resolve(span)).unzip();
            (own.address, own.copier) = (address, copier.cloned());
            if address.is_none() {
                own.lane = staged_lane(member.control_lanes[member.rank], own.kind, own.kind);
            }
        }
        Ok(parts)
    }
}
