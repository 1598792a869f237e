//! Connections: the core's put protocol over a lane.

mod connector;
mod control;
mod end;
mod exports;
mod handshake;
mod imports;
mod link;
mod listener;
mod path;
mod receiving;
mod rings;
pub mod runtime;
mod rx_offload;
mod sending;
mod tcp;

pub use connector::Connector;
pub(crate) use control::UserMessage;
pub use end::Message;
pub use listener::Listener;
pub use receiving::ReceiveConnection;
pub use runtime::Runtime;
pub use sending::SendConnection;
