//! Gets from a window.

use std::ffi::{c_int, c_void};

use putlane_platform::boundary::required;

use crate::status::{entry, putlane_status_t};
use crate::ticket::putlane_ticket_t;
use crate::window::{self, putlane_window_t};

/// Copies `size` bytes from `offset` in `rank`'s part of the window to `destination`, and waits for them. Since version 3.
///
/// For a host window the destination is any host memory. For a GPU window it is host or GPU memory, and the get is not
/// ordered with the caller's streams. It sees the puts that are known to have landed. If the data does not come in the
/// group's time, the group ends. Whatever the status, the destination is not written afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_get(
    window: *mut putlane_window_t,
    rank: c_int,
    offset: usize,
    destination: *mut c_void,
    size: usize,
) -> putlane_status_t {
    // SAFETY: the header asks the caller to keep the destination writable until the get has ended.
    entry("putlane_get", || unsafe {
        window::find(window)?.target(rank as usize)?.get_raw(offset, destination.cast(), size)
    })
}

/// As `putlane_get`, but it never waits for a peer, and it sets `*ticket` for `putlane_test_put`. Since version 3.
///
/// The destination must stay until that test or a flush has seen the get end, or the group has been destroyed. While the
/// queue to `rank` is full it returns `PUTLANE_TIMEOUT`, and nothing was started.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_try_get(
    window: *mut putlane_window_t,
    rank: c_int,
    offset: usize,
    destination: *mut c_void,
    size: usize,
    ticket: *mut putlane_ticket_t,
) -> putlane_status_t {
    // SAFETY: an output is NULL or writable, and the rest is the caller's promise.
    entry("putlane_try_get", || unsafe {
        let (window, output) = (window::find(window)?, required(ticket, "ticket")?);
        *output = window.target(rank as usize)?.try_get_raw(offset, destination.cast(), size)?.to_bits();
        Ok(())
    })
}
