//! Counters for the log.

use std::sync::atomic::AtomicU64;

/// What has been done so far.
#[derive(Default)]
pub struct Counts {
    /// Copies that were asked for one at a time.
    pub single_copies: AtomicU64,
    /// Blocks that moved in lists, and the driver copies and launches that moved them.
    pub blocks: AtomicU64,
    pub bulk_copies: AtomicU64,
    pub kernels: AtomicU64,
}
