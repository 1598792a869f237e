//! Connections: the core's put protocol over a lane.

mod control;
mod end;
mod exports;
mod handshake;
mod imports;
mod link;
mod path;
mod receiving;
mod rings;
mod rx_offload;
mod sending;
mod tcp;

pub(crate) use control::UserMessage;
pub use end::Message;
pub(crate) use handshake::Handshake;
pub use receiving::ReceiveConnection;
pub use sending::SendConnection;
