//! The sending path through rings.

use std::sync::Arc;
use std::time::Duration;

use putlane_core::Error as CoreError;
use putlane_core::link::control::ControlMessage;
use putlane_core::put::ring::Sender;
use putlane_core::put::stream::Order;
use putlane_platform::host::{Segment, Side};
use putlane_platform::{Error, Result};

use super::link::{PIECES, RingLink};
use super::send_lane::SendingLane;
use crate::link::Link;
use crate::link::control::Until;
use crate::link::imports::Imports;
use crate::link::path::{Path, SendPath};
use crate::memory::copies::LocalBuffer;

/// Sends that may be waiting for their turn.
const SENDS: usize = 256;
/// In lines: far enough that the receiver's polling does not take the line back.
const CLAIM_AHEAD: u32 = 3;

pub struct RingSender {
    sender: Box<Sender<SendingLane, SENDS, PIECES>>,
    lane: SendingLane,
}

impl RingSender {
    pub fn new(rings: RingLink) -> Self {
        Self { sender: Box::new(Sender::new(rings.terms())), lane: SendingLane::new(rings) }
    }

    fn forget_revoked(&mut self) {
        if self.sender.is_idle() {
            self.lane.imports.forget_revoked(|region| self.lane.rings.lane.forget(region));
        }
    }

    fn abandon_copies(&mut self) {
        self.lane.rings.link.copies.drain(self.sender.abandon().filter_map(|ticket| ticket.local_copy()));
    }
}

impl Path for RingSender {
    fn link(&mut self) -> &mut Link {
        &mut self.lane.rings.link
    }

    fn begin_call(&mut self) {
        if self.lane.rings.begin_call() {
            self.read_control(Until::Drained);
        }
    }

    fn read_control(&mut self, until: Until) {
        self.lane.read_control(until);
        self.forget_revoked();
    }

    fn sever(&mut self) {
        self.abandon_copies();
        self.lane.rings.sever();
    }

    fn tend(&mut self) -> Option<Duration> {
        self.lane.rings.pump(1);
        let link = &self.lane.rings.link;
        if !self.lane.imports.is_empty() && !link.control.is_watched && link.is_idle() {
            self.lane.read_control(Until::Drained);
        }
        self.forget_revoked();
        self.lane.rings.next_visit()
    }

    fn close(&mut self) {
        // The janitor has long since pushed out whatever an idle lane held.
        if self.sender.is_idle() && !self.link().is_idle() {
            self.lane.rings.lane.linger();
        }
    }

    fn shared_segment(&self) -> Option<Arc<Segment>> {
        self.lane.rings.shared_segment()
    }

    /// Our copies into the peer's memory end before it hears of the failure.
    fn fail(&mut self, error: Error) -> Error {
        self.abandon_copies();
        let error = self.link().control.fail(error);
        self.sever();
        error
    }
}

impl SendPath for RingSender {
    fn send(&mut self, source: LocalBuffer, tag: i32, order: Order) -> Result<Option<u32>> {
        let id = self.sender.send(&mut self.lane, source, source.len, tag)?;
        if id.is_none() {
            self.lane.rings.wait_for_peer()?;
            if order == Order::Next && self.sender.expects_other_than(tag) {
                return Err(CoreError::OutOfOrder.into());
            }
        }
        Ok(id)
    }

    fn test(&mut self, id: u32) -> Result<bool> {
        self.sender.progress(&mut self.lane)?;
        let is_done = self.sender.is_done(id);
        if !is_done {
            self.lane.rings.wait_for_peer()?;
        }
        Ok(is_done)
    }

    fn is_done(&self, id: u32) -> bool {
        self.sender.is_done(id)
    }

    fn imports(&mut self) -> &mut Imports {
        &mut self.lane.imports
    }

    fn send_inline(&mut self, message: &[u8], tag: i32) -> Result<bool> {
        // On a network, a side that finished and closed before the receive was posted could lose the record.
        let lane = self.link().control.lane;
        let is_sent = lane.is_local() && self.sender.send_inline(&mut self.lane, message, tag)?.is_some();
        if is_sent {
            self.lane.count(lane, message.len() as u64, None);
            let coming = self.sender.word_ahead(&self.lane, CLAIM_AHEAD);
            self.lane.rings.segment.claim(Side::Receiver, coming);
        }
        Ok(is_sent)
    }

    fn allow_pulls(&mut self) -> Result<()> {
        if let Some(probe) = self.lane.rings.lane.grant_pulls()? {
            self.lane.has_granted_pulls = true;
            self.link().control.tell(ControlMessage::Pulls(probe), None);
        }
        Ok(())
    }
}
