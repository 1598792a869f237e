//! Shareable memory.

use std::ffi::{c_int, c_void};

use putlane_platform::boundary::required;
use putlane_platform::host::shareable;
use putlane_platform::memory;

use crate::status::{entry, putlane_status_t};

/// Allocates `size` zeroed bytes of host memory on a page boundary, which peers on this machine can map.
///
/// The caller owns it until `putlane_free`. It holds a file descriptor, and a forked child does not inherit it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_alloc_host(size: usize, memory: *mut *mut c_void) -> putlane_status_t {
    entry("putlane_alloc_host", || {
        // SAFETY: an output is NULL or writable.
        let memory = unsafe { required(memory, "memory") }?;
        *memory = shareable::allocate(size)?.cast();
        Ok(())
    })
}

/// Allocates `size` zeroed bytes on the GPU with the ordinal `device`, which peers on this machine can map.
///
/// The caller owns it until `putlane_free`. It takes a multiple of 2 MiB, and retains the GPU's primary context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_alloc_gpu(
    device: c_int,
    size: usize,
    memory: *mut *mut c_void,
) -> putlane_status_t {
    entry("putlane_alloc_gpu", || {
        // SAFETY: an output is NULL or writable.
        let memory = unsafe { required(memory, "memory") }?;
        *memory = memory::allocate_on_gpu(device, size)? as *mut c_void;
        Ok(())
    })
}

/// Frees what `putlane_alloc_host` or `putlane_alloc_gpu` gave. NULL is ignored, and any other address is an error.
///
/// No put and no work of the caller's on the GPU may still use it. A window or map in it keeps it until that ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn putlane_free(memory: *mut c_void) -> putlane_status_t {
    entry("putlane_free", || {
        if !memory.is_null() {
            // SAFETY: the header asks the caller not to use the memory again.
            unsafe { memory::free(memory as u64) }?;
        }
        Ok(())
    })
}
