//! putlane behind UCC's memory map API: `ucc_mem_map`, `ucc_mem_unmap`, and the collectives that use them.
//!
//! Our handle wraps libucc's. `mapping`, `collective`, `trigger` and `lifetimes` hold the calls that we stand in for;
//! each either works on the engine in `state` or goes on to libucc, through `native`.
//!
//! # Safety of the entry points
//! Each takes what UCC's header says. Beyond that, NULL is refused wherever it would be followed, and handles
//! and requests are looked up before they are used, so that stale or foreign ones are refused too.

// UCC's header declares what we stand in for, so ours has only the allocator.
/// cbindgen:ignore
mod abi;
mod allgather;
mod allocator;
mod arguments;
/// cbindgen:ignore
mod collective;
mod entry;
mod execution;
mod forward;
mod gates;
/// cbindgen:ignore
mod lifetimes;
/// cbindgen:ignore
mod mapping;
mod native;
mod plan;
mod probe;
mod state;
/// cbindgen:ignore
mod trigger;

use putlane_platform::log::{self, Level};
use putlane_platform::settings;

/// Our choices are logged whenever UCC logs its own.
#[ctor::ctor(unsafe)]
fn follow_log_level() {
    let level = settings::variable("UCC_LOG_LEVEL");
    if ["info", "debug", "trace"].iter().any(|verbose| level.eq_ignore_ascii_case(verbose)) {
        log::set_sink(|_, line| log::warnings_to_stderr(Level::Warn, line));
    }
}
