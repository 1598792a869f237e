//! Runs the clients in tests/clients/ompi on a real Open MPI.

pub mod calls;
pub mod collectives;
mod job;
mod scenarios;
pub mod table;

pub use job::*;
pub use scenarios::*;
