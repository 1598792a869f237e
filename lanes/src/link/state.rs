//! What every end of a connection has, whatever its lane: the control socket and its local copies.

use std::sync::Arc;

use putlane_core::link::ring_budget::Share;
use putlane_platform::lock;
use putlane_platform::os::clock;
use putlane_platform::settings::SMALLEST_STAGING;

use super::control::Control;
use crate::memory::copies::Copies;
use crate::memory::{Exporter, Registry};
use crate::runtime::janitor::Janitor;
use crate::runtime::resources::Resources;
use crate::runtime::stats::Tally;

/// Close to the wrap, so that every job of some length exercises it.
pub const FIRST_ID: u32 = u32::MAX - 1023;

pub struct Link {
    pub copies: Copies,
    pub control: Control,
    pub fabric: Arc<dyn Exporter>,
    pub tally: Tally,
    pub _lease: Option<RingLease>,
    pub registry: Arc<Registry>,
    pub resources: Arc<Resources>,
    pub janitor: Arc<Janitor>,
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
    /// Starts a data-path call. True if it is time to read the control socket.
    #[inline]
    pub fn begin_call(&mut self) -> bool {
        let now = clock::now();
        let is_due = self.control.liveness.begin_call(now);
        if is_due {
            self.control.check_silence(now);
        }
        is_due && !self.control.is_watched
    }

    pub fn is_idle(&self) -> bool {
        self.control.liveness.is_idle(clock::now())
    }
}
