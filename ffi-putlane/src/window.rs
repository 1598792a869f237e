//! Symmetric windows.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use putlane_api::{RawPut, Result, Signal, Target, Window};
use putlane_platform::boundary::required;

use crate::group::{self, putlane_group_t};
use crate::objects::{self, Object};
use crate::status::{entry, milliseconds, putlane_status_t};

/// Memory of the same size on every rank of a group, addressed by rank and offset.
pub struct putlane_window_t;

#[inline]
fn with<R>(window: *mut putlane_window_t, body: impl FnOnce(&Arc<Window>) -> R) -> Result<R> {
    objects::find(window, "window", |object| {
        if let Object::Window(window) = object { Some(body(window)) } else { None }
    })
}

pub fn find(window: *mut putlane_window_t) -> Result<Arc<Window>> {
    with(window, Arc::clone)
}

pub fn signal(offset: usize, value: u64) -> Signal {
    Signal { offset: offset as u64, value }
}

/// How far a put got while its window was being looked up.
enum Lookup {
    Done(Result<()>),
    TooLong(Arc<Window>),
}

#[inline]
fn start(
    window: *mut putlane_window_t,
    rank: c_int,
    put: &RawPut,
    make: impl Fn(Target) -> Result<()>,
) -> Result<()> {
    // A short copy is made during the look-up, which takes less time than counting a reference to the window.
    let lookup = with(window, |window| match window.target(rank as usize) {
        Ok(target) if target.takes_at_once(put) => Lookup::Done(make(target)),
        _ => Lookup::TooLong(window.clone()),
    });
    match lookup? {
        Lookup::Done(outcome) => outcome,
        Lookup::TooLong(window) => make(window.target(rank as usize)?),
    }
}

/// Registers `size` bytes of host or GPU memory, at a multiple of 8, as this rank's part of a window. Collective.
///
/// If the sizes or the kinds of memory differ, or one rank's memory is refused, it fails on every rank and the group
/// goes on. Peers may put as soon as every rank has entered the call, so give the signals their first values before.
/// The memory stays the caller's, and must stay allocated until the window ends. The caller owns the window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_window_register(
    group: *mut putlane_group_t,
    memory: *mut c_void,
    size: usize,
    window: *mut *mut putlane_window_t,
) -> putlane_status_t {
    entry("putlane_window_register", || {
        // SAFETY: an output is NULL or writable.
        let (group, output) = (group::find(group)?, unsafe { required(window, "window") });
        // Without an output this rank offers nothing, so that the others fail with it.
        let size = if output.is_ok() { size } else { 0 };
        // SAFETY: the header asks the caller to keep the memory until the window has ended.
        let window = unsafe { Window::register_raw(&group, memory.cast(), size) };
        let output = output?;
        *output = objects::add(Object::Window(Arc::new(window?)))?;
        Ok(())
    })
}

/// Ends a window, once every rank has called this and all their puts have landed. Collective.
///
/// If that takes more than `timeout_ms`, the group ends. Whatever the status, the handle is stale afterwards and no
/// relayed put lands in the memory. This rank's streams must have passed their puts and waits on the window, unless
/// the group has ended; it then waits for the work in the CUDA context, as `cudaFree` does.
/// No other thread may be in a call on the window.
#[unsafe(no_mangle)]
pub extern "C" fn putlane_window_deregister(
    window: *mut putlane_window_t,
    timeout_ms: u32,
) -> putlane_status_t {
    entry("putlane_window_deregister", || {
        let ending = find(window)?;
        objects::remove(window, "window")?;
        ending.deregister_shared(milliseconds(timeout_ms))
    })
}

/// Sets `*pointer` to the start of `rank`'s part as this process maps it, or to NULL where puts are relayed.
///
/// For a GPU window it is a device pointer, which kernels may use. It lasts until this rank ends the window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_window_pointer(
    window: *mut putlane_window_t,
    rank: c_int,
    pointer: *mut *mut c_void,
) -> putlane_status_t {
    entry("putlane_window_pointer", || {
        let address = find(window)?.target(rank as usize)?.as_ptr();
        // SAFETY: an output is NULL or writable.
        *unsafe { required(pointer, "pointer") }? = address.unwrap_or(ptr::null_mut()).cast();
        Ok(())
    })
}

/// Sets `*name` to the lane of puts to `rank`, such as "cuda", "cuda-staged", "shm" or "tcp". The text lasts for ever.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_window_lane(
    window: *mut putlane_window_t,
    rank: c_int,
    name: *mut *const c_char,
) -> putlane_status_t {
    entry("putlane_window_lane", || {
        let lane = find(window)?.target(rank as usize)?.lane();
        // SAFETY: an output is NULL or writable.
        *unsafe { required(name, "name") }? = lane.c_name().as_ptr();
        Ok(())
    })
}

/// Starts to copy `size` bytes from `source` to `offset` in `rank`'s part of the window.
///
/// For a host window the source is any host memory. For a GPU window it is host or GPU memory that is complete: the
/// put is not ordered with the caller's streams. The source must stay as it is until the put is known to have landed,
/// by a flush or by an answer from its target. Only a put of up to 4096 bytes into host memory has read it on return.
/// Puts land in any order. While the queue to `rank` is full, the call waits; on `PUTLANE_TIMEOUT` nothing was put.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_put(
    window: *mut putlane_window_t,
    rank: c_int,
    offset: usize,
    source: *const c_void,
    size: usize,
) -> putlane_status_t {
    let put = RawPut { offset, source: source.cast(), len: size, signal: None };
    // SAFETY: the header asks the caller to keep the source readable until the put has landed.
    entry("putlane_put", || start(window, rank, &put, |target| unsafe { target.put_raw(put) }))
}

