//! The file that a process keeps in `PUTLANE_STATS_DIR`, and `putlane report` reads.

use serde::{Deserialize, Serialize};

/// One library's statistics in one process. Fields may be added without a new version.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct StatsRecord {
    pub version: u32,
    /// `HOST:PID`.
    pub process: String,
    /// In clock ticks since the machine's start. A container's processes get the same ids in every job.
    pub process_start: Option<u64>,
    /// As a launcher has stated them.
    pub world_rank: Option<usize>,
    pub world_size: Option<usize>,
    /// The file name of the library. Its later records in this process repeat the memory and the warnings.
    pub library: String,
    pub sent: Vec<Sent>,
    pub memory: PeakMemory,
    /// The first fall-backs and errors.
    pub warnings: Vec<String>,
}

/// What went to one peer on one lane.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Sent {
    /// `HOST:PID`, or `rank-N` for copies into a group's mapped memory, or [`Self::COLLECTIVES`].
    pub peer: String,
    /// Within the communicator or the group.
    pub rank: Option<usize>,
    pub peer_rank: Option<usize>,
    pub peer_world_rank: Option<usize>,
    pub lane: String,
    pub messages: u64,
    pub bytes: u64,
    pub direct: u64,
    pub pulled: u64,
    pub after_compression: u64,
    /// How long some send was under way. It is 0 for copies and collectives, which are not timed.
    pub busy_seconds: f64,
}

/// [`putlane_platform::usage`] says what each counts.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct PeakMemory {
    pub gpu_bytes: u64,
    pub pinned_bytes: u64,
    pub shared_bytes: u64,
    pub cuda_contexts: u64,
}

impl StatsRecord {
    pub const VERSION: u32 = 1;
}

impl Sent {
    /// The peer of the calls that our kernels have run.
    pub const COLLECTIVES: &str = "collectives";
}
