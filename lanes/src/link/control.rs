//! A connection's control socket. It stays open for messages, and its end tells each side that the other is gone.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use putlane_core::base::lanes::LaneId;
use putlane_core::base::time::Instant;
use putlane_core::group::{self, Settling};
use putlane_core::link::control::{ControlMessage, MeshMessage};
use putlane_core::link::liveness::Liveness;
use putlane_core::link::silence::{Patience, SilenceWatch, Waiting};
use putlane_platform::os::noise::Sealed;
use putlane_platform::os::socket::{Connected, EnvelopeSocket, MAX_FRAME};
use putlane_platform::os::{clock, tcp};
use putlane_platform::{Error, ErrorKind, Result};

use super::mailbox::Mailbox;

const NO_SOCKET: putlane_core::Error = putlane_core::Error::Stale("control socket");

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

/// How control messages travel.
enum Wire {
    /// On a socket of their own.
    Socket(EnvelopeSocket),
    /// Between the frames of `tcp`, whose path owns the socket.
    Carried(Mailbox),
}

pub struct Control {
    /// The peer's name, as it has shown it.
    pub peer: String,
    pub lane: LaneId,
    /// The lane of the latest data, or else of the control messages.
    pub data_lane: LaneId,
    pub liveness: Liveness<Error>,
    pub patience: Patience,
    /// What the latest call had to wait for. The paths on `tcp` know that themselves.
    pub waiting: Waiting,
    /// Whether a poller watches the socket. Its owner must then be the only one to read, or it would miss arrivals.
    pub is_watched: bool,
    wire: Wire,
    watch: SilenceWatch,
    for_user: VecDeque<UserMessage>,
    failure: Option<Error>,
}

impl Control {
    pub fn new(socket: EnvelopeSocket, lane: LaneId, patience: Patience) -> Self {
        if !lane.is_local() {
            tcp::lift_limit(socket.as_fd());
        }
        Self {
            peer: Error::UNNAMED_PEER.into(),
            lane,
            data_lane: lane,
            liveness: Liveness::new(clock::now()),
            patience,
            waiting: Waiting::Nothing,
            is_watched: false,
            wire: Wire::Socket(socket),
            watch: SilenceWatch::default(),
            for_user: VecDeque::with_capacity(4),
            failure: None,
        }
    }

    /// Gives the socket to a path on `tcp`, which carries the messages from now on.
    pub fn hand_over(&mut self) -> Result<(Connected, Option<Sealed>)> {
        let Wire::Socket(socket) = std::mem::replace(&mut self.wire, Wire::Carried(Mailbox::default()))
        else {
            return Err(NO_SOCKET.into());
        };
        let (socket, sealed, unwritten) = socket.into_parts();
        self.wire = Wire::Carried(Mailbox::new(unwritten));
        Ok((socket, sealed))
    }

