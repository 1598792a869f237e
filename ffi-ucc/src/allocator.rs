//! Shareable memory for UCC programs.

use std::ffi::{c_int, c_void};

use putlane_platform::boundary;
use putlane_platform::host::shareable;

use crate::abi;
use crate::entry::entry;

/// Allocates `size` zeroed bytes of host memory on a page boundary, and returns a `ucc_status_t`.
///
/// Once the memory is mapped with `ucc_mem_map`, ranks on this machine put into it with one plain copy. Each
/// allocation holds a file descriptor, and a forked child does not inherit it. Any thread may call this.
///
/// # Safety
/// `memory` must be NULL or writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_ucc_alloc(size: usize, memory: *mut *mut c_void) -> c_int {
    entry("putlane_ucc_alloc", || {
        // SAFETY: the caller has promised NULL or a writable output.
        let memory = unsafe { boundary::required(memory, "memory") }?;
        *memory = shareable::allocate(size)?.cast();
        Ok(abi::OK)
    })
}

/// Frees what `putlane_ucc_alloc` gave, before or after `ucc_mem_unmap`, and returns a `ucc_status_t`.
///
/// NULL is ignored, and any other address is an error. Any thread may call this.
///
/// # Safety
/// No collective may use the memory any more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_ucc_free(memory: *mut c_void) -> c_int {
    entry("putlane_ucc_free", || {
        if !memory.is_null() {
            // SAFETY: the header asks the caller not to use the memory again.
            unsafe { shareable::free(memory.cast()) }?;
        }
        Ok(abi::OK)
    })
}
