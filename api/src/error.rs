//! What a call can answer besides its result.

use std::fmt;

use putlane_platform::ErrorKind;

/// Why a call has not done what it says.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// The time ran out, or there was no room for a put that must not wait. Nothing has failed, and the call may be
    /// repeated.
    TimedOut,
    /// The call was refused, or the group has ended. The cause is one line, with a kind that says whose fault it is.
    Failed(putlane_platform::Error),
}

/// The result of most calls in this crate.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Whose fault it is. `None` if only the time ran out.
    pub fn kind(&self) -> Option<ErrorKind> {
        match self {
            Self::TimedOut => None,
            Self::Failed(cause) => Some(cause.kind),
        }
    }
}

impl From<putlane_platform::Error> for Error {
    #[inline]
    fn from(cause: putlane_platform::Error) -> Self {
        Self::Failed(cause)
    }
}

impl From<putlane_core::Error> for Error {
    fn from(cause: putlane_core::Error) -> Self {
        Self::Failed(cause.into())
    }
}

#[doc(hidden)]
impl From<Error> for putlane_platform::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Failed(cause) => cause,
            error => Self::new(ErrorKind::Remote, error),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimedOut => f.write_str("the time ran out"),
            Self::Failed(cause) => cause.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

/// Turns the engine's answer to a wait into ours.
#[inline]
pub fn in_time(is_done: putlane_platform::Result<bool>) -> Result<()> {
    if is_done? { Ok(()) } else { Err(Error::TimedOut) }
}
