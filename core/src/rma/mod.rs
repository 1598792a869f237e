//! One-sided puts into memory that the members of a group have registered, and the signals that follow them.
//!
//! A put into memory that the origin has mapped is a copy, and needs only [`Put::check`]. Any other is *relayed*:
//! the origin's [`Outbox`] lists it in a batch, and the target's [`Inbox`] lands it.

mod command;
mod inbox;
mod outbox;
mod put;
mod relay;

pub use inbox::{Inbox, RelayRx};
pub use outbox::{Outbox, Payload, RelayTx};
pub use put::{BATCH_BYTES, MAX_COPIED, Put, SIGNAL_BYTES, Signal};
#[doc(hidden)]
pub use relay::{CLOSE_AFTER, Need, PAUSE_AFTER, Relay};
