//! What each lane carried, by peer.

mod book;
mod file;
mod format;
mod report;
mod stopwatch;
mod tally;

pub use book::{Stats, record_warnings};
pub use format::{PeakMemory, Sent, StatsRecord};
pub use tally::{Count, Savings, Tally};
