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
mod rounds;

pub use inbox::{GpuWrite, Inbox, RelayRx};
pub use outbox::{BufferKey, Outbox, Payload, Receipt, RelayTx};
pub use put::{
    Addition, BATCH_BYTES, Effect, MAX_CARRIED, MAX_COPIED, MAX_COPIED_FOR_GPU, Put, RelayedPut,
    SIGNAL_BYTES, Signal, Update, longest_in_batch, word_of,
};
pub use relay::{CLOSE_AFTER, Need, PAUSE_AFTER, PeerRelay};
pub use rounds::Rounds;
