//! A window of a queued group. It costs no CUDA context and no mapping until operations are about to use it.
//!
//! NCCL registers every window with us, also in a job that only runs collectives on them.

use std::sync::{Arc, OnceLock};

use putlane_core::group::Vote;
use putlane_core::memory::region::Span;
use putlane_platform::Result;
use putlane_platform::log::{self, Topic};

use super::map::Map;
use super::member::Group;
use super::target::{Target, Unmapped};
use super::window::{self, Offered};
use putlane_platform::os::wait::Waiter;

pub struct QueuedWindow {
    pub map: Map,
    /// By rank: what each member has offered.
    votes: Vec<Vote>,
    targets: OnceLock<Result<Vec<Target>>>,
    _unmapped: Unmapped,
}

impl QueuedWindow {
    /// Registers a window, together with all other members.
    ///
    /// # Safety
    /// The memory must stay valid until the map has been revoked or dropped.
    pub unsafe fn register(group: &Arc<Group>, span: Span) -> Result<Self> {
        let _alone = group.begin_collective()?;
        // SAFETY: the caller's promise.
        let Offered { map, votes, .. } =
            unsafe { window::offer(group, span, &mut Waiter::new(group.timeout)) }?;
        Ok(Self { _unmapped: Unmapped(map.region.kind()), map, votes, targets: OnceLock::new() })
    }

    /// The way to each rank's part. The first call may make a context and waits for that, so its caller must hold no lock.
    pub fn targets(&self) -> Result<&[Target]> {
        let route = || {
            // Without a context, host memory and signals to other ranks still work.
            if let Err(error) = self.prepare() {
                log::notice(
                    Topic::Trouble("windows"),
                    format_args!("ncclPutSignal and GIN will fail: {error}"),
                );
            }
            window::find_targets(&self.map, &self.votes).map_err(|error| self.map.group.fail(error))
        };
        self.targets.get_or_init(route).as_deref().map_err(Clone::clone)
    }

    fn prepare(&self) -> Result<()> {
        let Map { group, region } = &self.map;
        group.prepare(region)?;
        let Some(access) = region.gpu_access() else { return Ok(()) };
        group.state().links.streams.prepare(access.resolve(region.span()).0)
    }
}