/// As `putlane_put`, and then stores `value` in the `uint64_t` at `signal_offset` in the same part.
///
/// The signal is never visible before this data, nor before that of earlier `putlane_put` and `putlane_put_signal`
/// calls to the same rank and window. `signal_offset` is a multiple of 8, outside the data. `size` may be 0.
/// The word changes whole. In a GPU window, nothing else may write it while a relayed signal is on its way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_put_signal(
    window: *mut putlane_window_t,
    rank: c_int,
    offset: usize,
    source: *const c_void,
    size: usize,
    signal_offset: usize,
    value: u64,
) -> putlane_status_t {
    let put = RawPut { offset, source: source.cast(), len: size, signal: Some(signal(signal_offset, value)) };
    // SAFETY: the header asks the caller to keep the source readable until the put has landed.
    entry("putlane_put_signal", || start(window, rank, &put, |target| unsafe { target.put_raw(put) }))
}

/// As `putlane_put_signal`, but `value` is added to the `uint64_t`. Since version 3.
///
/// Any number of ranks may add to one word, and the sum wraps. In a GPU window, nothing else may write the word while an
/// addition is on its way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_put_add(
    window: *mut putlane_window_t,
    rank: c_int,
    offset: usize,
    source: *const c_void,
    size: usize,
    signal_offset: usize,
    value: u64,
) -> putlane_status_t {
    let put = RawPut { offset, source: source.cast(), len: size, signal: Some(signal(signal_offset, value)) };
    // SAFETY: the header asks the caller to keep the source readable until the put has landed.
    entry("putlane_put_add", || start(window, rank, &put, |target| unsafe { target.put_add_raw(put) }))
}

/// Waits until the `uint64_t` at `signal_offset` in this rank's part is at least `value`.
///
/// A signal that has come is reported even if the group has since ended.
#[unsafe(no_mangle)]
pub extern "C" fn putlane_wait_signal(
    window: *mut putlane_window_t,
    signal_offset: usize,
    value: u64,
    timeout_ms: u32,
) -> putlane_status_t {
    let signal = signal(signal_offset, value);
    entry("putlane_wait_signal", || {
        let pending = with(window, |window| (!window.glance(signal)).then(|| window.clone()))?;
        pending.map_or(Ok(()), |window| window.wait(signal, milliseconds(timeout_ms)))
    })
}

/// As `putlane_put` for a GPU window and a source in GPU memory, in the order of a `cudaStream_t` or `CUstream`.
///
/// The source is read after the stream's earlier work, and is free for its later work. The stream must be of the
/// context of the window's memory, and may be NULL. A graph can capture the call only on the `cuda` lane.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_put_on_stream(
    window: *mut putlane_window_t,
    rank: c_int,
    offset: usize,
    source: *const c_void,
    size: usize,
    stream: *mut c_void,
) -> putlane_status_t {
    let put = RawPut { offset, source: source.cast(), len: size, signal: None };
    // SAFETY: the header asks for a live stream, and a source that stays until that has passed the put.
    entry("putlane_put_on_stream", || unsafe {
        find(window)?.target(rank as usize)?.put_on_stream(put, stream.cast())
    })
}

/// As `putlane_put_on_stream`, with a signal as in `putlane_put_signal`.
///
/// The signal is never visible before this data, nor before the stream's earlier puts to the same rank and window.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_put_signal_on_stream(
    window: *mut putlane_window_t,
    rank: c_int,
    offset: usize,
    source: *const c_void,
    size: usize,
    signal_offset: usize,
    value: u64,
    stream: *mut c_void,
) -> putlane_status_t {
    let put = RawPut { offset, source: source.cast(), len: size, signal: Some(signal(signal_offset, value)) };
    // SAFETY: the header asks for a live stream, and a source that stays until that has passed the put.
    entry("putlane_put_signal_on_stream", || unsafe {
        find(window)?.target(rank as usize)?.put_on_stream(put, stream.cast())
    })
}

/// As `putlane_put_signal_on_stream`, with a signal that adds as in `putlane_put_add`. Since version 3.
///
/// A graph can capture the call only if all parts of the window lie on one GPU or are joined by NVLink.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_put_add_on_stream(
    window: *mut putlane_window_t,
    rank: c_int,
    offset: usize,
    source: *const c_void,
    size: usize,
    signal_offset: usize,
    value: u64,
    stream: *mut c_void,
) -> putlane_status_t {
    let put = RawPut { offset, source: source.cast(), len: size, signal: Some(signal(signal_offset, value)) };
    // SAFETY: the header asks for a live stream, and a source that stays until that has passed the put.
    entry("putlane_put_add_on_stream", || unsafe {
        find(window)?.target(rank as usize)?.put_add_on_stream(put, stream.cast())
    })
}

/// Holds a stream's later work until a signal in this rank's part of a GPU window is at least `value`.
///
/// The call does not wait. The end of the group releases the stream too, so see `putlane_group_status`. Queue the
/// puts that peers wait for first: until the signal comes, calls such as `cudaFree` block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_wait_signal_on_stream(
    window: *mut putlane_window_t,
    signal_offset: usize,
    value: u64,
    stream: *mut c_void,
) -> putlane_status_t {
    let signal = signal(signal_offset, value);
    // SAFETY: the header asks for a live stream that passes the wait before the window ends.
    entry("putlane_wait_signal_on_stream", || unsafe { find(window)?.wait_on_stream(signal, stream.cast()) })
}
