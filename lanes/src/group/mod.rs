//! Groups whose members put into each other's memory, by symmetric [`Window`] or by exported [`Map`].
//!
//! Where the origin can map the target's memory, a put is a copy and a signal is a store. Otherwise the put is
//! relayed over the group's connections, and the target's progress thread lands it, unless one of the target's own
//! calls is waiting and does that sooner. The first failure ends the group, for the other members too.
//!
//! This is the engine of `putlane-api`, which adds ownership. Calls that wait take a time limit, and answer `false` or
//! `None` when it runs out. A [`QueuedGroup`] is the same engine for NCCL's RMA plugin, whose operations cannot wait.

mod carrier;
mod collective;
mod doorbell;
mod flush;
mod gates;
mod get;
mod life;
mod local;
mod map;
mod member;
mod operation;
mod peer;
mod progress;
mod protocol;
mod put;
mod queued;
mod queued_window;
mod state;
mod streams;
mod target;
mod ticket;
mod window;

pub use life::Candidate;
pub use map::{HANDLE_BYTES, Import, Map};
pub use member::Group;
pub use operation::{Operation, Place, Transfer};
pub use putlane_core::group::rma::Effect;
pub use putlane_platform::cuda::ordered::Stream;
pub use queued::QueuedGroup;
pub use target::Target;
pub use ticket::Ticket;
pub use window::Window;
