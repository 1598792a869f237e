//! The put protocol of one connection, which carries messages one way.
//!
//! 1. The [`Receiver`] posts a *ready* record (ready to receive, or RTR) that lists up to [`MAX_GROUP`] tagged buffers.
//! 2. The [`Sender`] matches a send to the oldest ready record, and asks its lane for a [`Route`].
//! 3. It puts the bytes straight into the buffer, or piece by piece into the receiver's staging ring.
//! 4. A *delivery* record acknowledges each piece and states the message's real size. The receiver copies
//!    staged pieces out and returns their room as credit.
//!
//! A short message may skip the wait in step 2 and travel *inline*, in a record of its own. The receiver holds
//! that record until it has a buffer, for which it then need not send a ready record.
//!
//! A lane may instead leave step 3 to the receiver, which *pulls* the message out of the sender's buffer. That
//! takes the least room in the staging ring, whose credit tells the sender that its buffer is free. The system may
//! refuse a pull at any time. The receiver then marks its credit, and the sender stages every message to pull that this
//! credit does not cover. Later messages may land before those.
//!
//! Neither side has a thread or a clock: they move only inside their methods.

pub mod channel;
pub mod packet;
pub mod rdma;
mod receiver;
mod record;
pub mod route;
mod sender;
mod staging;
mod terms;

pub use channel::MAX_INLINE;
pub use receiver::{ReceiveLane, Receiver};
pub use sender::{Destination, PutState, Route, SendLane, Sender};
pub use terms::{PIECE_ALIGN, PostedBuffer, RingTerms, Transport};

pub use super::posted::{Sizes, WINDOW};
pub use crate::base::limits::MAX_GROUP;
