//! putlane's GPU kernels, and the layouts that they share with the CPU.
//!
//! A kernel is a struct of its arguments that implements [`Kernel`]. Its code reaches the hardware only through a
//! [`Thread`], so the same source is compiled twice: to the PTX in [`ptx`], and for the CPU, where the tests' fake
//! driver runs it. It is `async` for the CPU's sake, which switches between a launch's threads at each `await`. On
//! the GPU those compile to nothing, provided that no reference to a local is held across one, or that the kernel
//! uses `wait!`. Otherwise the locals leave the registers, and `make test` refuses the PTX.
//!
//! [`polled`], [`strided`], [`window`] and each instance of [`collective`] become one PTX module, so that a library has the
//! driver compile only what it uses. To add one, name it in `rules.mk` and in [`ptx`], and give its kernels entries in `nvptx.rs` and in
//! the fake driver. After any change here, `make kernels` rewrites the PTX.
#![no_std]
#![deny(unsafe_code)]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, asm_experimental_arch, stdarch_nvptx))]

mod block_copy;
pub mod collective;
pub mod gate;
mod kernel;
#[cfg(target_arch = "nvptx64")]
#[allow(unsafe_code)]
mod nvptx;
pub mod polled;
pub mod strided;
pub mod window;

pub use kernel::{Bits, Grid, Kernel, Scope, Thread, Width};

/// The name of a module's own GPU memory, which starts as zeroes. Its kernels are given the address.
pub const STATE: &core::ffi::CStr = c"putlane_state";

/// The generated modules, as the driver takes them.
#[cfg(not(target_arch = "nvptx64"))]
pub mod ptx {
    use core::ffi::CStr;

    macro_rules! generated {
        ($file:literal) => {
            match CStr::from_bytes_with_nul(concat!(include_str!($file), "\0").as_bytes()) {
                Ok(source) => source,
                Err(_) => panic!("PTX holds no NUL"),
            }
        };
    }

    /// The kernel of [`crate::collective`] for 2 ranks.
    pub const COLLECTIVE_2: &CStr = generated!("../ptx/collective2.ptx");
    /// The same for up to 4.
    pub const COLLECTIVE_4: &CStr = generated!("../ptx/collective4.ptx");
    /// The same for up to 8.
    pub const COLLECTIVE_8: &CStr = generated!("../ptx/collective8.ptx");
    /// The kernel of [`crate::polled`].
    pub const POLLED: &CStr = generated!("../ptx/polled.ptx");
    /// The kernel of [`crate::strided`].
    pub const STRIDED: &CStr = generated!("../ptx/strided.ptx");
    /// The kernels of [`crate::window`].
    pub const WINDOW: &CStr = generated!("../ptx/window.ptx");
}
