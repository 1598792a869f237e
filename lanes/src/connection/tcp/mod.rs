//! The paths of the `tcp` lane, whose frames share the control socket.

mod receiver;
mod sender;

pub use receiver::TcpReceivePath;
pub use sender::TcpSendPath;
