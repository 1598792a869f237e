//! Connections: the core's put protocol over a lane.

mod end;
mod receiving;
mod runtime;
mod rx_offload;
mod sending;
mod setup;

pub use end::Message;
pub use receiving::ReceiveConnection;
pub use runtime::Runtime;
pub use sending::SendConnection;
pub use setup::{Connector, Listener};

pub(crate) use crate::link::control::UserMessage;
