//! One copy by the driver, in the form that waits least for other contexts.

use std::ffi::c_void;
use std::ptr;

use super::event_driver::outcome;
use crate::cuda::driver::Driver;
use crate::cuda::driver::sys::{self, CUstream};
use crate::cuda::{Direction, GpuCopy};

/// The driver sends a host-to-device copy below this size through the compute queue.
const INLINE_COPY_LIMIT: u64 = 32 << 10;

/// # Safety
/// Both ranges must stay valid until the stream has passed the copy.
pub(super) unsafe fn enqueue(
    driver: &Driver,
    stream: CUstream,
    copy: GpuCopy,
    under_mps: bool,
) -> std::result::Result<(), u32> {
    let GpuCopy { to, from, len, direction } = copy;
    // SAFETY: the caller's promise; the two-row copies lie within the same ranges.
    unsafe {
        match direction {
            // Without MPS the compute queue waits milliseconds for the application's kernel to be preempted.
            // A copy of two rows always goes to the copy engine, which does not.
            Direction::In if !under_mps && (2..INLINE_COPY_LIMIT).contains(&len) => {
                outcome((driver.cuMemcpy2DAsync_v2)(&two_rows(to, from, len / 2), stream))?;
                if len % 2 == 0 {
                    return Ok(());
                }
                outcome((driver.cuMemcpy2DAsync_v2)(&two_rows(to + len - 2, from + len - 2, 1), stream))
            }
            Direction::In => {
                outcome((driver.cuMemcpyHtoDAsync_v2)(to, from as *const c_void, len as usize, stream))
            }
            Direction::Out => {
                outcome((driver.cuMemcpyDtoHAsync_v2)(to as *mut c_void, from, len as usize, stream))
            }
            Direction::Across => outcome((driver.cuMemcpyDtoDAsync_v2)(to, from, len as usize, stream)),
        }
    }
}

fn two_rows(to: u64, from: u64, width: u64) -> sys::CUDA_MEMCPY2D {
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_HOST,
        srcHost: from as *const c_void,
        srcDevice: 0,
        srcArray: ptr::null_mut(),
        srcPitch: width as usize,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: ptr::null_mut(),
        dstDevice: to,
        dstArray: ptr::null_mut(),
        dstPitch: width as usize,
        WidthInBytes: width as usize,
        Height: 2,
    }
}
