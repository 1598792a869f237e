//! Connections: the core's put protocol over a lane, with a route chosen for each message.

mod control;
mod end;
mod exports;
mod imports;
mod link;
mod receive_lane;
mod receiving;
mod rx_offload;
mod send_lane;
mod sending;

pub(crate) use control::UserMessage;
pub use end::Message;
pub(crate) use link::Link;
pub use receiving::ReceiveConnection;
pub use sending::SendConnection;
