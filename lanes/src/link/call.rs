//! The caller's side of a new socket, until it can carry control messages.

use std::os::fd::OwnedFd;

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::Reach;
use putlane_core::link::control::{CONTROL, ControlMessage, LONGEST_GREETING, Secret};
use putlane_platform::Result;
use putlane_platform::os::noise::{self, Handshake};
use putlane_platform::os::socket::EnvelopeSocket;

pub struct Call {
    pub socket: EnvelopeSocket,
    /// For a call that is to be encrypted, until the listener has answered.
    handshake: Option<Handshake>,
}

impl Call {
    /// Queues the request. An encrypted call does not show the secret, and has no lane to other machines but `tcp`.
    pub fn new(socket: OwnedFd, secret: Secret, reach: Reach, encrypts: bool) -> Result<Self> {
        let (mut socket, room) = (EnvelopeSocket::new(socket, &CONTROL), &mut [0; LONGEST_GREETING]);
        if !encrypts {
            socket.queue(ControlMessage::ConnectRequest(secret, reach).encode(room)?);
            return Ok(Self { socket, handshake: None });
        }
        let (handshake, greeting) = Handshake::call(secret)?;
        socket.queue(ControlMessage::Greeting(noise::label(secret), &greeting).encode(room)?);
        Ok(Self { socket, handshake: Some(handshake) })
    }

    /// Sends the request, and ends any handshake. True once what comes next is the listener's reply.
    pub fn advance(&mut self) -> Result<bool> {
        self.socket.flush()?;
        if self.handshake.is_some()
            && let Some(answer) = self.socket.receive_up_to(LONGEST_GREETING)?
            && let Some(handshake) = self.handshake.take()
        {
            let ControlMessage::Greeting(_, answer) = ControlMessage::decode(answer.bytes)? else {
                return Err(CoreError::Protocol("it did not answer the handshake").into());
            };
            let sealed = handshake.finish(answer)?;
            self.socket.seal(sealed);
        }
        Ok(self.handshake.is_none())
    }
}
