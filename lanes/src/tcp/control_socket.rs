//! The system calls on a control socket.
//!
//! A read that empties a socket has the kernel acknowledge every second short message on the spot, which adds a quarter
//! to their latency. So a receiver only peeks at short messages, and takes several out of the socket at once, in a later
//! call.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use putlane_core::memory::region::Span;
use putlane_core::put::stream::{READ_AHEAD, Reading};
use putlane_platform::Result;
use putlane_platform::host::Side;
use putlane_platform::os::socket::Connected;
use putlane_platform::os::tcp;
use rustix::net::{RecvFlags, SendFlags, recv};

use super::transfer;

/// The bytes of eight bare frames. A sender stalls once ten segments are unacknowledged.
const MOST_PEEKED: usize = 160;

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

    /// Reads as [`transfer::read`] does. `ahead` must hold more than [`MOST_PEEKED`].
    ///
    /// # Safety
    /// The payload's place must be writable.
    #[inline]
    pub unsafe fn read(&mut self, payload: Span, ahead: &mut [u8], reading: Reading) -> Result<usize> {
        // The socket's end does not show behind bytes that are still in it.
        let peeks =
            self.side == Side::Receiver && reading == Reading::Needed && payload.len == 0 && self.was_short;
        if !peeks || self.peeked >= MOST_PEEKED {
            self.take_peeked();
        }
        let got = if peeks {
            let all = transfer::peek(self.as_fd(), ahead)?.max(self.peeked);
            ahead.copy_within(self.peeked..all, 0);
            all - std::mem::replace(&mut self.peeked, all)
        } else {
            // SAFETY: the caller vouches for the payload's place.
            unsafe { transfer::read(self.as_fd(), payload, ahead) }?
        };
        if got > 0 {
            self.was_short = payload.len == 0 && got.max(self.peeked) < ahead.len();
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
