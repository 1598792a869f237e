//! How messages and statistics name a process.

use std::fmt;

use crate::launcher::LauncherTask;
use crate::os;

/// It is shown, and sent to peers, as `node1:710 (rank 3)`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProcessName {
    /// `HOST:PID`.
    pub process: String,
    /// Its rank in the whole job, where a launcher has stated that.
    pub world_rank: Option<usize>,
}

impl ProcessName {
    pub fn ours() -> Self {
        let process = format!("{}:{}", os::host_name(), std::process::id());
        Self { process, world_rank: LauncherTask::find().map(|task| task.rank) }
    }

    /// Reads a name as it is shown.
    pub fn parse(text: &str) -> Self {
        let ranked = || {
            let (process, rank) = text.strip_suffix(')')?.rsplit_once(" (rank ")?;
            Some(Self { process: process.into(), world_rank: Some(rank.parse().ok()?) })
        };
        ranked().unwrap_or_else(|| Self { process: text.into(), world_rank: None })
    }
}

impl fmt::Display for ProcessName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.process)?;
        self.world_rank.map_or(Ok(()), |rank| write!(f, " (rank {rank})"))
    }
}
