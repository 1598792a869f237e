//! What joins a connection to its peer: the socket, the segment and, between machines, a UCX endpoint.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use putlane_core::channel::{self, Wire};
use putlane_core::greeting::{Introduction, Notice};
use putlane_core::put::Terms;
use putlane_core::sync::AtomicU64;

use super::copies::Copies;
use super::memory::Regions;
use crate::host::{Puller, Segment, Side};
use crate::ucx::Endpoint;
use crate::{Error, ErrorKind, Result, Runtime};
use putlane_platform::os::socket::{Frame, FrameSocket, MAX_FRAME};

/// How often a busy connection reads its socket.
const LISTEN_PERIOD: Duration = Duration::from_millis(1);
/// A peer's last data may still be on its way when its socket closes.
const LOSS_GRACE: Duration = Duration::from_millis(250);
/// After this long without a call, a connection counts as idle.
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// Close to the wrap, so that every job of some length exercises it.
const FIRST_ID: u32 = u32::MAX - 1023;

/// How records reach the peer.
#[derive(Clone, Copy, Debug)]
pub enum ControlPath {
    SharedMemory,
    /// Through the device with this number.
    Ucx(usize),
}

pub struct Link {
    pub runtime: Arc<Runtime>,
    pub peer: String,
    pub(super) side: Side,
    /// `None` on one machine, and after a failure.
    pub(super) ucx: Option<Endpoint>,
    /// On a receiver that can pull from its sender.
    pub(super) puller: Option<Puller>,
    pub(super) regions: Regions,
    pub(super) copies: Copies,
    pub(super) segment: Arc<Segment>,
    socket: FrameSocket,
    last_call: Instant,
    next_listen: Instant,
    brisk: bool,
    /// When and why the peer went away.
    loss: Option<(Instant, Error)>,
    failure: Option<Error>,
}

impl Link {
    pub fn new(runtime: Arc<Runtime>, socket: FrameSocket, segment: Segment, side: Side) -> Self {
        let (segment, now) = (Arc::new(segment), Instant::now());
        Self {
            copies: Copies::new(runtime.clone(), segment.clone()),
            runtime,
            peer: "(not yet introduced)".into(),
            side,
            ucx: None,
            puller: None,
            regions: Regions::default(),
            segment,
            socket,
            last_call: now,
            next_listen: now,
            brisk: false,
            loss: None,
            failure: None,
        }
    }

    /// The listener's answer to a knock.
    pub fn welcome(&mut self, path: ControlPath) -> Result<()> {
        let (name, ucx_address) = (self.runtime.name.clone(), self.open(path)?);
        let descriptor = self.ucx.is_none().then(|| self.segment.share()).transpose()?;
        let us = Introduction { name: &name, ucx_address: &ucx_address };
        self.tell(Notice::Welcome(us, self.segment.staging_bytes()), descriptor);
        Ok(())
    }

    /// The connecting side's answer to a welcome.
    pub fn say_hello(&mut self, path: ControlPath, peer: Introduction) -> Result<()> {
        let (name, ucx_address) = (self.runtime.name.clone(), self.open(path)?);
        self.meet(peer)?;
        self.tell(Notice::Hello(Introduction { name: &name, ucx_address: &ucx_address }), None);
        Ok(())
    }

    /// True once the hello has come.
    pub fn await_hello(&mut self) -> Result<bool> {
        let Some(frame) = self.next_notice() else { return self.require_peer().map(|()| false) };
        match Notice::decode(&frame.bytes)? {
            Notice::Hello(peer) => self.meet(peer).map(|()| true),
            _ => Err(putlane_core::Error::Protocol("it did not answer with a hello").into()),
        }
    }

    /// Returns our UCX address, if the path needs one.
    fn open(&mut self, path: ControlPath) -> Result<Vec<u8>> {
        let ControlPath::Ucx(device) = path else { return Ok(Vec::new()) };
        let endpoint = Endpoint::new(self.runtime.ucx_context(device)?, self.segment.clone(), self.side)?;
        self.ucx.insert(endpoint).address()
    }

    fn meet(&mut self, peer: Introduction) -> Result<()> {
        self.peer = peer.name.into();
        self.ucx.as_mut().map_or(Ok(()), |endpoint| endpoint.connect(peer.ucx_address))
    }

    pub(super) fn terms(&self) -> Terms {
        Terms { staging_bytes: self.segment.staging_bytes(), first_id: FIRST_ID }
    }

    /// Sends a notice, now or when the socket has room.
    pub(super) fn tell(&mut self, notice: Notice, descriptor: Option<OwnedFd>) {
        // Most notices are short, and those sent from a data path must not allocate.
        let (mut short, mut long) = ([0; 1024], Vec::new());
        let encoded = notice.encode(&mut short).or_else(|_| {
            long.resize(MAX_FRAME, 0);
            notice.encode(&mut long)
        });
        if let Err(cause) = encoded.map_err(Error::from).and_then(|bytes| self.socket.send(bytes, descriptor))
        {
            self.lose(cause);
        }
    }

