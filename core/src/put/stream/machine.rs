//! What an end of a connection needs from its machine, and what the machine must call. No call waits.
//!
//! Memory is named by address. An end names only what lies in a buffer of an open request, or in one of its rings.

use heapless::Vec;

use super::block::{BLOCKS, SocketSet};
use crate::Error;
use crate::base::time::Instant;
use crate::link::control::ListenHandle;
use crate::link::silence::{Patience, Signs};
use crate::memory::region::Span;

/// One of a connection's sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Socket {
    Control,
    Data(usize),
}

/// How far a data socket has come that was called or offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    Pending,
    /// The receiver has admitted it. The sender learns that on the socket itself, where nothing else comes its way.
    Open,
    Failed,
}

/// How far to read the control socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    /// No further than the caller needs, and with no system call that is likely to find nothing.
    Needed,
    /// Until the kernel says that nothing is left, which also shows the socket's end.
    Everything,
}

/// The buffer of a send or a receive.
pub trait Buffer: Copy {
    fn span(&self) -> Span;
    /// Whether sockets cannot reach it, so that its bytes pass through the staging ring.
    fn is_staged(&self) -> bool;
}

/// The control socket, and the control messages that share it with the frames.
pub trait ControlIo {
    type Error: From<Error> + Clone;

    /// The time of the current call.
    fn now(&self) -> Instant;
    /// Writes the start of `frames` followed by `payload`, and returns the number of bytes, which may be 0. The next call
    /// begins with the rest of them.
    fn write(&mut self, frames: &[u8], payload: Span) -> Result<usize, Self::Error>;
    /// Reads into `payload` and then into `ahead`, and returns the number of bytes, which may be 0. The socket's end is an
    /// error.
    fn read(&mut self, payload: Span, ahead: &mut [u8]) -> Result<usize, Self::Error>;
    /// Whether a read would find bytes that the socket no longer shows, since they have been decrypted already.
    fn holds_input(&self) -> bool;
    /// Puts payload that was read ahead in its place.
    fn store(&mut self, to: u64, bytes: &[u8]);
    /// Has the kernel acknowledge now what has come.
    fn acknowledge(&mut self);
    /// Ends the socket at once, so that the peer learns of it although what we have written does not arrive.
    fn reset(&mut self);
    /// The bytes that a socket has taken and the other machine has not acknowledged. It is still known after a reset.
    fn unacknowledged(&self, socket: Socket) -> u64;
    fn signs(&self, socket: Socket) -> Signs;
    /// Takes in the next bytes of the peer's control messages.
    fn take_in(&mut self, bytes: &[u8]);
    /// The next bytes of our control messages, of which only whole ones may be queued.
    fn outgoing(&self) -> &[u8];
    /// Drops so many of those, which are now on their way.
    fn consume(&mut self, len: usize);
}

/// The data sockets. Each has a queue of up to [`BLOCKS`] pieces, which a
/// [`PieceMover`](super::PieceMover) works off, on any thread. A receiver has the kernel acknowledge at once when a queue
/// runs empty, since the sender waits for that.
pub trait DataIo: ControlIo {
    /// Sets descriptors aside for up to so many data sockets, in place of those that were set aside and not used.
    fn reserve(&mut self, most: u8) -> u8;
    /// The sender starts to call a data socket. False if it cannot.
    fn dial(&mut self, index: usize, offer: ListenHandle) -> bool;
    /// The receiver starts to wait for one. `None` if it cannot.
    fn offer(&mut self, index: usize) -> Option<ListenHandle>;
    fn poll_opening(&mut self, index: usize) -> Opening;
    /// Closes a data socket, or gives up opening it. The memory of its pieces is not touched afterwards.
    fn close(&mut self, index: usize);
    /// Which of these sockets have been closed by the peer or reset, with nothing left to read.
    fn ended(&self, among: SocketSet) -> SocketSet;
    /// No piece is made shorter, since each costs system calls.
    fn shortest_piece(&self) -> u32;
    fn queue(&mut self, index: usize, piece: Span);
    /// A wrapping count of the pieces that a data socket has moved since it was opened.
    fn finished(&self, index: usize) -> u32;
    /// Why a data socket moves no more pieces, if that is so.
    fn fault(&self, index: usize) -> Option<Self::Error>;
    /// Lets other threads begin on the pieces of these sockets.
    fn schedule(&mut self, among: SocketSet);
    /// Sees that what has been scheduled gets done.
    fn assist(&mut self);
}

/// The sockets, and the copies that stand between them and some buffers.
pub trait Machine: DataIo {
    type Buffer: Buffer;
    /// Names a copy that has been started.
    type Copy: Copy;

    /// The address of `len` bytes at `at` in the staging ring.
    fn staged(&self, at: u32, len: u32) -> Result<u64, Self::Error>;
    /// Starts a copy between those bytes and the ones at `offset` in a buffer: out of a sender's, or into a receiver's.
    /// `None` means "not yet".
    fn stage(
        &mut self,
        buffer: &Self::Buffer,
        offset: u64,
        at: u32,
        len: u32,
    ) -> Result<Option<Self::Copy>, Self::Error>;
    fn is_copied(&mut self, copy: Self::Copy) -> Result<bool, Self::Error>;
    /// Copies host memory in whole aligned words.
    fn copy_words(&mut self, to: u64, from: Span);
}

/// What the two ends do alike.
pub trait End<M: Machine> {
    /// Acts on what the peer has said, and writes what waits. A receiver thereby advances every open receive.
    fn listen(&mut self, io: &mut M, reading: Reading) -> Result<(), M::Error>;
    /// Writes what waits, and returns the bytes that the other machine lacks before it has all our control messages.
    fn send_control_messages(&mut self, io: &mut M) -> u64;
    /// Loses a peer that nothing of ours has reached for too long. It is due a few times a second, whether or not the
    /// program makes calls, and mostly costs only a comparison.
    fn watch(&mut self, io: &mut M, patience: Patience);
    /// Why nothing comes after what has been read, if that is so. No further send will be done then.
    fn ending(&self) -> Option<&M::Error>;
    /// Whether it needs [`Self::listen`] now and then although the program makes no call.
    fn needs_tending(&self) -> bool;
    /// Whether messages are waiting for their buffers. The program's receives then read on by themselves, and reading
    /// everything now and then would only send the whole flow through the holding ring.
    fn is_behind(&self) -> bool {
        false
    }
    /// Whether no block is on its way or held, so that its rings hold nothing.
    fn is_drained(&self) -> bool;
    /// Sends the control messages that wait, and ends all use of the buffers, apart from the copies that it returns.
    fn sever(&mut self, io: &mut M) -> Vec<M::Copy, BLOCKS>;
}
