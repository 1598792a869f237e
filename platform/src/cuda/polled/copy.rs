//! What every maker of asynchronous GPU copies offers.

use std::time::Duration;

use putlane_core::base::table::Key;
use putlane_core::gpu::events::Mark;

use crate::Result;
use crate::cuda::memory::allocation::Shared;

/// A GPU that has stopped is given up on after this long.
pub(super) const DRAIN_LIMIT: Duration = Duration::from_secs(5);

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
pub enum Ticket {
    /// An event follows it.
    Event(Mark),
    /// It has this number in its copier's own sequence.
    Numbered(u32),
}

/// Makes asynchronous copies on one GPU.
pub trait Copier: Send {
    /// Opens a queue. Copies on different queues may overlap.
    fn open_queue(&mut self) -> Result<Key>;
    /// Closes a queue without waiting.
    fn close_queue(&mut self, queue: Key);
    /// Maps shared memory, and returns the mapping's key and address.
    fn attach(&mut self, memory: &Shared) -> Result<(Key, u64)>;
    /// Ends one use of a mapping, which no copy may still need.
    fn detach(&mut self, mapping: Key);
    /// Starts a copy, perhaps only at the next [`Self::kick`]. `None` means "not yet".
    ///
    /// # Safety
    /// Both ranges must stay valid until the copy is done.
    unsafe fn start(&mut self, queue: Key, copy: GpuCopy) -> Result<Option<Ticket>>;
    /// Starts the copies that were held back to go together.
    fn kick(&mut self) -> Result<()>;
    /// Whether a copy has finished. It is an error if it never will.
    fn is_done(&mut self, ticket: Ticket) -> Result<bool>;
}
