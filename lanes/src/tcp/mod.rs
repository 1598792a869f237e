//! The `tcp` lane: the core's [stream protocol](putlane_core::put::stream) on the kernel's sockets.
//!
//! Frames and short messages share the control socket, so an idle end has one descriptor. The program's own calls read
//! and write it. Data sockets are opened once there are long messages, and threads share the work on those.

mod coding;
mod control_socket;
mod data_socket;
mod data_sockets;
mod machine;
mod path;
mod resources;
mod transfer;

pub use path::{TcpReceiver, TcpSender};
pub use resources::TcpResources;
