//! Making stream sockets that never block.

use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::standard_streams;

pub const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
/// The calls that the kernel holds for a listener that expects no peer.
pub const BACKLOG: i32 = 128;

pub fn stream_socket(family: AddressFamily) -> rustix::io::Result<OwnedFd> {
    standard_streams::reserve();
    socket_with(family, SocketType::STREAM, FLAGS, None)
}
