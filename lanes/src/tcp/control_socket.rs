//! The system calls on a control socket.
//!
//! The kernel acknowledges every second short message inside the read that takes it, which adds a quarter to their
//! latency. So a receiver only peeks at one, and takes it out of the socket with its next call.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use putlane_core::memory::region::Span;
use putlane_core::put::stream::READ_AHEAD;
use putlane_platform::Result;
use putlane_platform::host::Side;
use putlane_platform::os::socket::Connected;
use putlane_platform::os::tcp;
use rustix::net::{RecvFlags, SendFlags, recv};

use super::transfer;

pub struct ControlSocket {
    socket: Connected,
    side: Side,
    /// The bytes that have been handed out and are still in the socket.
    peeked: usize,
    /// Whether the latest read that found something took all there was, and no long payload.
    was_short: bool,
}

impl ControlSocket {
    pub fn new(socket: Connected, side: Side) -> Self {
        Self { socket, side, peeked: 0, was_short: false }
    }

    /// Writes as [`transfer::write`] does.
    ///
    /// # Safety
    /// The payload must be readable.
    #[inline]
    pub unsafe fn write(&mut self, frames: &[u8], payload: Span) -> Result<usize> {
        // The way back need only carry acknowledgements for a plain socket, so the kernel must not join a receiver's frames
        // into a long packet.
        let flags = if self.side == Side::Receiver { SendFlags::EOR } else { SendFlags::empty() };
        // SAFETY: the caller vouches for the payload.
        unsafe { transfer::write(self.as_fd(), frames, payload, flags) }
    }

    /// Reads as [`transfer::read`] does.
    ///
    /// # Safety
    /// The payload's place must be writable.
    #[inline]
    pub unsafe fn read(&mut self, payload: Span, ahead: &mut [u8]) -> Result<usize> {
        let peeks = self.side == Side::Receiver && payload.len == 0 && self.was_short;
        self.take_peeked();
        let got = match peeks {
            true => transfer::peek(self.as_fd(), ahead)?,
            // SAFETY: the caller vouches for the payload's place.
            false => unsafe { transfer::read(self.as_fd(), payload, ahead) }?,
        };
        self.peeked = if peeks { got } else { 0 };
        if got > 0 {
            self.was_short = payload.len == 0 && got < ahead.len();
        }
        Ok(got)
    }

    pub fn acknowledge(&mut self) {
        self.take_peeked();
        tcp::acknowledge(self.as_fd());
    }

    /// Closing with input unread would reset the socket, and could cost the peer our last words.
    pub fn hang_up(&mut self) {
        self.take_peeked();
        self.socket.hang_up();
    }

    #[inline]
    fn take_peeked(&mut self) {
        if let len @ 1.. = std::mem::take(&mut self.peeked) {
            // They are there, so this fails only on a socket that we have reset, whose next read fails too.
            let _ = recv(&self.socket, &mut [MaybeUninit::uninit(); READ_AHEAD][..len], RecvFlags::empty());
        }
    }
}

impl AsFd for ControlSocket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
