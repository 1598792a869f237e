//! putlane's core over the real world: shared memory, CUDA and UCX.
//!
//! A [`Runtime`] holds what one library instance shares. A [`Listener`] and a [`Connector`] make a
//! [`ReceiveConnection`] and a [`SendConnection`], which choose a lane for each message. No call waits for
//! a peer: "not yet" is `None`. A [`mesh::Mesh`] joins all members of a group by such connections.

mod compat;
mod connection;
mod janitor;
pub mod mesh;
mod runtime;
mod setup;
mod stats;
mod ucx;
pub mod window;

pub use compat::*;
pub use connection::{Message, ReceiveConnection, SendConnection};
use putlane_platform::host;
pub use putlane_platform::{Error, ErrorKind, Result};
pub use runtime::Runtime;
pub use setup::{Connector, Listener};
