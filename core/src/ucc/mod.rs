//! The decisions of the UCC shim that need no UCC.

#[doc(hidden)]
pub mod bootstrap;
pub mod call;
pub mod handle;
#[doc(hidden)]
pub mod request;
#[doc(hidden)]
pub mod status;
#[doc(hidden)]
pub mod team;