    /// The next notice. The peer's failure or disappearance is noted instead.
    pub(super) fn next_notice(&mut self) -> Option<Frame> {
        let frame =
            self.socket.receive().and_then(|frame| match frame.as_ref().map(|f| Notice::decode(&f.bytes)) {
                Some(Ok(Notice::Failure(reason))) => {
                    // This says more than a broken pipe that was noticed first.
                    self.loss = None;
                    Err(Error::new(ErrorKind::Remote, reason).during("it failed"))
                }
                Some(Err(error)) => Err(error.into()),
                _ => Ok(frame),
            });
        let frame = frame.map_err(|cause| self.lose(cause)).ok()?;
        // A peer that takes nothing more may still have left notices for us.
        self.send_queued();
        frame
    }

    /// Sends what the socket takes, and returns how many notices still wait for a peer that lives.
    pub(super) fn flush_notices(&mut self) -> usize {
        self.send_queued();
        if self.is_lost() || self.failure.is_some() { 0 } else { self.socket.backlog(self.ucx.is_some()) }
    }

    fn send_queued(&mut self) {
        if let Err(cause) = self.socket.flush() {
            self.lose(cause);
        }
    }

    /// Starts a data-path call. True if it is time to read notices.
    pub(super) fn begin_call(&mut self) -> bool {
        self.last_call = Instant::now();
        if self.ucx.is_some() && !self.brisk {
            self.brisk = true;
            self.runtime.janitor.wake();
        }
        let due = self.last_call >= self.next_listen;
        if due {
            self.next_listen = self.last_call + LISTEN_PERIOD;
        }
        due
    }

    /// Lets UCX send and receive.
    pub(super) fn pump(&mut self) {
        self.pump_up_to(1);
    }

    /// Sends the records that wait, and receives all that has come, within reason.
    pub(super) fn pump_all(&mut self) {
        self.ucx.as_mut().map(Endpoint::flush);
        self.pump_up_to(4);
    }

    /// Whether reading its socket is work that a copy thread can take over.
    pub(super) fn can_be_relieved(&self) -> bool {
        self.runtime.copy_threads > 0 && self.ucx.as_ref().is_some_and(|ucx| ucx.context().is_one_socket)
    }

    fn pump_up_to(&mut self, rounds: usize) {
        let Some(endpoint) = &mut self.ucx else { return };
        (0..rounds).all(|_| endpoint.progress());
        if let Some(fault) = endpoint.fault().filter(|_| self.loss.is_none()).cloned() {
            self.lose(fault);
        }
    }

    /// Pushes out what was held back for batching. True once no record waits on this side.
    pub(super) fn flush(&mut self) -> Result<bool> {
        self.copies.kick()?;
        Ok(self.ucx.as_mut().is_none_or(Endpoint::flush))
    }

    pub(super) fn is_idle(&self) -> bool {
        self.last_call.elapsed() > IDLE_AFTER
    }

    pub(super) fn wants_brisk_visits(&mut self) -> bool {
        if self.brisk && self.is_idle() {
            self.brisk = false;
            self.ucx.iter_mut().for_each(Endpoint::trim);
        }
        self.brisk
    }

    pub(super) fn is_lost(&self) -> bool {
        self.loss.is_some()
    }

    /// It is an error as soon as the peer is known to be lost.
    pub(super) fn require_peer(&self) -> Result<()> {
        self.loss.as_ref().map_or(Ok(()), |(_, cause)| Err(self.lost(cause)))
    }

    /// For a call that must answer "not yet": it is an error if the peer will never help.
    pub(super) fn check_peer(&self) -> Result<()> {
        match &self.loss {
            Some((since, cause)) if since.elapsed() > LOSS_GRACE => Err(self.lost(cause)),
            _ => Ok(()),
        }
    }

    pub(super) fn failure(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Ends the connection and tells the peer why. No put of the peer's lands through UCX afterwards.
    pub fn fail(&mut self, error: Error) -> Error {
        if self.failure.is_none() {
            self.tell(Notice::Failure(&error.to_string()), None);
            self.socket.hang_up();
            self.ucx = None;
        }
        self.failure.get_or_insert(error).clone()
    }

    pub(super) fn lose(&mut self, cause: Error) {
        self.loss.get_or_insert((Instant::now(), cause));
    }

    fn lost(&self, cause: &Error) -> Error {
        let lane = if self.ucx.is_some() { "ucx" } else { "shm" };
        Error::new(ErrorKind::Remote, format_args!("lost peer {} on lane {lane}: {cause}", self.peer))
    }
}

impl Wire for Link {
    fn inbox(&self) -> &[AtomicU64] {
        self.segment.inbox(self.side)
    }

    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        match &mut self.ucx {
            Some(endpoint) => endpoint.add_record(at, record),
            None => {
                channel::store(self.segment.inbox(self.side.other()), at, record);
                true
            }
        }
    }
}
