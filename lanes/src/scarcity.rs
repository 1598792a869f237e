//! Tells a shortage of descriptors or memory, which may pass, from something that the machine lacks.

use std::fmt::Display;
use std::io;

use rustix::fs::{Mode, OFlags};

use crate::{Error, Result};

pub fn is_shortage(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

/// For a look at something that may be absent or forbidden, which gives `None`. A shortage is an error instead,
/// since it says nothing about what is there.
pub fn unless_scarce<T>(action: impl Display, outcome: io::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(cause) if is_shortage(&cause) => Err(Error::system(action, cause)),
        outcome => Ok(outcome.ok()),
    }
}

/// For a library that would not name the limit itself. It is an error if so many more cannot be opened.
pub fn require_descriptors(action: impl Display, count: usize) -> Result<()> {
    let open = |_| Ok(rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
    unless_scarce(action, (0..count).map(open).collect::<io::Result<Vec<_>>>()).map(drop)
}
