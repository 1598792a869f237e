//! Builds only while the core needs neither `alloc` (there is no allocator here) nor `std` (which would bring
//! a second panic handler).
#![no_std]

extern crate putlane_core;

#[panic_handler]
fn halt(_: &core::panic::PanicInfo) -> ! {
    loop {
        core::hint::spin_loop();
    }
}
