//! Tells a shortage of descriptors, memory or ports, which may pass, from something that the machine lacks.

use std::fmt::Display;
use std::io;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::{Error, ErrorKind, Result};

pub fn is_shortage(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

/// The result of a look at something that may be absent or forbidden, which gives `None`. A shortage is an error
/// instead, since it says nothing about what is there.
pub fn unless_scarce<T>(action: impl Display, outcome: io::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(cause) if is_shortage(&cause) => Err(Error::system(action, cause)),
        outcome => Ok(outcome.ok()),
    }
}

/// The kernel's own words for this blame the address.
pub fn no_free_port(action: impl Display) -> Error {
    Error::new(ErrorKind::System, "no port is free; widen net.ipv4.ip_local_port_range").during(action)
}

/// How many more descriptors this process may open. It is the greatest number if that is not known.
pub fn spare_descriptors() -> u32 {
    let open = match std::fs::read_dir("/proc/self/fd") {
        // One of them is the listing's own.
        Ok(entries) => entries.count().saturating_sub(1),
        Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => return 0,
        Err(_) => return u32::MAX,
    };
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    limit.saturating_sub(open as u64).try_into().unwrap_or(u32::MAX)
}

/// Whether no descriptor has this number.
pub fn is_free(number: i32) -> bool {
    // SAFETY: it only reads a descriptor's flags, and takes any number.
    unsafe { libc::fcntl(number, libc::F_GETFD) < 0 }
}

/// Checks that so many more descriptors can be opened, for a library that would not name the limit itself.
///
/// It opens none: other threads would fail meanwhile, and UCX's does not recover from a failed `accept`.
pub fn require_descriptors(action: impl Display, count: usize) -> Result<()> {
    let limit = getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok());
    // The highest numbers are the last to be used.
    let spare = (0..limit.unwrap_or(i32::MAX)).rev().filter(|&number| is_free(number)).take(count).count();
    if spare < count { Err(Error::system(action, Errno::MFILE)) } else { Ok(()) }
}
