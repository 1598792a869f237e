//! Connects every pair of a group's members, for meshes and for groups alike.

mod joining;

pub use joining::{Joining, Pair};
