//! Connects every pair of a group's members, for meshes and for groups alike.

mod joining;
mod meeting;

pub use joining::{Joining, Pair};
pub use meeting::Meeting;
