//! Connects every pair of a group's members, for meshes and for groups alike.

mod joining;
mod lifeline;

pub use joining::{Joining, Pair};
pub use lifeline::Lifeline;
