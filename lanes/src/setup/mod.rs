//! Making a connection, without ever blocking.
//!
//! The connecting side tries the listener's socket in the shared directory, then its TCP address. Whichever
//! answers decides the control path: shared memory or UCX. The socket then stays open for notices, and its
//! end tells each side that the other is gone.

mod connector;
mod directory;
mod listener;
mod lobby;

pub use connector::Connector;
pub(crate) use directory::sweep;
pub use listener::Listener;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use crate::standard_streams;

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
/// The calls that the kernel holds for a listener, beyond those of the peers that it expects.
const BACKLOG: i32 = 128;

fn stream_socket(family: AddressFamily) -> rustix::io::Result<OwnedFd> {
    standard_streams::reserve();
    socket_with(family, SocketType::STREAM, FLAGS, None)
}

/// A TCP socket that fails once the other machine has been silent for `limit`. Accepted ones inherit that.
fn tcp_socket(address: SocketAddr, limit: Duration) -> rustix::io::Result<OwnedFd> {
    let socket = stream_socket(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
    let period = Duration::from_secs((limit.as_secs() / 8).max(1));
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, period)?;
    sockopt::set_tcp_keepintvl(&socket, period)?;
    sockopt::set_tcp_user_timeout(&socket, limit.as_millis() as u32)?;
    Ok(socket)
}
