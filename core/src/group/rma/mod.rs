//! One-sided puts and gets on memory that the members of a group have registered, and the signals that follow them.
//!
//! A put into memory that the origin has mapped is a copy, and needs only [`Put::check`]. Any other is *relayed*:
//! the origin's [`Outbox`] lists it in a batch, and the target's [`Inbox`] lands it. A caller that can never wait
//! hands its operations to `Queues`, which start them in order.

mod command;
mod inbox;
mod outbox;
mod put;
pub mod queues;
mod relay;

pub use inbox::{Inbox, RelayRx};
pub use outbox::Receipt;
pub use outbox::{Outbox, Payload, RelayTx};
pub use put::{Addition, Effect, MAX_COPIED_FOR_GPU, Update};
pub use put::{BATCH_BYTES, MAX_COPIED, Put, SIGNAL_BYTES, Signal};
pub use relay::{CLOSE_AFTER, Need, PAUSE_AFTER, Relay};
