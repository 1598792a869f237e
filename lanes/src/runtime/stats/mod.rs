//! What each lane carried, by peer.

mod book;
mod report;
mod tally;

pub use book::Stats;
pub use tally::{Count, Tally};
