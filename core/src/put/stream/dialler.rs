//! The sender's part in opening and closing data sockets. A data socket that cannot be had is done without.
//!
//! Once the other machine has acknowledged all that idle data sockets have carried, the sender simply closes them.
//! It writes no frame for that: in an outage, the kernel's back-off on such a frame would hold up the next message.

use super::block::{MAX_DATA_SOCKETS, SocketChooser, SocketSet, StreamBlock};
use super::data_sockets::DataSockets;
use super::machine::DataIo;
use crate::Error;
use crate::base::time::{Duration, Instant};
use crate::link::control::ListenHandle;

/// Data sockets that have been given nothing for this long are closed, and a connection that got none may then ask
/// again. It is longer than the pauses of a training step, since the kernel remembers each closed data socket for a
/// minute.
pub const ROUND_LIMIT: Duration = Duration::from_secs(10);
/// The time between two looks at sockets that are opening.
pub const TEND_PERIOD: Duration = Duration::from_millis(1);

/// A round lasts from the question for data sockets until they are closed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Round {
    #[default]
    Over,
    /// The offers may still come.
    Asked,
    /// With the time of the answer, or of the last use of a socket.
    Running(Instant),
}

#[derive(Default)]
pub struct Dialler {
    pub sockets: DataSockets,
    round: Round,
    /// The calls that the receiver has not admitted yet.
    calling: SocketSet,
    chooser: SocketChooser,
    next_tending: Instant,
}

impl Dialler {
    pub fn is_in_round(&self) -> bool {
        self.round != Round::Over
    }

    /// Notes a long message, and returns the number of data sockets to ask for, if it is time for that.
    pub fn want(&mut self, io: &mut impl DataIo) -> Option<u8> {
        match self.round {
            Round::Over => {
                let count = io.reserve(MAX_DATA_SOCKETS as u8);
                self.round = if count > 0 { Round::Asked } else { Round::Running(io.now()) };
                return Some(count);
            }
            Round::Running(_) if !self.sockets.open().is_empty() => self.round = Round::Running(io.now()),
            _ => {}
        }
        None
    }

    pub fn hear_offer(
        &mut self,
        io: &mut impl DataIo,
        index: usize,
        offer: ListenHandle,
    ) -> Result<(), Error> {
        if self.round != Round::Asked || self.calling.has(index) || self.sockets.open().has(index) {
            return Err(Error::Protocol("an offer that was not asked for"));
        }
        if io.dial(index, offer) {
            self.calling = self.calling.with(index);
        }
        Ok(())
    }

    /// Every offer has come.
    pub fn hear_answer(&mut self, io: &mut impl DataIo) {
        io.reserve(0);
        self.round = Round::Running(io.now());
    }

    /// The data sockets that may be given a piece now.
    pub fn usable(&mut self, io: &mut impl DataIo) -> Result<SocketSet, Error> {
        self.close_ended(io)?;
        Ok(self.sockets.open())
    }

    /// Divides a block among some of these.
    pub fn stripe(&mut self, io: &impl DataIo, len: u32, usable: SocketSet) -> StreamBlock {
        self.chooser.stripe(len, usable, io.shortest_piece())
    }

    /// Closes the data sockets that have ended with no piece in their queue. It is an error if bytes were lost with one.
    pub fn close_ended(&mut self, io: &mut impl DataIo) -> Result<(), Error> {
        let idle = self.sockets.open().without(self.sockets.busy(io));
        let ended = if idle.is_empty() { idle } else { io.ended(idle) };
        if ended.iter().any(|index| self.sockets.unacknowledged(io).has(index)) {
            return Err(Error::DataSocketReset);
        }
        self.sockets.close(io, ended);
        Ok(())
    }

    /// Takes in the calls that have been admitted, and ends the round when it is time. `is_idle` says that no send is open.
    pub fn tend(&mut self, io: &mut impl DataIo, is_idle: bool) {
        if !self.is_in_round() || io.now() < self.next_tending {
            return;
        }
        self.next_tending = io.now() + TEND_PERIOD;
        self.sockets.take_in(io, &mut self.calling);
        let is_old = matches!(self.round, Round::Running(used_at) if io.now() - used_at > ROUND_LIMIT);
        if is_old && (is_idle || self.sockets.open().is_empty()) && self.sockets.unacknowledged(io).is_empty()
        {
            self.sockets.close(io, SocketSet::ALL);
            (self.round, self.calling) = (Round::Over, SocketSet::default());
        }
    }
}
