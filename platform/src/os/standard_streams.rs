//! Keeps our descriptors off the numbers of standard input, output and error.
//!
//! A program may run with any of the three closed. The next file to be opened would take that number, and whatever
//! is printed afterwards would land in shared memory or on a peer's socket. A stream that is closed while UCX's own
//! thread is still accepting a connection's sockets cannot be covered.

use std::io;
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags, open};

use crate::os::limits::is_free;

/// Fills each closed number with a placeholder, on which reads and writes fail as they did before. Call it before
/// making a descriptor. It also covers those that UCX and the CUDA driver make from then on.
pub fn reserve() {
    while (0..=libc::STDERR_FILENO).any(is_free) {
        // If nothing can be opened, the caller's own attempt fails too, and names the cause.
        let Ok(placeholder) = open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) else { return };
        if placeholder.as_raw_fd() > libc::STDERR_FILENO {
            return;
        }
        let _ = placeholder.into_raw_fd();
    }
}

/// Moves a descriptor to a higher number if it needs one. This is for calls that are polled, where [`reserve`] would
/// add three system calls to each attempt.
pub fn avoid(descriptor: OwnedFd) -> io::Result<OwnedFd> {
    // The copy gets a number of 3 or more.
    if descriptor.as_raw_fd() > libc::STDERR_FILENO { Ok(descriptor) } else { descriptor.try_clone() }
}
