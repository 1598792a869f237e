//! Keeps NCCL 2.28.7 to 2.29.3 from crashing when one thread asks for errors while another connects GIN.
//!
//! Those releases set their count of GIN contexts before they make any, and `ncclCommGetAsyncError` reads an error flag
//! through each entry, NULL or not. PyTorch's watchdog makes that call ten times a second, and no call into the plugin
//! lies in between. But the output of `init` is a field of the same structure, and `init` comes first. So the entries
//! are pointed at a context without an error until NCCL overwrites them.

use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

use nccl_sys::Logger;
use nccl_sys::net::Opaque;
use nccl_sys::rma::GinV11;

use crate::environment;

/// The releases that have the race. All have the layout of [`GinState`].
const RELEASES: RangeInclusive<u32> = 22807..=22903;

/// The start of NCCL's `struct ncclGinState`.
#[repr(C)]
struct GinState {
    table: *const GinV11,
    instance: Opaque,
    _is_connected: bool,
    _kind: i32,
    _count: i32,
    _colls: [Opaque; 4],
    contexts: [AtomicPtr<u64>; 4],
}

/// Stands for a `struct ginProxyCtx`, which is shorter. NCCL reads nothing of it but the flag, and never frees it.
static NO_ERROR: [u64; 128] = [0; 128];

/// Takes the output of a call of our `table`'s `init`.
///
/// # Safety
/// `instance` must be what the NCCL with this logger has passed.
pub unsafe fn make_harmless(table: &GinV11, instance: *mut Opaque, logger: Logger) {
    if !environment::stated_release(logger).is_some_and(|release| RELEASES.contains(&release)) {
        return;
    }
    let state = instance.wrapping_byte_sub(offset_of!(GinState, instance)).cast::<GinState>();
    // SAFETY: these releases pass a field of either their communicator or their GIN state, and in neither the first. Only
    // the state has our table in the word before, and then all of `GinState` is there.
    unsafe {
        if std::ptr::eq((*state).table, table) {
            for context in &(*state).contexts {
                let _ = context.compare_exchange(null_mut(), NO_ERROR.as_ptr().cast_mut(), SeqCst, SeqCst);
            }
        }
    }
}
