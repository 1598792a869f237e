//! putlane's own C API, over the Rust one. The comments on its public items are those of `putlane.h`.
//!
//! # Safety of the entry points
//! NULL is refused wherever it would be followed, and handles are looked up before they are used. What else a
//! caller must promise is in each call's comment.
#![warn(missing_docs)]
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

pub mod collectives;
mod get;
mod group;
mod map;
mod memory;
/// cbindgen:ignore
mod objects;
mod status;
mod ticket;
mod window;

/// The version of this header's interface. It grows when calls are added; none is ever changed or removed.
pub const PUTLANE_API_VERSION: u32 = 4;

/// The `PUTLANE_API_VERSION` of the library that is running.
#[unsafe(no_mangle)]
pub extern "C" fn putlane_api_version() -> u32 {
    PUTLANE_API_VERSION
}
