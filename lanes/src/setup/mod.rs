//! Making a connection, without ever blocking.
//!
//! The connecting side tries the listener's socket in the shared directory, then its TCP address. Whichever
//! answers decides the control path: shared memory or UCX. The socket then stays open for notices, and its
//! end tells each side that the other is gone.

mod connector;
mod listener;
mod lobby;

pub use connector::Connector;
pub use listener::Listener;
