//! What each lane carried, by peer.

mod book;
mod file;
mod report;
mod tally;

pub use book::Stats;
pub use tally::{Count, Savings, Tally};
