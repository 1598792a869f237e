//! Connections, and groups of them, over the lanes that reach a peer.
//!
//! A [`Runtime`] holds what one library instance shares. A [`Listener`] and a [`Connector`] make a
//! [`ReceiveConnection`] and a [`SendConnection`], which choose a lane for each message. A [`mesh::Mesh`] joins all
//! members of a group by such connections. None of their calls waits for a peer: "not yet" is `None`.
//!
//! Windows and maps are offered by `putlane-api`, whose engine is here too.

mod connection;
mod copies;
mod door;
pub mod group;
mod janitor;
mod join;
mod lane;
mod memory;
pub mod mesh;
mod resources;
mod runtime;
mod setup;
mod stats;
pub mod ucc;
mod wait;

pub use connection::{Message, ReceiveConnection, SendConnection};
pub use putlane_platform::{Error, ErrorKind, Result};
pub use resources::{CopyContext, Profile, Reader};
pub use runtime::Runtime;
pub use setup::{Connector, Listener};
