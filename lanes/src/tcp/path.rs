//! The two paths on `tcp`, each of which is an end of the core's on a [`TcpMachine`].

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use putlane_core::base::lanes::LaneId;
use putlane_core::base::time::Instant;
use putlane_core::compress::Effort;
use putlane_core::memory::region::RegionKey;
use putlane_core::put::Sizes;
use putlane_core::put::stream::{End, Matching, Pace, Reading, Receiver, ReceiverRings, Sender, Sight};
use putlane_platform::host::Side;
use putlane_platform::os::clock;
use putlane_platform::os::pages::Pages;
use putlane_platform::{Error, Result, lock};

use super::machine::TcpMachine;
use super::resources::TcpResources;
use crate::link::control::Until;
use crate::link::path::{Described, Path, ReceivePath, SendPath};
use crate::link::{FIRST_ID, Link};
use crate::memory::copies::LocalBuffer;

pub type TcpSender = TcpPath<Sender<TcpMachine>>;
pub type TcpReceiver = TcpPath<Receiver<TcpMachine>>;

pub struct TcpPath<E> {
    protocol: E,
    machine: TcpMachine,
    /// For a sender that compresses while the wire is the limit: its decision, and what it last saw of its sockets.
    pacing: Option<(Pace, Sight)>,
    /// A receiver's holding ring and bounce ring, which are dropped after its data sockets.
    pages: Option<Pages>,
    /// Whether a receive was posted since those were last trimmed.
    is_used: bool,
}

impl TcpSender {
    /// It takes the sizes of the receiver's staging ring and of its own, and the receiver's threads for compression.
    pub fn new(
        link: Link,
        resources: Arc<TcpResources>,
        staging_bytes: [u32; 2],
        their_threads: u8,
    ) -> Result<Self> {
        let (threads, setting) =
            (resources.coding_threads().min(their_threads), resources.acceptors.settings.compress);
        let mut machine = TcpMachine::new(link, resources, Side::Sender, Vec::new())?;
        let (compression, effort, pacing) = match setting {
            _ if threads == 0 => ("", None, None),
            None => (
                ", compressed while the wire is the limit",
                None,
                Some((Pace::new(threads), Sight::default())),
            ),
            Some(_) => (", compressed", Some(Effort::Fast), None),
        };
        let encryption = if machine.control_socket.is_sealed() { ", encrypted" } else { "" };
        machine.link.tally.remarks = [compression, encryption];
        machine.data_sockets.coding.set_effort(effort);
        Ok(Self {
            protocol: Sender::new(staging_bytes, FIRST_ID),
            machine,
            pacing,
            pages: None,
            is_used: false,
        })
    }

    /// Decides anew how hard to compress, if that is due.
    #[inline]
    fn pace(&mut self) {
        let (now, sockets) = (self.machine.now, &self.machine.data_sockets);
        let Some((pace, sight)) = self.pacing.as_mut().filter(|(pace, _)| pace.is_due(now)) else { return };
        let written = sockets.coding.written.load(Relaxed);
        // A flow of short messages must not pay for looks at idle sockets.
        if written != sight.written || sight.flows.iter().any(|flow| flow.unacknowledged > 0) {
            sockets.look_at(sight);
        }
        (sight.written, sight.encoded) = (written, sockets.coding.take_encoded());
        sockets.coding.set_effort(pace.look(now, sight, &mut lock(&sockets.resources.gauge)));
    }
}

impl TcpReceiver {
    /// Data sockets are offered at `addresses`.
    pub fn new(
        mut link: Link,
        resources: Arc<TcpResources>,
        staging_bytes: u32,
        addresses: Vec<IpAddr>,
    ) -> Result<Self> {
        let rings = ReceiverRings { staging_bytes, polled_up_to: link.resources.profile.polled_up_to };
        let pages = Pages::new(rings.host_bytes()).map_err(|error| link.control.fail(error))?;
        let (protocol, machine) = (
            Receiver::new(rings, pages.address(), FIRST_ID),
            TcpMachine::new(link, resources, Side::Receiver, addresses)?,
        );
        Ok(Self { protocol, machine, pacing: None, pages: Some(pages), is_used: false })
    }

    /// Checks, for a call that is about to answer "not yet", that the peer may still help.
    fn wait_for_peer(&mut self) -> Result<()> {
        match self.protocol.loss(&self.machine) {
            None if self.protocol.is_landing() => Ok(()),
            loss => self.check_peer(loss),
        }
    }
}

impl<E: End<TcpMachine> + Send> TcpPath<E> {
    /// It is an error if the peer is lost, for this cause or another.
    #[inline]
    fn check_peer(&mut self, loss: Option<Error>) -> Result<()> {
        let Some(cause) = loss else { return self.machine.link.control.check_peer() };
        // The peer may have said why.
        self.take_control_messages(Until::Drained);
        self.machine.link.control.lose(cause);
        self.machine.link.control.require_peer()
    }

