//! Making stream sockets that never block.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use super::standard_streams;

pub const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
/// The calls that the kernel holds for a listener, beyond those of the peers that it expects.
pub const BACKLOG: i32 = 128;

pub fn stream_socket(family: AddressFamily) -> rustix::io::Result<OwnedFd> {
    standard_streams::reserve();
    socket_with(family, SocketType::STREAM, FLAGS, None)
}

/// A TCP socket that fails once the other machine has been silent for `limit`. Accepted ones inherit that.
pub fn tcp_socket(address: SocketAddr, limit: Duration) -> rustix::io::Result<OwnedFd> {
    let socket = stream_socket(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
    let period = Duration::from_secs((limit.as_secs() / 8).max(1));
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, period)?;
    sockopt::set_tcp_keepintvl(&socket, period)?;
    sockopt::set_tcp_user_timeout(&socket, limit.as_millis() as u32)?;
    Ok(socket)
}
