//! putlane behind UCC's memory map API: `ucc_mem_map`, `ucc_mem_unmap`, and the collectives that use them.
//!
//! Our handle wraps libucc's. `mapping`, `collective` and `lifetimes` hold the calls that we stand in for; each
//! either works on the `state` or goes on to libucc, through `native`.
//!
//! # Safety of the entry points
//! Each takes what UCC's header says. Beyond that, NULL is refused wherever it would be followed, and handles
//! and requests are looked up before they are used, so that stale or foreign ones are refused too.

// UCC's header declares what we stand in for, so ours has only the allocator.
/// cbindgen:ignore
mod abi;
mod allocator;
/// cbindgen:ignore
mod collective;
mod forward;
mod handles;
mod introduction;
/// cbindgen:ignore
mod lifetimes;
/// cbindgen:ignore
mod mapping;
mod native;
mod plan;
mod probe;
mod requests;
mod state;
mod team;

use std::fmt::Display;

use abi::Status;
use putlane_platform::log::{self, Level};
use putlane_platform::{Error, ErrorKind, Result, boundary, settings};

/// Our choices are logged whenever UCC logs its own.
#[ctor::ctor(unsafe)]
fn follow_log_level() {
    let level = settings::variable("UCC_LOG_LEVEL");
    if ["info", "debug", "trace"].iter().any(|verbose| level.eq_ignore_ascii_case(verbose)) {
        log::set_sink(|_, line| log::warnings_to_stderr(Level::Warn, line));
    }
}

/// Runs an entry point: no panic leaves it, and an error is logged and becomes UCC's code.
fn entry(call: &str, body: impl FnOnce() -> Result<Status>) -> Status {
    boundary::guard(call, body).unwrap_or_else(status_of)
}

fn status_of(kind: ErrorKind) -> Status {
    match kind {
        ErrorKind::Argument | ErrorKind::Usage => abi::INVALID_PARAM,
        ErrorKind::System => abi::NO_RESOURCE,
        ErrorKind::Remote | ErrorKind::Cuda | ErrorKind::Internal => abi::NO_MESSAGE,
    }
}

/// Logs why a call gets a status that no kind of error stands for.
fn refuse(call: &str, reason: impl Display, status: Status) -> Result<Status> {
    log::warn(format_args!("{call}: {reason}"));
    Ok(status)
}

#[cold]
fn invalid(reason: impl Display) -> Error {
    Error::new(ErrorKind::Argument, reason)
}