    /// The socket, unless it has been handed over.
    pub fn socket(&self) -> Result<BorrowedFd<'_>> {
        if let Wire::Socket(socket) = &self.wire { Ok(socket.as_fd()) } else { Err(NO_SOCKET.into()) }
    }

    /// The messages' queues, once the socket has been handed over.
    #[inline]
    pub fn mailbox(&self) -> Option<&Mailbox> {
        if let Wire::Carried(mailbox) = &self.wire { Some(mailbox) } else { None }
    }

    pub fn mailbox_mut(&mut self) -> Option<&mut Mailbox> {
        if let Wire::Carried(mailbox) = &mut self.wire { Some(mailbox) } else { None }
    }

    /// Sends a message, now or when the socket has room. On `tcp` it waits for the path's next call.
    pub fn tell(&mut self, message: ControlMessage, descriptor: Option<OwnedFd>) {
        // Most messages are short, and those sent from a data path must not allocate.
        let (mut short, mut long) = ([0; 1024], Vec::new());
        let encoded = message.encode(&mut short).or_else(|_| {
            long.resize(MAX_FRAME, 0);
            message.encode(&mut long)
        });
        let send = |bytes: &[u8]| match &mut self.wire {
            Wire::Socket(socket) => socket.send(bytes, descriptor),
            Wire::Carried(mailbox) => {
                mailbox.leaving.extend(bytes);
                Ok(())
            }
        };
        if let Err(cause) = encoded.map_err(Error::from).and_then(send) {
            self.lose(cause);
        }
    }

    /// Hands the next message that is for the connection itself to `take`, or keeps one that is for its user. The
    /// peer's failure or disappearance is noted instead. False if no message was read.
    pub fn read_one(&mut self, take: impl FnOnce(ControlMessage, Option<OwnedFd>) -> Result<Reply>) -> bool {
        let read = || {
            let received = match &mut self.wire {
                Wire::Socket(socket) => socket.receive(),
                Wire::Carried(mailbox) => mailbox.receive(),
            };
            let Some(frame) = received? else { return Ok(None) };
            match ControlMessage::decode(frame.bytes)? {
                ControlMessage::Failure(reason) => {
                    let cause = Error::new(ErrorKind::Remote, reason).during("it failed").into_diagnosis();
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
        let unread = self.for_user.len();
        while (until == Until::Drained || self.for_user.is_empty()) && self.read_one(&mut take) {}
        // Whoever sent a message to our user waits to learn that it has come.
        if let Some(socket) = self.network_socket().filter(|_| self.for_user.len() > unread) {
            tcp::acknowledge(socket);
        }
        // A peer that takes nothing more may still have left messages for us, so those come first.
        self.flush();
    }

    pub fn next_for_user(&mut self) -> Option<UserMessage> {
        self.for_user.pop_front()
    }

    /// The state of a connection with this [backlog](Self::send_queued). It is an error if the connection has failed, or
    /// its peer is lost for good.
    pub fn settling(&self, backlog: u64) -> Result<Settling> {
        self.failure()?;
        self.check_peer()?;
        Ok(match self.liveness.loss() {
            Some(_) => Settling::InGrace,
            None if backlog > 0 => Settling::Sending,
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

    /// Loses a peer whose machine has been silent for too long, while the socket has not been handed over.
    pub fn check_silence(&mut self, now: Instant) {
        if let Wire::Socket(socket) = &self.wire
            && !self.lane.is_local()
            && let Err(cause) =
                self.watch.check(now, self.patience, self.waiting, || tcp::signs(socket.as_fd()))
        {
            // This also wakes whoever sleeps on the socket.
            tcp::reset(socket.as_fd());
            self.lose(cause.into());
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
            if let Wire::Socket(socket) = &self.wire {
                socket.hang_up();
            }
        }
        self.failure.get_or_insert(error).clone()
    }

    /// Sends what our own socket takes, and returns the backlog: the bytes that the end of this process could still cost
    /// the peer. A TCP socket that is closed with input unread drops all that has not been acknowledged.
    pub fn send_queued(&mut self) -> u64 {
        self.flush();
        let Wire::Socket(socket) = &self.wire else { return 0 };
        socket.unwritten() + self.network_socket().map_or(0, tcp::unacknowledged)
    }

    /// Whether the connection has failed, or its peer is known to be lost.
    pub fn is_over(&self) -> bool {
        self.liveness.loss().is_some() || self.failure.is_some()
    }

    /// Our own socket, if it leads to another machine.
    fn network_socket(&self) -> Option<BorrowedFd<'_>> {
        match &self.wire {
            Wire::Socket(socket) if !self.lane.is_local() => Some(socket.as_fd()),
            _ => None,
        }
    }

    fn flush(&mut self) {
        if let Wire::Socket(socket) = &mut self.wire
            && let Err(cause) = socket.flush()
        {
            self.lose(cause);
        }
    }

    #[cold]
    fn lost(&self, cause: &Error) -> Error {
        Error::lost_peer(&self.peer, self.data_lane.name(), cause)
    }
}
