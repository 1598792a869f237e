//! Which of a connection's data sockets are open, and how far each has come with its pieces.

use super::block::{MAX_DATA_SOCKETS, SocketSet, StreamBlock};
use super::machine::{ControlIo, DataIo, Opening, Socket};
use crate::Error;
use crate::link::silence::{Looks, Patience, Silence, Waiting};
use crate::memory::region::Span;

/// For each data socket of a block, how many pieces it must have finished for the block to be done.
#[derive(Clone, Copy, Default)]
pub struct SocketMarks {
    data_sockets: SocketSet,
    counts: [u32; MAX_DATA_SOCKETS],
}

impl SocketMarks {
    pub fn uses_data_sockets(&self) -> bool {
        !self.data_sockets.is_empty()
    }
}

#[derive(Default)]
pub struct DataSockets {
    /// Its sockets are the open ones, and its counts are of all the pieces that they have been given.
    queued: SocketMarks,
    /// The counts at which each socket was opened. They run on, since a block may outlive a socket that it is done with.
    opened_at: [u32; MAX_DATA_SOCKETS],
    /// Those that have been given a piece since they were last found to be acknowledged.
    used: SocketSet,
}

impl DataSockets {
    pub fn open(&self) -> SocketSet {
        self.queued.data_sockets
    }

    /// Those with a piece still to move.
    pub fn busy(&self, io: &impl DataIo) -> SocketSet {
        self.behind(io, &self.queued)
    }

    /// Those that have not finished their piece of a block.
    pub fn behind(&self, io: &impl DataIo, marks: &SocketMarks) -> SocketSet {
        let finished = |index: usize| self.opened_at[index].wrapping_add(io.finished(index));
        marks.data_sockets.filter(|index| {
            self.open().has(index) && (finished(index).wrapping_sub(marks.counts[index]) as i32) < 0
        })
    }

    /// Those of a sender with bytes that the other machine has not acknowledged, written or not.
    pub fn unacknowledged(&mut self, io: &impl DataIo) -> SocketSet {
        let busy = self.busy(io);
        self.used = self.used.filter(|index| busy.has(index) || io.unacknowledged(Socket::Data(index)) > 0);
        self.used
    }

    /// Takes in those of the `opening` sockets that have been admitted, and leaves there the ones that may still be.
    pub fn take_in(&mut self, io: &mut impl DataIo, opening: &mut SocketSet) {
        *opening = opening.filter(|index| {
            let state = io.poll_opening(index);
            if state == Opening::Open {
                (self.queued.data_sockets, self.opened_at[index]) =
                    (self.open().with(index), self.queued.counts[index]);
            }
            state == Opening::Pending
        });
    }

    /// Closes these, whether they are open or only opening.
    pub fn close(&mut self, io: &mut impl DataIo, sockets: SocketSet) {
        sockets.iter().for_each(|index| io.close(index));
        (self.queued.data_sockets, self.used) = (self.open().without(sockets), self.used.without(sockets));
    }

    /// Whether all of a block's data sockets are open.
    pub fn can_carry(&self, block: StreamBlock) -> bool {
        block.data_sockets.without(self.open()).is_empty()
    }

    /// Hands the pieces of a block at `address` to its data sockets, which must be open.
    pub fn queue(&mut self, io: &mut impl DataIo, block: StreamBlock, address: u64) -> SocketMarks {
        let mut data_sockets = SocketSet::default();
        for (index, at, len) in block.pieces() {
            io.queue(index, Span { base: address + u64::from(at), len: len.into() });
            self.queued.counts[index] = self.queued.counts[index].wrapping_add(1);
            (data_sockets, self.used) = (data_sockets.with(index), self.used.with(index));
        }
        SocketMarks { data_sockets, ..self.queued }
    }

    /// Lets other threads begin on the pieces that wait. True if there are any.
    pub fn schedule(&self, io: &mut impl DataIo) -> bool {
        let busy = self.busy(io);
        if !busy.is_empty() {
            io.schedule(busy);
        }
        !busy.is_empty()
    }
}

/// Holds each of an end's sockets to the limit on silence.
#[derive(Default)]
pub struct SocketWatch {
    pub looks: Looks,
    control: Silence,
    data: [Silence; MAX_DATA_SOCKETS],
}

impl SocketWatch {
    /// Looks at the control socket, and at the data sockets on which something is `awaited`. An idle one may be cut off
    /// without harm. It is an error if the peer is lost.
    pub fn look(
        &mut self,
        io: &mut impl ControlIo,
        patience: Patience,
        waiting: Waiting,
        awaited: SocketSet,
    ) -> Result<(), Error> {
        let look = |silence: &mut Silence, socket, is_awaited: bool| {
            silence.look(
                io.now(),
                patience,
                (is_awaited && patience.counts(waiting)).then(|| io.signs(socket)),
            )
        };
        let mut data = self.data.iter_mut().enumerate();
        look(&mut self.control, Socket::Control, true)
            .and_then(|()| {
                data.try_for_each(|(index, silence)| look(silence, Socket::Data(index), awaited.has(index)))
            })
            .inspect_err(|_| io.reset())
    }
}
