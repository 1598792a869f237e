//! A connection's control socket. It stays open for messages, and its end tells each side that the other is gone.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};

use putlane_core::base::lanes::LaneId;
use putlane_core::base::time::{Duration, Instant};
use putlane_core::group::{self, Settling};
use putlane_core::link::control::{ControlMessage, MeshMessage};
use putlane_core::link::liveness::Liveness;
use putlane_platform::os::clock;
use putlane_platform::os::poller::Poller;
use putlane_platform::os::socket::{EnvelopeSocket, MAX_FRAME};
use putlane_platform::os::tcp::LinkWatch;
use putlane_platform::{Error, ErrorKind, Result};

/// A message that the connection only carries, for whoever uses it.
#[derive(Clone, Copy, Debug)]
pub enum UserMessage {
    Mesh(MeshMessage),
    Group(group::GroupMessage),
}

/// How far to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    Drained,
    UserMessage,
}

/// What an end answers to a message, if anything.
pub type Reply = Option<ControlMessage<'static>>;

pub struct Control {
    /// The peer's machine and process.
    pub peer: String,
    pub lane: LaneId,
    pub liveness: Liveness<Error>,
    /// Whether a poller watches the socket. Its owner must then be the only one to read, or it would miss arrivals.
    pub is_watched: bool,
    pub socket: EnvelopeSocket,
    /// `None` on one machine, and once the silence has been reported.
    watch: Option<LinkWatch>,
    for_user: VecDeque<UserMessage>,
    failure: Option<Error>,
}

impl Control {
    pub fn new(socket: EnvelopeSocket, lane: LaneId, link_timeout: Duration) -> Self {
        Self {
            watch: (!lane.is_local()).then(|| LinkWatch::new(socket.as_fd(), clock::now(), link_timeout)),
            peer: "(not yet introduced)".into(),
            lane,
            liveness: Liveness::new(clock::now()),
            is_watched: false,
            socket,
            for_user: VecDeque::with_capacity(4),
            failure: None,
        }
    }

    pub fn watch(&mut self, poller: &Poller, token: usize) -> Result<()> {
        self.is_watched = true;
        poller.watch(self.socket.as_fd(), token, self.lane == LaneId::Tcp)
    }

    /// Sends a message, now or when the socket has room.
    pub fn tell(&mut self, message: ControlMessage, descriptor: Option<OwnedFd>) {
        // Most messages are short, and those sent from a data path must not allocate.
        let (mut short, mut long) = ([0; 1024], Vec::new());
        let encoded = message.encode(&mut short).or_else(|_| {
            long.resize(MAX_FRAME, 0);
            message.encode(&mut long)
        });
        if let Err(cause) = encoded.map_err(Error::from).and_then(|bytes| self.socket.send(bytes, descriptor))
        {
            self.lose(cause);
        }
    }

    /// Hands the next message that is for the connection itself to `take`, or keeps one that is for its user. The
    /// peer's failure or disappearance is noted instead. False if no message was read.
    pub fn read_one(&mut self, take: impl FnOnce(ControlMessage, Option<OwnedFd>) -> Result<Reply>) -> bool {
        let read = || {
            let Some(frame) = self.socket.receive()? else { return Ok(None) };
            match ControlMessage::decode(frame.bytes)? {
                ControlMessage::Failure(reason) => {
                    let cause = Error::new(ErrorKind::Remote, reason).during("it failed");
                    self.liveness.hear_failure(clock::now(), cause);
                }
                ControlMessage::Mesh(message) => self.for_user.push_back(UserMessage::Mesh(message)),
                ControlMessage::Group(bytes) => {
                    self.for_user.push_back(UserMessage::Group(group::GroupMessage::decode(bytes)?))
                }
                message => return take(message, frame.descriptor).map(Some),
            }
            Ok(Some(None))
        };
        match read() {
            Ok(Some(Some(reply))) => self.tell(reply, None),
            Ok(Some(None)) => {}
            Ok(None) => return false,
            Err(cause) => {
                self.lose(cause);
                return false;
            }
        }
        true
    }

