//! Status codes, and the text of each thread's last error.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int};
use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use putlane_platform::{ErrorKind, boundary};
use putlane_status_t::*;

/// What a call returns. Later versions may add errors.
#[repr(C)]
pub enum putlane_status_t {
    /// The call did what it says.
    PUTLANE_OK = 0,
    /// The time ran out. Nothing has failed and nothing is logged; the call may be repeated.
    PUTLANE_TIMEOUT = 1,
    /// An argument is impossible or stale.
    PUTLANE_ERROR_ARGUMENT = 2,
    /// A setting is wrong, the ranks disagree, or this rank has aborted the group.
    PUTLANE_ERROR_USAGE = 3,
    /// A peer is dead, has failed, has left, or did not come to a collective call in time.
    PUTLANE_ERROR_REMOTE = 4,
    /// The operating system or UCX refused.
    PUTLANE_ERROR_SYSTEM = 5,
    /// The CUDA driver refused, or there is none.
    PUTLANE_ERROR_CUDA = 6,
    /// putlane itself is at fault.
    PUTLANE_ERROR_INTERNAL = 7,
}

const ERROR_BYTES: usize = 1024;

thread_local! {
    static LAST_ERROR: UnsafeCell<[u8; ERROR_BYTES]> = const { UnsafeCell::new([0; ERROR_BYTES]) };
}

/// Why this thread's last unsuccessful call was so; empty if there has been none.
///
/// The text belongs to putlane, and lasts until the thread's next call.
#[unsafe(no_mangle)]
pub extern "C" fn putlane_last_error() -> *const c_char {
    LAST_ERROR.with(|text| text.get().cast_const().cast())
}

#[cold]
fn remember(call: &str, reason: impl Display) {
    let mut text = [0; ERROR_BYTES];
    // A longer line is cut short.
    let _ = write!(&mut text[..ERROR_BYTES - 1], "{call}: {reason}");
    // SAFETY: only this thread reaches it, and no reference to it exists.
    LAST_ERROR.with(|last| unsafe { last.get().write(text) });
}

/// Runs an entry point. Running out of time is no failure, and so is not logged.
#[inline]
pub fn entry(call: &str, body: impl FnOnce() -> putlane_api::Result<()>) -> putlane_status_t {
    let mut has_returned = false;
    let outcome = boundary::guard(call, || {
        let outcome = body().inspect_err(|error| remember(call, error));
        has_returned = true;
        match outcome {
            Ok(()) => Ok(PUTLANE_OK),
            Err(putlane_api::Error::Failed(cause)) => Err(cause),
            Err(_) => Ok(PUTLANE_TIMEOUT),
        }
    });
    match outcome {
        Ok(status) => status,
        Err(ErrorKind::Argument) => PUTLANE_ERROR_ARGUMENT,
        Err(ErrorKind::Usage) => PUTLANE_ERROR_USAGE,
        Err(ErrorKind::Remote) => PUTLANE_ERROR_REMOTE,
        Err(ErrorKind::System) => PUTLANE_ERROR_SYSTEM,
        Err(ErrorKind::Cuda) => PUTLANE_ERROR_CUDA,
        Err(ErrorKind::Internal) => {
            if !has_returned {
                remember(call, "internal error");
            }
            PUTLANE_ERROR_INTERNAL
        }
    }
}

/// The limit of a wait.
pub fn milliseconds(count: u32) -> Duration {
    Duration::from_millis(count.into())
}

/// Turns the answer of a wait without time into a flag.
pub fn as_flag(outcome: putlane_api::Result<()>) -> putlane_api::Result<c_int> {
    match outcome {
        Err(putlane_api::Error::TimedOut) => Ok(0),
        outcome => outcome.map(|()| 1),
    }
}
