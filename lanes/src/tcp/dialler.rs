//! The sender's part in opening and closing data sockets. A data socket that cannot be had is done without.
//!
//! A send is done once the kernel has its bytes, and the kernel drops what a closed socket holds after some minutes.
//! Only the receiver knows when it has read everything, so it closes an idle data socket first, and the sender follows.

use std::os::fd::AsFd;

use putlane_core::base::lanes::Reach;
use putlane_core::base::time::{Duration, Instant};
use putlane_core::link::control::{CONTROL, ControlMessage, ListenHandle};
use putlane_core::put::stream::{Frame, MAX_DATA_SOCKETS};
use putlane_platform::os::socket::EnvelopeSocket;
use putlane_platform::os::tcp;
use putlane_platform::{Error, Result, log};

use super::data_sockets::DataSockets;
use super::resources::Permit;

/// Data sockets that have been given nothing for this long are retired, and a connection that got none may then ask
/// again. It is longer than the pauses of a training step, since the kernel remembers each closed data socket for a
/// minute.
pub const ROUND_LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Dialler {
    round: u32,
    /// When the round began or its data sockets were last used. `None` between rounds.
    used_at: Option<Instant>,
    allowed: Vec<Permit>,
    /// The calls that the receiver has not admitted yet.
    calls: [Option<(EnvelopeSocket, Permit)>; MAX_DATA_SOCKETS],
}

impl Dialler {
    pub fn is_in_round(&self) -> bool {
        self.used_at.is_some()
    }

    /// Notes a long message. Returns the frame that asks for data sockets, if it is time for that.
    pub fn want(&mut self, data_sockets: &DataSockets, now: Instant) -> Option<Frame> {
        if self.is_in_round() {
            self.used_at = self.used_at.max(Some(now).filter(|_| !data_sockets.set().is_empty()));
            return None;
        }
        if data_sockets.has_retired() {
            return None;
        }
        (self.round, self.used_at) = (self.round.wrapping_add(1), Some(now));
        self.allowed =
            data_sockets.resources.allow_data_sockets(data_sockets.resources.data_sockets_wanted());
        (!self.allowed.is_empty())
            .then_some(Frame::OpenSockets { round: self.round, data_sockets: self.allowed.len() as u8 })
    }

    /// Takes a [`Frame::Offer`] or a [`Frame::Joined`].
    pub fn hear(&mut self, frame: Frame, control_socket: &EnvelopeSocket, data_sockets: &mut DataSockets) {
        match frame {
            Frame::Offer { round, data_socket, listen_handle } if round == self.round => {
                let Some(permit) = self.allowed.pop() else { return };
                match call(
                    listen_handle,
                    control_socket,
                    data_sockets.resources.acceptors.settings.link_timeout,
                ) {
                    Ok(socket) => self.calls[usize::from(data_socket)] = Some((socket, permit)),
                    Err(error) => do_without(&error),
                }
            }
            Frame::Joined { round, data_socket } if round == self.round => {
                // Every offer has come by now.
                self.allowed.clear();
                if let Some((socket, permit)) = self.calls[usize::from(data_socket)].take() {
                    data_sockets.add(data_socket.into(), socket, permit);
                }
            }
            _ => {}
        }
    }

    /// Sends the connect request on the calls that have gone through. Returns the frame that ends the round, if it has.
    pub fn tend(&mut self, data_sockets: &mut DataSockets, is_idle: bool, now: Instant) -> Option<Frame> {
        data_sockets.close_abandoned();
        for call in &mut self.calls {
            call.take_if(|(socket, _)| socket.flush().inspect_err(do_without).is_err());
        }
        let may_end = is_idle || data_sockets.set().is_empty();
        self.used_at.take_if(|used_at| may_end && now - *used_at > ROUND_LIMIT)?;
        *self = Self { round: self.round, ..Self::default() };
        data_sockets.retire();
        Some(Frame::CloseSockets)
    }
}

fn call(
    listen_handle: ListenHandle,
    control_socket: &EnvelopeSocket,
    limit: Duration,
) -> Result<EnvelopeSocket> {
    let offered = listen_handle.remote.ok_or_else(|| Error::argument("the peer gave no address"))?;
    let address = tcp::address(offered.ip(), offered.port(), tcp::interface_of(control_socket.as_fd()));
    let socket =
        tcp::dial(address, limit).map_err(|cause| Error::system(format_args!("calling {address}"), cause))?;
    let mut socket = EnvelopeSocket::new(socket, &CONTROL);
    socket.send(
        ControlMessage::ConnectRequest(listen_handle.secret, Reach::default()).encode(&mut [0; 64])?,
        None,
    )?;
    Ok(socket)
}

pub fn do_without(error: &Error) {
    log::info(format_args!("a connection on tcp does without one of its data sockets: {error}"));
}
