//! The put protocol of one connection, which carries messages one way.
//!
//! 1. The [`Receiver`] posts a *ready* record that lists up to [`MAX_GROUP`] tagged buffers.
//! 2. The [`Sender`] matches a send to the oldest ready record, and asks its lane for a [`Route`].
//! 3. It puts the bytes straight into the buffer, or piece by piece into the receiver's staging ring.
//! 4. A *delivery* record acknowledges each piece and states the message's real size. The receiver copies
//!    staged pieces out and returns their room as credit.
//!
//! A short message may skip the wait in step 2 and travel *inline*, in a record of its own. The receiver holds
//! that record until it has a buffer, for which it then need not send a ready record.
//!
//! A lane may instead leave step 3 to the receiver, which *pulls* the message out of the sender's buffer. That
//! takes the least room in the staging ring, whose credit tells the sender that its buffer is free.
//!
//! Neither side has a thread or a clock: they move only inside their methods.

mod receiver;
mod record;
mod sender;
mod staging;

pub use receiver::{ReceiveLane, Receiver, Sizes};
pub use sender::{Destination, PutState, Route, SendLane, Sender};

use crate::Error;
use crate::channel::Wire;
use crate::region::{MemoryKind, Span};

/// The most buffers in one receive.
pub const MAX_GROUP: usize = 8;
/// The most receives that may be open, or posted and not yet matched.
pub const WINDOW: usize = 64;
/// The longest message that can travel inline.
pub const MAX_INLINE: usize = 256;
/// Staged pieces start on multiples of this, in the ring and in their message.
pub const PIECE_ALIGN: u32 = 64;

/// What both ends of a connection agree on before they start.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The size of the staging ring: a power of two, from `4 * PIECE_ALIGN` to 1 GiB.
    pub staging_bytes: u32,
    /// Where every wrapping counter starts, rounded down to [`PIECE_ALIGN`] for the staging ring.
    pub first_id: u32,
}

/// One buffer of a receive, as the sender learns it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    /// Picks this buffer within its group.
    pub tag: i32,
    /// Its addresses in the receiver's process.
    pub span: Span,
    /// Where it lives.
    pub kind: MemoryKind,
    /// The key of the exported region around it, or 0 if the sender must stage.
    pub region: u64,
}

/// What both ends need from a lane.
pub trait Transport: Wire {
    /// The lane's own errors, and the protocol's.
    type Error: From<Error>;
    /// Names a copy in progress.
    type Ticket;

    /// Pushes out records and copies that were held back for batching. True once no record waits on this side.
    fn flush(&mut self) -> Result<bool, Self::Error>;
}