    /// Hands the messages that have come to [`Self::read_one`], and sends those that wait.
    pub fn read(
        &mut self,
        until: Until,
        mut take: impl FnMut(ControlMessage, Option<OwnedFd>) -> Result<Reply>,
    ) {
        while (until == Until::Drained || self.for_user.is_empty()) && self.read_one(&mut take) {}
        // A peer that takes nothing more may still have left messages for us, so those come first.
        self.flush();
    }

    pub fn next_for_user(&mut self) -> Option<UserMessage> {
        self.for_user.pop_front()
    }

    /// Sends what the socket takes. It is an error if the connection has failed, or its peer is lost for good.
    pub fn settle(&mut self) -> Result<Settling> {
        self.failure()?;
        let waiting = self.send_queued();
        self.check_peer()?;
        Ok(match self.liveness.loss() {
            Some(_) => Settling::InGrace,
            None if waiting > 0 => Settling::Sending,
            None => Settling::Settled,
        })
    }

    pub fn lose(&mut self, cause: Error) {
        self.liveness.lose(clock::now(), cause);
    }

    /// Notes a lane's fault as a loss, if it has one.
    #[inline]
    pub fn note_fault(&mut self, fault: Option<&Error>) {
        if let Some(fault) = fault.filter(|_| self.liveness.loss().is_none()) {
            self.lose(fault.clone());
        }
    }

    /// On `tcp`, where the lane reads the socket: notes its fault as a loss, or else the socket's end.
    pub fn check_shared_socket(&mut self, fault: Option<&Error>) {
        self.note_fault(fault);
        if let Some(end) = self.socket.sharing().end.as_ref().filter(|_| self.liveness.loss().is_none()) {
            self.liveness.lose(clock::now(), end.clone());
        }
    }

    /// Loses a peer whose machine has been silent for too long.
    pub fn check_silence(&mut self, now: Instant) {
        if let Some(Err(cause)) = self.watch.as_mut().map(|watch| watch.check(self.socket.as_fd(), now)) {
            self.watch = None;
            self.lose(cause);
            // This wakes whoever sleeps on the socket.
            self.socket.hang_up();
        }
    }

    /// It is an error as soon as the peer is known to be lost.
    pub fn require_peer(&self) -> Result<()> {
        self.liveness.loss().map_or(Ok(()), |cause| Err(self.lost(cause)))
    }

    /// Checks, for a call that must answer "not yet", that the peer may still help.
    #[inline]
    pub fn check_peer(&self) -> Result<()> {
        self.liveness.final_loss(clock::now).map_or(Ok(()), |cause| Err(self.lost(cause)))
    }

    /// The error that ended the connection, if one has.
    #[inline]
    pub fn failure(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Tells the peer why the connection ends, and returns the first such error.
    pub fn fail(&mut self, error: Error) -> Error {
        if self.failure.is_none() {
            self.tell(ControlMessage::Failure(&error.to_string()), None);
            self.socket.hang_up();
        }
        self.failure.get_or_insert(error).clone()
    }

    /// Sends what the socket takes, and returns how many messages still wait for a peer that lives.
    pub fn send_queued(&mut self) -> usize {
        self.flush();
        let is_over = self.liveness.loss().is_some() || self.failure.is_some();
        if is_over { 0 } else { self.socket.backlog(!self.lane.is_local()) }
    }

    fn flush(&mut self) {
        if let Err(cause) = self.socket.flush() {
            self.lose(cause);
        }
    }

    #[cold]
    fn lost(&self, cause: &Error) -> Error {
        Error::new(
            ErrorKind::Remote,
            format_args!("lost peer {} on lane {}: {cause}", self.peer, self.lane.name()),
        )
    }
}
