//! What joins one end of a connection to its peer: the control socket, the segment and a lane.

use std::sync::Arc;
use std::time::Duration;

use putlane_core::Error as CoreError;
use putlane_core::channel::Wire;
use putlane_core::control::{ControlMessage, PeerInfo};
use putlane_core::put::Terms;
use putlane_core::sync::AtomicU64;
use putlane_platform::host::{Segment, Side};
use putlane_platform::os::clock;
use putlane_platform::os::socket::FrameSocket;
use putlane_platform::{Error, Result};

use super::control::Control;
use crate::copies::Copies;
use crate::lane::{Fabric, Lane};
use crate::memory::FabricId;
use crate::runtime::Runtime;

/// Close to the wrap, so that every job of some length exercises it.
const FIRST_ID: u32 = u32::MAX - 1023;
/// How often the janitor pumps a lane that has been used lately.
pub(super) const PUMP_PERIOD: Duration = Duration::from_millis(5);

pub struct Link {
    pub(super) lane: Box<dyn Lane>,
    pub(super) copies: Copies,
    pub(super) segment: Arc<Segment>,
    pub(super) control: Control,
    pub(super) fabric: Arc<dyn Fabric>,
    side: Side,
    /// Whether the janitor is pumping the lane.
    is_pumped: bool,
    pub(super) runtime: Arc<Runtime>,
}

impl Link {
    /// Opens our end of the lane. If that fails, the peer is told why.
    pub fn open(
        runtime: &Arc<Runtime>,
        socket: FrameSocket,
        id: FabricId,
        segment: Segment,
        side: Side,
    ) -> Result<Self> {
        let (segment, mut control) = (Arc::new(segment), Control::new(socket, id.0));
        let opened = runtime.fabric(id).and_then(|fabric| Ok((fabric.open(segment.clone(), side)?, fabric)));
        let (lane, fabric) = opened.map_err(|error| control.fail(error))?;
        let copies = Copies::new(runtime.resources.clone(), segment.clone());
        Ok(Self { lane, copies, segment, control, fabric, side, is_pumped: false, runtime: runtime.clone() })
    }

    /// The listener's answer to a knock.
    pub fn welcome(&mut self) -> Result<()> {
        let descriptor = self.control.lane.is_local().then(|| self.segment.share()).transpose()?;
        let us = PeerInfo { name: &self.runtime.name, lane_address: &self.lane.address()? };
        self.control.tell(ControlMessage::Welcome(us, self.segment.staging_bytes()), descriptor);
        Ok(())
    }

    /// The connecting side's answer to a welcome.
    pub fn say_hello(&mut self, peer: PeerInfo) -> Result<()> {
        let us = PeerInfo { name: &self.runtime.name, lane_address: &self.lane.address()? };
        self.control.peer = peer.name.into();
        self.lane.connect(peer.lane_address)?;
        self.control.tell(ControlMessage::Hello(us), None);
        Ok(())
    }

    /// True once the hello has come.
    pub fn await_hello(&mut self) -> Result<bool> {
        let mut hello = None;
        let has_read = self.control.read_one(|message, _| {
            if let ControlMessage::Hello(peer) = message {
                hello = Some((peer.name.to_owned(), self.lane.connect(peer.lane_address)));
            }
            Ok(None)
        });
        if let Some((name, connected)) = hello {
            self.control.peer = name;
            return connected.map(|()| true);
        }
        self.control.settle()?;
        self.control.require_peer()?;
        if has_read { Err(CoreError::Protocol("it did not answer with a hello").into()) } else { Ok(false) }
    }

    /// Ends the connection and tells the peer why. No put of the peer's lands through the lane afterwards.
    pub fn fail(&mut self, error: Error) -> Error {
        let error = self.control.fail(error);
        self.lane.sever();
        error
    }

    pub(super) fn terms(&self) -> Terms {
        Terms { staging_bytes: self.segment.staging_bytes(), first_id: FIRST_ID }
    }

    /// Starts a data-path call. True if it is time to read the control socket.
    #[inline]
    pub(super) fn begin_call(&mut self) -> bool {
        if !self.is_pumped && self.lane.holds_output() {
            self.is_pumped = true;
            self.runtime.janitor.wake();
        }
        self.control.liveness.begin_call(clock::now()) && !self.control.is_watched
    }

    /// Lets the lane send and receive.
    pub(super) fn pump(&mut self, rounds: usize) {
        if let Some(fault) = self.lane.pump(rounds)
            && self.control.liveness.loss().is_none()
        {
            self.control.lose(fault.clone());
        }
    }

    /// Pushes out what was held back to go together. True once no record waits on this side.
    #[inline]
    pub(super) fn flush(&mut self) -> Result<bool> {
        self.copies.kick()?;
        Ok(self.lane.flush())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.control.liveness.is_idle(clock::now())
    }

    /// When the janitor should come again.
    pub(super) fn next_visit(&mut self) -> Option<Duration> {
        if self.is_pumped && self.is_idle() {
            self.is_pumped = false;
            self.lane.trim();
        }
        self.is_pumped.then_some(PUMP_PERIOD)
    }
}

impl Wire for Link {
    #[inline]
    fn inbox(&self) -> &[AtomicU64] {
        self.segment.inbox(self.side)
    }

    #[inline]
    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        self.lane.write_record(at, record)
    }
}
