//! The engine of the UCC shim: the handles, teams and requests of one process, and a mesh for each team.
//!
//! It never calls libucc, which the shim does. The rules for requests and labels are the core's.

mod engine;
mod handles;
mod lifeline;
pub mod mesh;
mod requests;
mod team;

pub use engine::{HeldPost, PROFILE, UccEngine, no_team};
pub use handles::{Address, Handle, Handles, unknown_handle};
pub use lifeline::Lifeline;
pub use requests::{Callback, Plan};
pub use team::{Allgather, Membership, Puts, Team, status_of};
