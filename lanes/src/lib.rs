//! Connections, and groups of them, over the lanes that reach a peer.
//!
//! A [`Runtime`] holds what one library instance shares. A [`Listener`] and a [`Connector`] make a
//! [`ReceiveConnection`] and a [`SendConnection`], which choose a lane for each message. None of their calls waits for
//! a peer: "not yet" is `None`. The one-sided calls of [`group`] and the exchanges of [`ucc`] are built on them.

/// The statistics' files.
pub mod stats {
    pub use crate::runtime::stats::{PeakMemory, Sent, StatsRecord, record_warnings};
}

mod connection;
pub mod group;
mod join;
mod link;
mod memory;
mod ring;
mod runtime;
mod tcp;
pub mod ucc;

pub use connection::{Connector, Listener, Message, ReceiveConnection, Runtime, SendConnection};
pub use join::Meeting;
pub use putlane_platform::{Error, ErrorKind, Result};
pub use runtime::resources::{Consumer, CopyContext, Profile};
