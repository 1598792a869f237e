//! Runs the client in tests/clients/ompi on a real Open MPI.

mod job;
mod scenarios;

pub use job::*;
pub use scenarios::*;
