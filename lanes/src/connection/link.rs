//! What every end of a connection has, whatever its lane: the control socket and its local copies.

use std::sync::Arc;

use putlane_platform::os::clock;

use super::control::Control;
use crate::copies::Copies;
use crate::memory::Exporter;
use crate::runtime::Runtime;

/// Close to the wrap, so that every job of some length exercises it.
pub const FIRST_ID: u32 = u32::MAX - 1023;

pub struct Link {
    pub copies: Copies,
    pub control: Control,
    pub fabric: Arc<dyn Exporter>,
    pub runtime: Arc<Runtime>,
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
