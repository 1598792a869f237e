//! The receiver's part in opening and closing data sockets. Each has a secret of its own, which travels on the control
//! socket.

use core::ops::Range;

use super::block::SocketSet;
use super::data_sockets::DataSockets;
use super::dialler::{ROUND_LIMIT, TEND_PERIOD};
use super::frame::Frame;
use super::machine::{DataIo, Reading};
use crate::base::time::Instant;

#[derive(Default)]
pub struct Offers {
    pub sockets: DataSockets,
    /// The data sockets that are still to be offered, and those that have been and whose call has not come.
    unmade: Range<u8>,
    waiting: SocketSet,
    made_at: Instant,
    next_tending: Instant,
    /// Whether the sender is known to have closed the data sockets. Something may be left to read on them.
    is_closing: bool,
}

impl Offers {
    /// Whether data sockets are open or awaited.
    pub fn is_in_round(&self) -> bool {
        !(self.sockets.open().is_empty() && self.waiting.is_empty())
    }

    /// The sender would like so many, and so has closed those of its last round. It gets none while we still need those.
    pub fn hear_wish(&mut self, io: &mut impl DataIo, wanted: u8, is_drained: bool) {
        if wanted == 0 {
            return;
        }
        self.withdraw(io);
        self.is_closing = !self.sockets.open().is_empty();
        if is_drained {
            self.close_finished(io, Reading::Needed);
        }
        if !self.is_closing {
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

    /// Closes the data sockets if the sender has. No block that was announced may be left on any. A reading of everything
    /// looks for their ends.
    pub fn close_finished(&mut self, io: &mut impl DataIo, reading: Reading) {
        let open = self.sockets.open();
        let have_ended = || reading == Reading::Everything && !open.is_empty() && io.ended(open) == open;
        if core::mem::take(&mut self.is_closing) || have_ended() {
            self.sockets.close(io, open);
        }
    }

    fn withdraw(&mut self, io: &mut impl DataIo) {
        core::mem::take(&mut self.waiting).iter().for_each(|index| io.close(index));
    }
}
