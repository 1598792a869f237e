//! A group whose members are all connected to each other, and exchanges of one block between every pair.
//!
//! Every member must post the same exchanges in the same order, and they finish in that order. The first error
//! ends the mesh, for the other members too.

mod member;
mod own_block;
mod peer;

pub use member::Mesh;
