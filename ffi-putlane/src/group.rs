//! Groups.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use putlane_api::{Group, Result};
use putlane_platform::Error;
use putlane_platform::boundary::{null, required};

use crate::objects::{self, Object};
use crate::status::{as_flag, entry, milliseconds, putlane_status_t};

/// One rank's membership of a group of processes.
pub struct putlane_group_t;

/// The caller's allgather. It copies the `size` bytes at `mine` on each rank r to `all + r * size` on every rank, and
/// returns 0 if it has. It must not throw or jump out.
pub type putlane_allgather_t = Option<
    unsafe extern "C" fn(mine: *const c_void, all: *mut c_void, size: usize, user: *mut c_void) -> c_int,
>;

pub fn find(group: *mut putlane_group_t) -> Result<Group> {
    objects::find(
        group,
        "group",
        |object| if let Object::Group(group) = object { Some(group.clone()) } else { None },
    )
}

/// Makes a group of 1 to 1024 `ranks`, in which this is `rank`. Collective.
///
/// `allgather` is called once, with `user`, on this thread and before this returns. What it carries admits its
/// holder to the group. `timeout_ms`, which may not be 0, limits every later wait that takes no limit of its own.
/// The caller owns the group until `putlane_group_destroy`. It has a thread that lands the puts of other ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_group_create(
    rank: c_int,
    ranks: c_int,
    allgather: putlane_allgather_t,
    user: *mut c_void,
    timeout_ms: u32,
    group: *mut *mut putlane_group_t,
) -> putlane_status_t {
    entry("putlane_group_create", || {
        let allgather = allgather.ok_or_else(|| null("allgather"))?;
        let impossible = |_| Error::argument(format_args!("there is no rank {rank} of {ranks}"));
        let (rank, ranks) = (rank.try_into().map_err(impossible)?, ranks.try_into().map_err(impossible)?);
        // SAFETY: an output is NULL or writable.
        let output = unsafe { required(group, "group") };
        let obstacle = output.as_ref().err().cloned();
        let group = Group::join_unless(
            obstacle,
            Default::default(),
            rank,
            ranks,
            milliseconds(timeout_ms),
            |mine, all| {
                // SAFETY: `all` has room for `mine` from every rank.
                match unsafe { allgather(mine.as_ptr().cast(), all.as_mut_ptr().cast(), mine.len(), user) } {
                    0 => Ok(()),
                    code => Err(format!("the caller's allgather returned {code}").into()),
                }
            },
        )?;
        *output? = objects::add(Object::Group(group))?;
        Ok(())
    })
}

/// Returns the error that has ended the group, or `PUTLANE_OK`. It does not wait.
///
/// The end of a group releases its waits on streams, so ask this before trusting what a stream has produced.
#[unsafe(no_mangle)]
pub extern "C" fn putlane_group_status(group: *mut putlane_group_t) -> putlane_status_t {
    entry("putlane_group_status", || find(group)?.status())
}

/// Ends the group on every rank, without any rank's help.
///
/// Calls that are waiting on other threads return an error, and waits on streams are released. The handles stay,
/// to be deregistered, unmapped and destroyed, none of which then waits for a peer.
#[unsafe(no_mangle)]
pub extern "C" fn putlane_group_abort(group: *mut putlane_group_t) -> putlane_status_t {
    entry("putlane_group_abort", || find(group)?.abort())
}

/// Leaves the group, and ends its remaining windows, maps and collectives. It needs no other rank.
///
/// The other ranks carry on, unless a window or collectives were left, or this rank's puts did not land within a second:
/// then it is an abort. While a network loses its packets it waits longer, up to a minute or the group's timeout.
/// With GPU memory it waits for the work in the CUDA context, as `cudaFree` does, unless that context has been reset or
/// destroyed.
/// No other thread may be in a call on the group, its windows or its maps.
#[unsafe(no_mangle)]
pub extern "C" fn putlane_group_destroy(group: *mut putlane_group_t) -> putlane_status_t {
    entry("putlane_group_destroy", || {
        let leaving = find(group)?;
        objects::remove(group, "group")?;
        // They are dropped after the group has been left, which lets its last puts land.
        let remains = objects::remove_all_of(&leaving);
        if remains.iter().any(|object| matches!(object, Object::Window(_) | Object::Collectives(_))) {
            leaving.desert()
        } else {
            leaving.leave()
        }
    })
}

/// Waits until every put and get that this rank has started in the group has landed. Their memory is then free.
///
/// A put on a stream counts as started once the stream has passed it.
#[unsafe(no_mangle)]
pub extern "C" fn putlane_flush(group: *mut putlane_group_t, timeout_ms: u32) -> putlane_status_t {
    entry("putlane_flush", || find(group)?.flush(milliseconds(timeout_ms)))
}

/// Sets `*is_done` to 1 if `putlane_flush` would have nothing to wait for, and else to 0. It does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_test(group: *mut putlane_group_t, is_done: *mut c_int) -> putlane_status_t {
    entry("putlane_test", || {
        // SAFETY: an output is NULL or writable.
        let is_done = unsafe { required(is_done, "is_done") }?;
        *is_done = as_flag(find(group)?.flush(Duration::ZERO))?;
        Ok(())
    })
}

/// Flushes, and waits until every rank has. Collective. If a rank does not come in the group's time, the group ends.
#[unsafe(no_mangle)]
pub extern "C" fn putlane_barrier(group: *mut putlane_group_t) -> putlane_status_t {
    entry("putlane_barrier", || find(group)?.barrier())
}
