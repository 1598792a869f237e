//! The `tcp` lane: the core's [stream protocol](putlane_core::put::stream) on the kernel's sockets.
//!
//! The connection's control socket is the trunk, so an idle end has one descriptor. The program's own calls read and
//! write it. Streams are opened once there are long messages, and threads share the work on those.

mod dialler;
mod fabric;
mod offers;
mod receiver;
mod sender;
mod streams;
mod trunk;

pub use fabric::TcpResources;
pub use receiver::TcpReceiver;
pub use sender::TcpSender;
