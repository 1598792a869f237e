//! TCP sockets that never block: making them, and what the kernel knows about them.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use linux_raw_sys::net::tcp_info;
use putlane_core::link::silence::{Patience, Signs, plain_socket_limit};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, sockopt};

use super::stream::{BACKLOG, stream_socket};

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

/// How long the kernel lets a plain socket go on sending again. Its defaults stand in for settings that cannot be read.
pub fn kernel_limit() -> Duration {
    let setting = |name| std::fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).unwrap_or_default();
    let longest_wait = Duration::from_millis(setting("tcp_rto_max_ms").trim().parse().unwrap_or(120_000));
    plain_socket_limit(setting("tcp_retries2").trim().parse().unwrap_or(15), longest_wait)
}

/// A socket that sends keepalive probes, and that the kernel holds to the limit until [`lift_limit`]. Accepted ones
/// inherit that.
fn socket(address: SocketAddr, patience: Patience) -> Result<OwnedFd> {
    let socket = stream_socket(family(address.ip()))?;
    let period = patience.probe_period();
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, period)?;
    sockopt::set_tcp_keepintvl(&socket, period)?;
    sockopt::set_tcp_user_timeout(&socket, patience.limit.as_millis() as u32)?;
    Ok(socket)
}

/// Starts to connect. [`has_connected`] shows the outcome, and so does the first write that is not refused for now.
pub fn dial(address: SocketAddr, patience: Patience) -> Result<OwnedFd> {
    let socket = socket(address, patience)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
        Err(cause) => Err(cause),
    }
}

/// Whether a call has gone through. It is an error, once, if it has failed.
pub fn has_connected(socket: BorrowedFd) -> Result<bool> {
    // The error is asked for only once the call is over, since the kernel also keeps passing ones there.
    if !poll(&mut [PollFd::new(&socket, PollFlags::OUT)], Some(&Timespec::default()))
        .is_ok_and(|ready| ready > 0)
    {
        return Ok(false);
    }
    sockopt::socket_error(socket)?.map(|()| true)
}

/// Listens on the first free port of a range, or on any. `Errno::ADDRINUSE` means that there is none.
pub fn listen(
    mut address: SocketAddr,
    ports: Option<RangeInclusive<u16>>,
    patience: Patience,
) -> Result<(OwnedFd, SocketAddr)> {
    for port in ports.unwrap_or(0..=0) {
        address.set_port(port);
        let socket = socket(address, patience)?;
        // The kernel counts from the last probe that was answered, and so would end a call that waits here too early.
        sockopt::set_tcp_user_timeout(&socket, 2 * patience.limit.as_millis() as u32)?;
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

/// Sends any acknowledgement that the kernel has put off, on a socket that has nothing to send one along with.
pub fn stop_delaying_acknowledgements(socket: BorrowedFd) {
    let _ = sockopt::set_tcp_quickack(socket, true);
}

/// Gives a socket at once the receive buffer that the kernel would let it grow only while it is being read. That takes no
/// memory while nothing waits.
pub fn enlarge_receive_buffer(socket: BorrowedFd) {
    // Unlike `SO_RCVBUF`, a high water mark enlarges the buffer without fixing its size.
    for mark in [2 << 20, 1 as libc::c_int] {
        let (value, len) = ((&raw const mark).cast(), size_of_val(&mark) as libc::socklen_t);
        // SAFETY: the option reads one integer.
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len) };
    }
}

/// Ends a connection at once with a reset, which needs no room in the peer's window. The descriptor stays open.
pub fn reset(socket: BorrowedFd) {
    let _ = net::connect_unspec(socket);
}

/// The bytes that have been written, and that the other machine has not acknowledged.
pub fn unacknowledged(socket: BorrowedFd) -> u64 {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one integer.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes as u64
}

/// Leaves it to the core's [rules](putlane_core::link::silence) when a connected socket has been silent for too long.
pub fn lift_limit(socket: BorrowedFd) {
    // A sandbox's own TCP may count no segments, and its limit is then better than none.
    if signs(socket).segments > 0 {
        let _ = sockopt::set_tcp_user_timeout(socket, i32::MAX as u32);
    }
}

fn info(socket: BorrowedFd) -> tcp_info {
    let mut len = size_of::<tcp_info>() as libc::socklen_t;
    // SAFETY: the structure holds only numbers, and the kernel writes at most `len` bytes of it.
    unsafe {
        // An old kernel leaves the peer's window as it is here.
        let mut info = tcp_info { tcpi_snd_wnd: u32::MAX, ..std::mem::zeroed() };
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut len,
        );
        info
    }
}

/// The length of a full segment, and the room that the peer offers. It waits for a thread that is writing to the socket.
pub fn segment_and_window(socket: BorrowedFd) -> (u32, u32) {
    let info = info(socket);
    (info.tcpi_snd_mss, info.tcpi_snd_wnd)
}

pub fn signs(socket: BorrowedFd) -> Signs {
    let info = info(socket);
    if info.tcpi_segs_in == 0 {
        return Signs::default();
    }
    Signs {
        segments: info.tcpi_segs_in,
        acknowledged: info.tcpi_bytes_acked,
        // A peer that is short of memory closes its window on bytes that have left.
        has_bytes_in_flight: info.tcpi_unacked > 0 && info.tcpi_snd_wnd > 0,
        is_idle: info.tcpi_unacked == 0 && info.tcpi_notsent_bytes == 0,
        probes: info.tcpi_probes,
        resends: info.tcpi_retransmits,
    }
}
