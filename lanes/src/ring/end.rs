//! One end of a connection on rings, as the core's sender and receiver both see it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use putlane_core::base::sync::AtomicU64;
use putlane_core::link::silence::Waiting;
use putlane_core::put::ring::channel::{self, Wire};
use putlane_core::put::ring::{RingTerms, Transport};
use putlane_platform::host::{Segment, Side};
use putlane_platform::{Error, Result};

use super::shm::ShmLane;
use super::ticket::PieceTicket;
use super::ucx::UcxLane;
use crate::link::path::PUMP_PERIOD;
use crate::link::{FIRST_ID, Link};
use crate::runtime::janitor::Janitor;

/// Copies that one connection keeps in flight.
pub const PIECES: usize = 32;

/// What carries the records. No call of a lane waits for the peer, and `None` or false means "not yet".
pub enum Lane {
    /// Both ends map the segment, and nothing is ever held back.
    Shm(ShmLane),
    /// Each end has its own segment, into which the lane writes what arrives while it is pumped.
    Ucx(Box<UcxLane>),
}

pub struct RingEnd {
    pub lane: Lane,
    pub link: Link,
    pub segment: Arc<Segment>,
    side: Side,
    janitor: Arc<Janitor>,
    /// Whether the janitor is pumping the lane.
    is_pumped: bool,
}

impl RingEnd {
    pub fn new(link: Link, lane: Lane, segment: Arc<Segment>, side: Side, janitor: Arc<Janitor>) -> Self {
        Self { lane, link, segment, side, janitor, is_pumped: false }
    }

    pub(super) fn terms(&self) -> RingTerms {
        RingTerms { staging_bytes: self.segment.staging_bytes(), first_id: FIRST_ID }
    }

    /// Starts a data-path call, whose output UCX may still hold when the program has stopped calling. True if it is
    /// time to read the control socket.
    #[inline]
    pub(super) fn begin_call(&mut self) -> bool {
        if !self.is_pumped && matches!(self.lane, Lane::Ucx(_)) {
            self.is_pumped = true;
            self.janitor.wake();
        }
        self.link.begin_call()
    }

    /// Lets the lane send and receive, for at most so many rounds.
    #[inline]
    pub(super) fn pump(&mut self, rounds: usize) {
        if let Lane::Ucx(ucx) = &mut self.lane {
            self.link.control.note_fault(ucx.pump(rounds));
        }
    }

    /// Checks, for a call that is about to answer "not yet", that the peer may still help.
    pub(super) fn wait_for_peer(&mut self) -> Result<()> {
        self.pump(1);
        self.note_waiting()
    }

    /// Does the same, without the lane's progress.
    pub(super) fn note_waiting(&mut self) -> Result<()> {
        self.link.control.waiting =
            if self.side == Side::Sender { Waiting::ToSend } else { Waiting::ToReceive };
        self.link.control.check_peer()
    }

    /// Whether the receiver may have put a buffer that it had posted to another use. On one machine the segment shows
    /// that at once, while the socket is read only now and then.
    #[inline]
    pub(super) fn has_lost_receiver(&self) -> bool {
        self.segment.closed().load(Ordering::Acquire) != 0 || self.link.control.liveness.loss().is_some()
    }

    /// Cuts the lane without the peer's help. It reads no source afterwards, and lands none of the peer's puts.
    pub(super) fn sever(&mut self) {
        if self.side == Side::Receiver {
            self.segment.closed().store(1, Ordering::SeqCst);
        }
        match &mut self.lane {
            // The GPU imports stay until the end is dropped, since unmapping one may wait for the application's
            // kernels.
            Lane::Shm(shm) => shm.grant = None,
            Lane::Ucx(ucx) => ucx.sever(&mut self.link.copies),
        }
    }

    /// When the janitor should come again.
    pub(super) fn next_visit(&mut self) -> Option<Duration> {
        if let Lane::Ucx(ucx) = &mut self.lane
            && self.is_pumped
            && self.link.is_idle()
        {
            self.is_pumped = false;
            ucx.trim();
        }
        self.is_pumped.then_some(PUMP_PERIOD)
    }
}

impl Wire for RingEnd {
    #[inline]
    fn inbox(&self) -> &[AtomicU64] {
        self.segment.inbox(self.side)
    }

    #[inline]
    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        match &mut self.lane {
            Lane::Shm(_) => {
                channel::store(self.segment.inbox(self.side.other()), at, record);
                true
            }
            Lane::Ucx(ucx) => ucx.write_record(at, record),
        }
    }
}

impl Transport for RingEnd {
    type Error = Error;
    type Ticket = PieceTicket;

    #[inline]
    fn flush(&mut self) -> Result<bool> {
        Ok(match &mut self.lane {
            Lane::Shm(_) => true,
            Lane::Ucx(ucx) => ucx.flush(),
        })
    }
}
