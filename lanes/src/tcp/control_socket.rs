//! The system calls on a control socket.
//!
//! The kernel acknowledges every second short message inside the read that takes it, which adds a quarter to their
//! latency. So a receiver only peeks at one, and takes it out of the socket with its next call.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use putlane_core::put::stream::READ_AHEAD;
use putlane_platform::Result;
use putlane_platform::host::Side;
use putlane_platform::os::noise::Sealed;
use putlane_platform::os::socket::Connected;
use putlane_platform::os::tcp;
use rustix::net::{RecvFlags, SendFlags, recv};

use super::transfer;

pub struct ControlSocket {
    socket: Connected,
    sealed: Option<Sealed>,
    /// Whether a record has passed since the storage for those was last trimmed.
    is_used: bool,
    side: Side,
    /// The bytes that have been handed out and are still in the socket.
    peeked: usize,
    /// Whether the latest read that found something took all there was, and no long payload.
    was_short: bool,
}

impl ControlSocket {
    pub fn new((socket, sealed): (Connected, Option<Sealed>), side: Side) -> Self {
        Self { socket, sealed, is_used: false, side, peeked: 0, was_short: false }
    }

    pub fn is_sealed(&self) -> bool {
        self.sealed.is_some()
    }

    /// Writes as [`transfer::write`] does.
    #[inline]
    pub fn write(&mut self, frames: &[u8], payload: &[u8]) -> Result<usize> {
        // The way back need only carry acknowledgements for a plain socket, so the kernel must not join a receiver's frames
        // into a long packet.
        let flags = if self.side == Side::Receiver { SendFlags::EOR } else { SendFlags::empty() };
        self.is_used = true;
        transfer::write(self.socket.as_fd(), &mut self.sealed, [frames, payload], flags)
    }

    /// Reads as [`transfer::read`] does.
    #[inline]
    pub fn read(&mut self, payload: &mut [u8], ahead: &mut [u8]) -> Result<usize> {
        let peeks = self.side == Side::Receiver && payload.is_empty() && self.was_short && !self.is_sealed();
        self.take_peeked();
        let got = match peeks {
            true => transfer::peek(self.as_fd(), ahead)?,
            false => transfer::read(self.socket.as_fd(), &mut self.sealed, [payload, ahead])?,
        };
        self.peeked = if peeks { got } else { 0 };
        if got > 0 {
            self.is_used = true;
            self.was_short = payload.is_empty() && got < ahead.len();
        }
        Ok(got)
    }

    #[inline]
    pub fn holds_input(&self) -> bool {
        self.sealed.as_ref().is_some_and(|sealed| sealed.holds_input())
    }

    /// Of the bytes that [`Self::write`] has taken, those that the other machine cannot read yet.
    pub fn unacknowledged(&self) -> u64 {
        let bytes = tcp::unacknowledged(self.as_fd());
        self.sealed.as_ref().map_or(bytes, |sealed| sealed.plaintext_behind(bytes))
    }

    /// Gives back the pages that encryption has touched, between two records.
    pub fn trim(&mut self) {
        if let Some(storage) = self.sealed.as_mut().and_then(|sealed| sealed.unused_storage())
            && std::mem::take(&mut self.is_used)
        {
            storage.trim();
        }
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
