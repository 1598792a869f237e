//! TCP sockets that never block: making them, and what the kernel knows about them.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use linux_raw_sys::net::tcp_info;
use putlane_core::base::time::Instant;
use putlane_core::link::silence::{Signs, Silence};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, sockopt};

use super::stream::{BACKLOG, stream_socket};
use crate::{Error, ErrorKind};

/// A link-local address means nothing without the number of its interface, which any other ignores.
pub fn address(ip: IpAddr, port: u16, interface: u32) -> SocketAddr {
    match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => SocketAddrV6::new(ip, port, 0, interface).into(),
        _ => (ip, port).into(),
    }
}

/// The number of the interface to which a socket with a link-local address belongs, and else 0.
pub fn interface_of(socket: BorrowedFd) -> u32 {
    net::getsockname(socket)
        .ok()
        .and_then(|name| SocketAddrV6::try_from(name).ok())
        .map_or(0, |name| name.scope_id())
}

fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

/// A socket that fails once the other machine has been silent for `limit`. Accepted ones inherit that.
fn socket(address: SocketAddr, limit: Duration) -> Result<OwnedFd> {
    let socket = stream_socket(family(address.ip()))?;
    let period = Duration::from_secs((limit.as_secs() / 16).max(1));
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, period)?;
    sockopt::set_tcp_keepintvl(&socket, period)?;
    sockopt::set_tcp_user_timeout(&socket, limit.as_millis() as u32)?;
    Ok(socket)
}

/// Starts to connect. The first write that is not refused for now shows the outcome.
pub fn dial(address: SocketAddr, limit: Duration) -> Result<OwnedFd> {
    let socket = socket(address, limit)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
        Err(cause) => Err(cause),
    }
}

/// Listens on the first free port of a range, or on any. `Errno::ADDRINUSE` means that there is none.
pub fn listen(
    mut address: SocketAddr,
    ports: Option<RangeInclusive<u16>>,
    limit: Duration,
) -> Result<(OwnedFd, SocketAddr)> {
    for port in ports.unwrap_or(0..=0) {
        address.set_port(port);
        let socket = socket(address, limit)?;
        // The connections of an earlier job must not keep a port of a small range for a minute.
        sockopt::set_socket_reuseaddr(&socket, port != 0)?;
        match net::bind(&socket, &address).and_then(|()| net::listen(&socket, BACKLOG)) {
            Err(Errno::ADDRINUSE) => continue,
            listening => listening?,
        }
        let bound = net::getsockname(&socket)?.try_into()?;
        return Ok((socket, bound));
    }
    Err(Errno::ADDRINUSE)
}

/// Whether `wanted` sockets could be bound at once, in a range or on any port. It is false only for want of ports.
pub fn has_free_ports(ip: IpAddr, ports: Option<RangeInclusive<u16>>, wanted: usize) -> bool {
    let bind = |port| -> Result<OwnedFd> {
        let socket = stream_socket(family(ip))?;
        net::bind(&socket, &SocketAddr::new(ip, port)).map(|()| socket)
    };
    let candidates = ports.map_or_else(|| vec![0; wanted], Iterator::collect);
    let free = candidates.into_iter().map(bind).filter(|bound| !matches!(bound, Err(Errno::ADDRINUSE)));
    free.take(wanted).collect::<Vec<_>>().len() == wanted
}

/// Sends any acknowledgement that the kernel has put off, and has it put off those that follow.
pub fn acknowledge(socket: BorrowedFd) {
    let _ = sockopt::set_tcp_quickack(socket, true).and_then(|()| sockopt::set_tcp_quickack(socket, false));
}

/// The bytes that have been written and have not left yet. Closing with input unread would drop them.
pub fn unsent(socket: BorrowedFd) -> u64 {
    queued(socket, libc::SIOCOUTQNSD)
}

/// The bytes that have been written, and that the other machine has not confirmed.
pub fn unconfirmed(socket: BorrowedFd) -> u64 {
    queued(socket, libc::TIOCOUTQ)
}

fn queued(socket: BorrowedFd, request: libc::Ioctl) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: both requests write one integer.
    unsafe { libc::ioctl(socket.as_raw_fd(), request, &mut bytes) };
    bytes as u64
}

/// Holds a connected socket to its limit on silence, in the kernel's place.
pub struct LinkWatch(Silence);

impl LinkWatch {
    pub fn new(socket: BorrowedFd, now: Instant, limit: Duration) -> Self {
        // A sandbox's own TCP may count no segments, and its limit is then better than none.
        if signs(socket).segments > 0 {
            let _ = sockopt::set_tcp_user_timeout(socket, i32::MAX as u32);
        }
        Self(Silence::new(now, limit))
    }

    /// It is an error if the other machine has been silent for too long. Most calls cost only a comparison.
    #[inline]
    pub fn check(&mut self, socket: BorrowedFd, now: Instant) -> crate::Result<()> {
        if self.0.has_lasted(now, || signs(socket)) {
            let reason = "Connection timed out: its machine has been silent for PUTLANE_LINK_TIMEOUT";
            return Err(Error::new(ErrorKind::Remote, reason));
        }
        Ok(())
    }
}

fn signs(socket: BorrowedFd) -> Signs {
    let mut len = size_of::<tcp_info>() as libc::socklen_t;
    // SAFETY: the structure holds only numbers, and the kernel writes at most `len` bytes of it.
    let info = unsafe {
        let mut info: tcp_info = std::mem::zeroed();
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        );
        info
    };
    let segments = info.tcpi_segs_in;
    Signs { segments, awaits_answer: segments > 0 && (info.tcpi_probes > 0 || info.tcpi_unacked > 0) }
}
