//! Making a connection, without ever blocking.
//!
//! The connecting side tries the listener's socket in the shared directory, then its TCP address. Whichever
//! answers decides the control lane. The socket then stays open as the connection's control socket.

mod connector;
mod handshake;
mod listener;

pub use connector::Connector;
pub use listener::Listener;
