//! Errors, and whose fault each is.

use std::num::NonZeroU32;
use std::{fmt, io};

use putlane_core::Error as CoreError;
use putlane_core::base::codec::digest;

/// Whose fault an error is. Each shim maps these to its host's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The caller passed something impossible.
    Argument,
    /// A setting is wrong, or the two sides disagree.
    Usage,
    /// The peer is gone or has failed.
    Remote,
    /// The operating system or UCX refused.
    System,
    /// The CUDA driver refused.
    Cuda,
    /// putlane itself is at fault.
    Internal,
}

/// A failure, with one line that names its cause.
#[derive(Clone, Debug)]
pub struct Error {
    /// Whose fault it is.
    pub kind: ErrorKind,
    message: String,
    /// Alike in the errors that tell of one event, such as a peer's death on each connection to it.
    pub(crate) event: Option<NonZeroU32>,
    is_diagnosis: bool,
}

/// The result of most calls in this crate.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Stands for any peer that has not said its name.
    pub const UNNAMED_PEER: &str = "(not yet introduced)";

    /// An error of any kind.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string(), event: None, is_diagnosis: false }
    }

    /// The error for an impossible argument.
    #[cold]
    pub fn argument(reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Argument, reason)
    }

    /// This error, after a description of what was being done.
    #[must_use]
    #[cold]
    pub fn during(self, action: impl fmt::Display) -> Self {
        Self { message: format!("{action}: {self}"), ..self }
    }

    /// This error as one that says why a peer was lost, and not only that it was.
    #[must_use]
    pub fn into_diagnosis(self) -> Self {
        Self { is_diagnosis: true, ..self }
    }

    /// The loss of a peer for this cause. Its losses on all connections are one event, unless a diagnosis says more.
    #[cold]
    pub fn lost_peer(peer: &str, lane: &str, cause: &Self) -> Self {
        let seed = if cause.is_diagnosis { digest(0, cause.message.as_bytes()) } else { 0 };
        let event =
            NonZeroU32::new(digest(seed, peer.as_bytes()) as u32).filter(|_| peer != Self::UNNAMED_PEER);
        Self {
            event,
            ..Self::new(ErrorKind::Remote, format_args!("lost peer {peer} on lane {lane}: {cause}"))
        }
    }

    /// This error, with more text at its end.
    #[must_use]
    #[cold]
    pub fn followed_by(self, text: impl fmt::Display) -> Self {
        Self { message: format!("{self}{text}"), ..self }
    }

    /// A failed system call. Where a limit is the cause, the message names it.
    pub fn system(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let hint = match cause.raw_os_error() {
            Some(libc::EMFILE) => "; raise `ulimit -n`",
            Some(libc::ENOMEM) => "; check `ulimit -v` and vm.max_map_count",
            _ => "",
        };
        Self::new(ErrorKind::System, format_args!("{action}: {cause}{hint}"))
    }
}

impl From<CoreError> for Error {
    #[cold]
    fn from(error: CoreError) -> Self {
        let kind = match error {
            CoreError::SendTooLarge { .. }
            | CoreError::UnequalBlocks { .. }
            | CoreError::OutOfOrder
            | CoreError::Foreign(_)
            | CoreError::Version { .. }
            | CoreError::Damaged(_) => ErrorKind::Usage,
            CoreError::Protocol(_)
            | CoreError::Silent(_)
            | CoreError::Undelivered(_)
            | CoreError::DataSocketReset
            | CoreError::Forged
            | CoreError::Left(_)
            | CoreError::LeftEarly => ErrorKind::Remote,
            CoreError::ContextDestroyed | CoreError::Driver(_) => ErrorKind::Cuda,
            CoreError::Full(_) => ErrorKind::System,
            CoreError::Stale(_)
            | CoreError::OutOfRange { .. }
            | CoreError::Invalid(_)
            | CoreError::GroupSize(_) => ErrorKind::Argument,
        };
        let is_diagnosis =
            matches!(error, CoreError::Protocol(_) | CoreError::Undelivered(_) | CoreError::Forged);
        Self { is_diagnosis, ..Self::new(kind, error) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
