//! An asynchronous GPU copy, and its ticket.

use putlane_core::gpu::events::Mark;

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Host to GPU.
    In,
    /// GPU to host.
    Out,
    /// GPU to GPU.
    Across,
}

/// One copy, in the addresses of the copier that makes it.
#[derive(Clone, Copy, Debug)]
pub struct GpuCopy {
    /// The destination.
    pub to: u64,
    /// The source.
    pub from: u64,
    /// The length in bytes.
    pub len: u64,
    /// Which of the two are GPU memory.
    pub direction: Direction,
}

/// Names a copy in progress.
#[derive(Clone, Copy, Debug)]
pub enum CopyTicket {
    /// An event follows it.
    Event(Mark),
    /// It has this number in its copier's own sequence.
    Numbered(u32),
}
