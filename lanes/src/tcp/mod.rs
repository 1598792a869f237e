//! The `tcp` lane: the core's [stream protocol](putlane_core::put::stream) on the kernel's sockets.
//!
//! The connection's control socket is the trunk, so an idle end has one descriptor. The program's own calls read and
//! write it. Streams are opened once there are long messages, and threads share the work on those.

mod dialler;
mod fabric;
mod offers;
mod receive_path;
mod receiver;
mod send_path;
mod sender;
mod streams;
mod trunk;

pub use fabric::{TcpFabric, TcpResources};
pub use receive_path::TcpReceivePath;
pub use receiver::TcpReceiver;
pub use send_path::TcpSendPath;
pub use sender::TcpSender;
pub use trunk::Reading;
