//! A link with its segment and its lane.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use putlane_core::base::sync::AtomicU64;
use putlane_core::put::ring::Terms;
use putlane_core::put::ring::channel::Wire;
use putlane_platform::Result;
use putlane_platform::host::{Segment, Side};

use crate::link::path::PUMP_PERIOD;
use crate::link::{FIRST_ID, Link};
use crate::ring::Lane;

/// Copies that one connection keeps in flight.
pub const PIECES: usize = 32;

pub struct RingLink {
    pub(super) lane: Box<dyn Lane>,
    pub(super) link: Link,
    pub(super) segment: Arc<Segment>,
    side: Side,
    /// Whether the janitor is pumping the lane.
    is_pumped: bool,
}

impl RingLink {
    pub fn new(link: Link, lane: Box<dyn Lane>, segment: Arc<Segment>, side: Side) -> Self {
        Self { lane, link, segment, side, is_pumped: false }
    }

    pub(super) fn terms(&self) -> Terms {
        Terms { staging_bytes: self.segment.staging_bytes(), first_id: FIRST_ID }
    }

    pub(super) fn shared_segment(&self) -> Option<Arc<Segment>> {
        self.link.control.lane.is_local().then(|| self.segment.clone())
    }

    /// As [`Link::begin_call`].
    #[inline]
    pub(super) fn begin_call(&mut self) -> bool {
        if !self.is_pumped && self.lane.holds_output() {
            self.is_pumped = true;
            self.link.janitor.wake();
        }
        self.link.begin_call()
    }

    /// Lets the lane send and receive.
    pub(super) fn pump(&mut self, rounds: usize) {
        self.link.control.note_fault(self.lane.pump(rounds));
    }

    /// For a call that is about to answer "not yet".
    pub(super) fn wait_for_peer(&mut self) -> Result<()> {
        self.pump(1);
        self.link.control.check_peer()
    }

    /// Pushes out what was held back to go together. True once no record waits on this side.
    #[inline]
    pub(super) fn flush(&mut self) -> bool {
        self.lane.flush()
    }

    /// Whether the receiver may have put a buffer that it had posted to another use. On one machine the segment shows
    /// that at once, while the socket is read only now and then.
    #[inline]
    pub(super) fn has_lost_receiver(&self) -> bool {
        self.segment.closed().load(Ordering::Acquire) != 0 || self.link.control.liveness.loss().is_some()
    }

    pub(super) fn sever(&mut self) {
        if self.side == Side::Receiver {
            self.segment.closed().store(1, Ordering::SeqCst);
        }
        self.lane.sever(&mut self.link.copies);
    }

    /// When the janitor should come again.
    pub(super) fn next_visit(&mut self) -> Option<Duration> {
        if self.is_pumped && self.link.is_idle() {
            self.is_pumped = false;
            self.lane.trim();
        }
        self.is_pumped.then_some(PUMP_PERIOD)
    }
}

impl Wire for RingLink {
    #[inline]
    fn inbox(&self) -> &[AtomicU64] {
        self.segment.inbox(self.side)
    }

    #[inline]
    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        self.lane.write_record(at, record)
    }
}
