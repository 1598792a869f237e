//! What every end of a connection has, whatever its lane: the control socket, the regions shared over it, and local
//! copies.

use std::sync::Arc;

use putlane_core::base::lanes::LaneId;
use putlane_core::link::ring_budget::Share;
use putlane_core::link::silence::Waiting;
use putlane_core::put::ring::route::Refusal;
use putlane_platform::os::clock;
use putlane_platform::settings::SMALLEST_STAGING;
use putlane_platform::{lock, log};

use super::control::Control;
use super::exports::Exports;
use super::imports::Imports;
use crate::memory::FabricId;
use crate::memory::copies::Copies;
use crate::runtime::resources::Resources;
use crate::runtime::stats::Tally;

/// Close to the wrap, so that every job of some length exercises it.
pub const FIRST_ID: u32 = u32::MAX - 1023;

pub struct Link {
    /// A receiver has none.
    pub imports: Imports,
    /// A sender has none.
    pub exports: Exports,
    pub copies: Copies,
    /// Whether its caller has GPU copies to start besides those.
    pub has_gpu_work: bool,
    pub control: Control,
    pub fabric: FabricId,
    pub tally: Tally,
    pub _lease: Option<RingLease>,
    pub resources: Arc<Resources>,
}

/// A staging ring's share of the runtime's pinned memory.
pub struct RingLease {
    share: Share,
    resources: Arc<Resources>,
}

impl RingLease {
    pub fn take(resources: &Arc<Resources>) -> Self {
        Self { share: lock(&resources.ring_budget).take(), resources: resources.clone() }
    }

    /// The ring's size.
    pub fn bytes(&self) -> u32 {
        self.share.of(self.resources.settings.staging_bytes).max(SMALLEST_STAGING)
    }
}

impl Drop for RingLease {
    fn drop(&mut self) {
        lock(&self.resources.ring_budget).give_back(self.share);
    }
}

impl Link {
    /// Starts a data-path call on rings. True if it is time to read the control socket.
    #[inline]
    pub fn begin_call(&mut self) -> bool {
        let now = clock::now();
        let is_due = self.control.liveness.begin_call(now);
        if is_due {
            self.control.check_silence(now);
        }
        self.control.waiting = Waiting::Nothing;
        is_due && !self.control.is_watched
    }

    /// Counts a message that is sent, and logs the first on each lane, with the reason if a better one was refused.
    #[inline]
    pub fn count_message(&mut self, lane: LaneId, len: u64, refusal: Option<Refusal>) {
        self.control.data_lane = lane;
        if self.tally.count_message(lane, len) {
            self.log_choice(lane, refusal);
        }
    }

    #[cold]
    fn log_choice(&self, lane: LaneId, refusal: Option<Refusal>) {
        // Why the peer is reached through a network was logged when the connection was made.
        let reason =
            refusal.filter(|_| lane.is_local()).map(|reason| format!(", since {reason}")).unwrap_or_default();
        let (peer, remarks) = (&self.control.peer, self.tally.remarks.concat());
        log::info(format_args!("sending to {peer} on lane {}{remarks}{reason}", lane.name()));
    }

    /// Whether the program has made no call on this end for a while.
    pub fn is_idle(&self) -> bool {
        self.control.liveness.is_idle(clock::now())
    }
}