    /// Reads all that has come, for a caller that has nobody to return an error to.
    fn read_everything(&mut self) {
        // A path that has been severed has failed or is being dropped, and must write no buffer.
        if self.machine.link.control.failure().is_ok()
            && let Err(error) = self.protocol.listen(&mut self.machine, Reading::Everything)
        {
            self.fail(error);
        }
    }

    fn take_control_messages(&mut self, until: Until) {
        let Link { control, imports, .. } = &mut self.machine.link;
        if let Some(mailbox) = control.mailbox_mut().filter(|mailbox| mailbox.ending.is_none()) {
            mailbox.ending = self.protocol.ending().cloned();
        }
        let takes_regions = self.machine.side == Side::Sender;
        control.read(
            until,
            |message, _| if takes_regions { imports.hear(message, None, |_| Ok(())) } else { Ok(None) },
        );
        imports.forget_revoked(drop);
    }
}

impl<E: End<TcpMachine> + Send> Path for TcpPath<E> {
    fn link(&mut self) -> &mut Link {
        &mut self.machine.link
    }

    fn begin_call(&mut self) {
        let (now, control) = (clock::now(), &mut self.machine.link.control);
        self.machine.now = now;
        if control.liveness.begin_call(now) {
            if !control.is_watched {
                if !self.protocol.is_behind() {
                    self.read_everything();
                }
                self.take_control_messages(Until::Drained);
            }
            self.check_silence(now);
        }
    }

    fn control_socket(&mut self) -> Result<BorrowedFd<'_>> {
        Ok(self.machine.control_socket.as_fd())
    }

    fn read_control(&mut self, until: Until) {
        self.machine.now = clock::now();
        self.read_everything();
        self.take_control_messages(until);
    }

    fn send_control(&mut self) -> u64 {
        self.protocol.send_control_messages(&mut self.machine)
    }

    fn check_silence(&mut self, now: Instant) {
        let patience = self.machine.link.control.patience;
        self.machine.now = now;
        self.protocol.watch(&mut self.machine, patience);
    }

    fn sever(&mut self) {
        let copies = self.protocol.sever(&mut self.machine);
        self.machine.control_socket.hang_up();
        self.machine.link.copies.drain(copies);
    }

    fn tend(&mut self) -> Option<Duration> {
        if self.machine.link.is_idle() {
            if self.protocol.needs_tending() {
                self.read_everything();
            }
            self.machine.control_socket.trim();
            if let Some(pages) = self.pages.as_mut().filter(|_| self.is_used && self.protocol.is_drained()) {
                self.is_used = false;
                pages.trim();
            }
        }
        None
    }
}

impl SendPath for TcpSender {
    fn send(&mut self, source: LocalBuffer, tag: i32, order: Matching) -> Result<Option<u32>> {
        self.machine.link.control.failure()?;
        self.pace();
        let id = self.protocol.send(&mut self.machine, source, tag, order)?;
        match id {
            Some(_) => self.machine.link.count_message(LaneId::Tcp, source.len, None),
            None => self.check_peer(self.protocol.ending().cloned())?,
        }
        Ok(id)
    }

    fn test(&mut self, id: u32) -> Result<bool> {
        self.machine.link.control.failure()?;
        self.pace();
        self.protocol.progress(&mut self.machine)?;
        let is_done = self.protocol.is_done(id);
        if !is_done {
            self.check_peer(self.protocol.ending().cloned())?;
        }
        Ok(is_done)
    }

    fn leave_confirmation_to_user(&mut self) {
        self.protocol.leave_confirmation_to_user();
    }

    fn uses(&self, region: RegionKey, _: u32) -> bool {
        self.protocol.open_sources().any(|source| source.region == region)
    }
}

impl ReceivePath for TcpReceiver {
    fn post(&mut self, buffers: &[Described], _: bool) -> Result<Option<u32>> {
        self.machine.link.control.failure()?;
        self.is_used = true;
        let id = self.protocol.post(buffers.iter().map(|&(sink, target)| (sink, target.tag)))?;
        if id.is_none() {
            self.protocol.listen(&mut self.machine, Reading::Needed)?;
            self.wait_for_peer()?;
        }
        Ok(id)
    }

    fn test(&mut self, id: u32) -> Result<Option<Sizes>> {
        self.machine.link.control.failure()?;
        self.protocol.listen(&mut self.machine, Reading::Needed)?;
        let sizes = self.protocol.take(id)?;
        if sizes.is_none() {
            self.wait_for_peer()?;
        }
        Ok(sizes)
    }

    fn uses(&self, region: RegionKey) -> bool {
        self.protocol.open_sinks().any(|buffer| buffer.region == region)
    }
}
