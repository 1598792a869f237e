//! Groups whose members put into each other's memory, by symmetric [`Window`] or by exported [`Map`].
//!
//! Where the origin can map the target's memory, a put is a copy and a signal is a store. Otherwise the put is
//! relayed over the group's connections, and the target's progress thread lands it, unless one of the target's own
//! calls is waiting and does that sooner. The first failure ends the group, for the other members too.
//!
//! Calls that wait take a time limit, and answer `false` or `None` when it runs out.

mod collective;
mod gates;
mod gpu;
mod group;
mod kernels;
mod local;
mod map;
mod member;
pub mod memory;
mod pace;
mod put;
mod state;
mod symmetric;
mod target;
mod wires;

pub use gpu::Stream;
pub use group::Group;
pub use map::{HANDLE_BYTES, Import, Map};
pub use symmetric::Window;
pub use target::Target;

use std::fmt::Display;

use crate::{Error, ErrorKind};

#[cold]
fn invalid(reason: impl Display) -> Error {
    Error::new(ErrorKind::Argument, reason)
}
