//! What every end of a connection has, whatever its lane, and the seam behind which the lanes differ.

pub mod acceptor;
pub mod call;
pub mod control;
pub mod exports;
pub mod imports;
mod mailbox;
pub mod path;
mod state;

pub use state::{FIRST_ID, Link, RingLease};
