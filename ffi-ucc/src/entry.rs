//! What every entry point goes through.

use std::fmt::Display;

use putlane_lanes::ucc::status_of;
use putlane_platform::{Result, boundary, log};

use crate::abi::Status;
use crate::native::{Ucc, ucc};

/// Runs an entry point: no panic leaves it, and an error is logged and becomes UCC's code.
#[inline]
pub fn entry(call: &str, body: impl FnOnce() -> Result<Status>) -> Status {
    boundary::guard(call, body).unwrap_or_else(status_of)
}

/// Runs an entry point that libucc has too. Under `PUTLANE_DISABLE` it is only `forward`, which must hand libucc the
/// arguments as they came.
#[inline]
pub fn stand_in(
    call: &str,
    forward: impl FnOnce(&Ucc) -> Status,
    body: impl FnOnce(&'static Ucc) -> Result<Status>,
) -> Status {
    entry(call, || {
        let ucc = ucc()?;
        if ucc.takes_all { Ok(forward(ucc)) } else { body(ucc) }
    })
}

/// Logs why a call gets a status that no kind of error stands for.
pub fn refuse(call: &str, reason: impl Display, status: Status) -> Result<Status> {
    log::warn(format_args!("{call}: {reason}"));
    Ok(status)
}
