//! Puts that never wait for a peer, and that can be tested one by one.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use putlane_api::{RawPut, Result, Target, Ticket};
use putlane_platform::boundary::required;

use crate::group::{self, putlane_group_t};
use crate::map::{find_import, putlane_map_t};
use crate::status::{as_flag, entry, putlane_status_t};
use crate::window::{self, putlane_window_t};

/// Names one put or get within its group. It needs no freeing, and may be tested any number of times.
pub type putlane_ticket_t = u64;

/// # Safety
/// The source must stay readable until the put has landed, and `ticket` must be NULL or writable.
unsafe fn start(target: Target, put: RawPut, ticket: *mut putlane_ticket_t) -> Result<()> {
    // SAFETY: an output is NULL or writable, and the rest is the caller's promise.
    unsafe {
        let output = required(ticket, "ticket")?;
        *output = target.try_put_raw(put)?.to_bits();
    }
    Ok(())
}

/// As `putlane_put`, but it never waits for a peer, and it sets `*ticket` for `putlane_test_put`. Since version 2.
///
/// While the queue to `rank` is full it returns `PUTLANE_TIMEOUT`, and nothing was put. A put into host memory that
/// this process maps is copied before the call returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_try_put(
    window: *mut putlane_window_t,
    rank: c_int,
    offset: usize,
    source: *const c_void,
    size: usize,
    ticket: *mut putlane_ticket_t,
) -> putlane_status_t {
    let put = RawPut { offset, source: source.cast(), len: size, signal: None };
    // SAFETY: the header asks for a source that stays until the put has landed, and a writable ticket.
    entry("putlane_try_put", || unsafe { start(window::find(window)?.target(rank as usize)?, put, ticket) })
}

/// As `putlane_try_put`, with a signal as in `putlane_put_signal`. Since version 2.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_try_put_signal(
    window: *mut putlane_window_t,
    rank: c_int,
    offset: usize,
    source: *const c_void,
    size: usize,
    signal_offset: usize,
    value: u64,
    ticket: *mut putlane_ticket_t,
) -> putlane_status_t {
    let put = RawPut {
        offset,
        source: source.cast(),
        len: size,
        signal: Some(window::signal(signal_offset, value)),
    };
    // SAFETY: the header asks for a source that stays until the put has landed, and a writable ticket.
    entry("putlane_try_put_signal", || unsafe {
        start(window::find(window)?.target(rank as usize)?, put, ticket)
    })
}

/// As `putlane_try_put`, into an imported map. Since version 2.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_try_map_put(
    map: *mut putlane_map_t,
    offset: usize,
    source: *const c_void,
    size: usize,
    ticket: *mut putlane_ticket_t,
) -> putlane_status_t {
    let put = RawPut { offset, source: source.cast(), len: size, signal: None };
    // SAFETY: the header asks for a source that stays until the put has landed, and a writable ticket.
    entry("putlane_try_map_put", || unsafe { start(find_import(map)?.target()?, put, ticket) })
}

/// Sets `*is_done` to 1 if the put or get with this ticket has landed, so that its memory is free, and else to 0. It
/// does not wait, and puts to other ranks do not hold a relayed one up. Since version 2.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_test_put(
    group: *mut putlane_group_t,
    ticket: putlane_ticket_t,
    is_done: *mut c_int,
) -> putlane_status_t {
    entry("putlane_test_put", || {
        // SAFETY: an output is NULL or writable.
        let is_done = unsafe { required(is_done, "is_done") }?;
        *is_done = as_flag(group::find(group)?.wait_for(Ticket::from_bits(ticket)?, Duration::ZERO))?;
        Ok(())
    })
}
