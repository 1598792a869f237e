//! `libputlane-nccl.so`: the front, which stands before NCCL, preloaded or linked.
//!
//! Every program of a job inherits it, also one that runs on musl or on an older glibc than ours. So it has no `std`, and
//! asks for no version of any symbol. Each export asks `routing` where its caller would have gone without us. The first
//! time that is an NCCL, `engine` opens the library that does the work. If it cannot, every call is forwarded.
#![no_std]
#![allow(non_snake_case)]

/// cbindgen:ignore
mod engine;
/// cbindgen:ignore
mod exports;
/// cbindgen:ignore
mod loader;
/// cbindgen:ignore
mod routing;

use core::ffi::c_void;

/// The size in bytes of the largest all-reduce that putlane runs for this `ncclComm_t`. It is 0 if NCCL runs all its
/// collectives, and `UINT64_MAX` if there is no limit.
///
/// The library's other exports are calls of NCCL, which `nccl.h` declares.
#[unsafe(no_mangle)]
pub extern "C" fn putlane_nccl_largest_taken(comm: *mut c_void) -> u64 {
    engine::adopted().map_or(0, |nccl| (nccl.largest_taken)(comm))
}

/// Nothing here can panic, so the compiler drops this. A test checks that it has.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
