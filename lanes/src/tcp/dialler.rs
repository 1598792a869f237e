//! The sender's part in opening and closing streams. A stream that cannot be had is done without.
//!
//! A send is done once the kernel has its bytes, and the kernel drops what a closed socket holds after some minutes.
//! Only the receiver knows when it has read everything, so it closes an idle stream first, and the sender follows.

use std::os::fd::AsFd;

use putlane_core::base::lanes::Reach;
use putlane_core::base::time::{Duration, Instant};
use putlane_core::link::control::{CONTROL, ControlMessage, Invitation};
use putlane_core::put::stream::{Frame, MAX_STREAMS};
use putlane_platform::os::socket::FrameSocket;
use putlane_platform::os::tcp;
use putlane_platform::{Error, Result, log};

use super::fabric::Tally;
use super::streams::Streams;

/// Streams that have been given nothing for this long are retired, and a connection that got none may then ask again. It
/// is longer than the pauses of a training step, since the kernel remembers each closed stream for a minute.
pub const ROUND_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Dialler {
    round: u32,
    /// When the round began or its streams were last used. `None` between rounds.
    used_at: Option<Instant>,
    allowed: Vec<Tally>,
    /// The calls that the receiver has not admitted yet.
    calls: [Option<(FrameSocket, Tally)>; MAX_STREAMS],
}

impl Dialler {
    pub fn is_in_round(&self) -> bool {
        self.used_at.is_some()
    }

    /// For a long message. Returns the frame that asks for streams, if it is time for that.
    pub fn want(&mut self, streams: &Streams, now: Instant) -> Option<Frame> {
        if self.is_in_round() {
            self.used_at = self.used_at.max(Some(now).filter(|_| !streams.set().is_empty()));
            return None;
        }
        if streams.has_retired() {
            return None;
        }
        (self.round, self.used_at) = (self.round.wrapping_add(1), Some(now));
        self.allowed = streams.resources.allow_streams(streams.resources.streams_wanted());
        (!self.allowed.is_empty())
            .then_some(Frame::Widen { round: self.round, streams: self.allowed.len() as u8 })
    }

    /// Takes a [`Frame::Offer`] or a [`Frame::Joined`].
    pub fn hear(&mut self, frame: Frame, trunk: &FrameSocket, streams: &mut Streams) {
        match frame {
            Frame::Offer { round, stream, invitation } if round == self.round => {
                let Some(tally) = self.allowed.pop() else { return };
                match call(invitation, trunk, streams.resources.doors.settings.link_timeout) {
                    Ok(socket) => self.calls[usize::from(stream)] = Some((socket, tally)),
                    Err(error) => do_without(&error),
                }
            }
            Frame::Joined { round, stream } if round == self.round => {
                // Every offer has come by now.
                self.allowed.clear();
                if let Some((socket, tally)) = self.calls[usize::from(stream)].take() {
                    streams.add(stream.into(), socket, tally);
                }
            }
            _ => {}
        }
    }

    /// Knocks on the calls that have gone through. Returns the frame that ends the round, if it has.
    pub fn tend(&mut self, streams: &mut Streams, is_idle: bool, now: Instant) -> Option<Frame> {
        streams.close_abandoned();
        for call in &mut self.calls {
            call.take_if(|(socket, _)| socket.flush().inspect_err(do_without).is_err());
        }
        let may_end = is_idle || streams.set().is_empty();
        self.used_at.take_if(|used_at| may_end && now - *used_at > ROUND_LIMIT)?;
        *self = Self { round: self.round, ..Self::default() };
        streams.retire();
        Some(Frame::Narrow)
    }
}

fn call(invitation: Invitation, trunk: &FrameSocket, limit: Duration) -> Result<FrameSocket> {
    let offered = invitation.remote.ok_or_else(|| Error::argument("the peer gave no address"))?;
    let address = tcp::address(offered.ip(), offered.port(), tcp::interface_of(trunk.as_fd()));
    let socket =
        tcp::dial(address, limit).map_err(|cause| Error::system(format_args!("calling {address}"), cause))?;
    let mut socket = FrameSocket::new(socket, &CONTROL);
    socket.send(
        ControlMessage::ConnectRequest(invitation.secret, Reach::default()).encode(&mut [0; 64])?,
        None,
    )?;
    Ok(socket)
}

pub fn do_without(error: &Error) {
    log::info(format_args!("a connection on tcp does without one of its streams: {error}"));
}
