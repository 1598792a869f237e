//! Questions to the driver about an address. They need no context, and are safe for memory that has been freed.

use std::ffi::c_void;
use std::ptr;

use crate::cuda::driver::Driver;
use crate::cuda::driver::sys::CUpointer_attribute;

/// Tells an allocation from any other that has had its address; 0 if there is none.
pub fn buffer_id(driver: &Driver, address: u64) -> u64 {
    attributes(driver, address, [CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID])[0]
}

/// All zero for an address that the driver does not know, and before the application has initialised it.
pub fn attributes<const N: usize>(
    driver: &Driver,
    address: u64,
    which: [CUpointer_attribute; N],
) -> [u64; N] {
    let mut words = [0u64; N];
    let outputs = words.each_mut().map(|word| ptr::from_mut(word).cast::<c_void>());
    // SAFETY: there are N of each, and a zeroed word holds any attribute on a little-endian CPU.
    let code =
        unsafe { (driver.cuPointerGetAttributes)(N as u32, which.as_ptr(), outputs.as_ptr(), address) };
    if code == 0 { words } else { [0; N] }
}
