//! The receiver's part in opening and closing data sockets. Each has a secret of its own, which travels on the control
//! socket.

use core::ops::Range;

use super::block::SocketSet;
use super::data_sockets::DataSockets;
use super::dialler::{ROUND_LIMIT, TEND_PERIOD};
use super::frame::Frame;
use super::machine::DataIo;
use crate::base::time::Instant;

#[derive(Default)]
pub struct Offers {
    pub sockets: DataSockets,
    /// The data sockets that are still to be offered, and those that have been and whose call has not come.
    unmade: Range<u8>,
    waiting: SocketSet,
    made_at: Instant,
    next_tending: Instant,
    /// Whether the sender has retired data sockets on which something may be left to read.
    is_closing: bool,
}

impl Offers {
    /// Whether data sockets are open or awaited.
    pub fn is_in_round(&self) -> bool {
        !(self.sockets.open().is_empty() && self.waiting.is_empty())
    }

    /// The sender would like so many. It gets none while those of its last round are still needed.
    pub fn hear_wish(&mut self, io: &mut impl DataIo, wanted: u8) {
        if wanted > 0 && !self.is_in_round() {
            (self.unmade, self.made_at) = (0..io.reserve(wanted), io.now());
        }
    }

    /// The next offer that the sender is owed.
    pub fn next_frame(&mut self, io: &mut impl DataIo) -> Option<Frame> {
        self.unmade.find_map(|data_socket| {
            let listen_handle = io.offer(data_socket.into())?;
            self.waiting = self.waiting.with(data_socket.into());
            Some(Frame::Offer { data_socket, listen_handle })
        })
    }

    pub fn hear_closing(&mut self, io: &mut impl DataIo) {
        self.withdraw(io);
        self.is_closing = !self.sockets.open().is_empty();
    }

    /// Admits the data sockets that have called.
    pub fn tend(&mut self, io: &mut impl DataIo) {
        if self.waiting.is_empty() || io.now() < self.next_tending {
            return;
        }
        self.next_tending = io.now() + TEND_PERIOD;
        self.sockets.take_in(io, &mut self.waiting);
        if io.now() - self.made_at > ROUND_LIMIT {
            self.withdraw(io);
        }
    }

    /// Closes the data sockets if the sender has retired them. Nothing may be left to read on any.
    pub fn close_retired(&mut self, io: &mut impl DataIo) {
        if core::mem::take(&mut self.is_closing) {
            self.sockets.close(io, self.sockets.open());
        }
    }

    fn withdraw(&mut self, io: &mut impl DataIo) {
        core::mem::take(&mut self.waiting).iter().for_each(|index| io.close(index));
    }
}
