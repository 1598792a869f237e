//! putlane's core over the real world: shared memory, CUDA and UCX.
//!
//! A [`Runtime`] holds what one library instance shares. A [`Listener`] and a [`Connector`] make a
//! [`ReceiveConnection`] and a [`SendConnection`], which choose a lane for each message. No call waits for
//! a peer: "not yet" is `None`. A [`mesh::Mesh`] joins all members of a group by such connections.

pub mod boundary;
mod connection;
pub mod cuda;
pub mod devices;
mod error;
mod host;
mod janitor;
pub mod loaded;
pub mod log;
pub mod mesh;
mod runtime;
mod scarcity;
pub mod settings;
mod setup;
mod socket;
mod standard_streams;
mod stats;
pub mod storage;
mod ucx;
mod unforked;
pub mod window;

pub use connection::{Message, ReceiveConnection, SendConnection};
pub use error::{Error, ErrorKind, Result};
pub use host::shareable;
pub use runtime::Runtime;
pub use setup::{Connector, Listener};
pub use ucx::{installed_version as ucx_version, transports as ucx_transports};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks state that stays consistent even if a holder panicked.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
