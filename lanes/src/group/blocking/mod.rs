//! The front whose calls may wait, with symmetric [`Window`]s, exported [`Map`]s and [`Collectives`]. `putlane-api` adds ownership.
//!
//! A call that waits takes a time limit, and answers `false` or `None` when that runs out. The caller's thread copies
//! into mapped memory, on a GPU in the caller's CUDA context.

mod collectives;
mod gates;
mod get;
mod group;
mod map;
mod put;
mod target;
mod ticket;
mod window;

pub use collectives::{Collectives, Wishes};
pub use group::BlockingGroup;
pub use map::{HANDLE_BYTES, ImportedMap, Map};
pub use put::Manner;
pub use target::Target;
pub use ticket::Ticket;
pub use window::Window;
