//! GPU copies that cannot deadlock against the application.
//!
//! An NCCL kernel spins until its data arrives, and calls such as `cudaFree` wait for that kernel while they
//! hold their context's lock. A copy that needs the same lock would never start. So copies come from a
//! context of our own, and memory that belongs to the application's context (`cudaMalloc`), which the driver
//! locks even when another context copies it, is reached from a helper process.

mod attributes;
mod batch;
pub mod blocking;
mod buffer;
mod context;
pub mod driver;
mod engine;
pub mod helper;
mod location;
mod memory;

use std::sync::{Arc, Mutex};

pub use buffer::GpuBuffer;
pub use context::{Context, Entered};
pub use engine::{Engine, RealEvents};
pub use location::Location;
#[doc(hidden)]
pub use memory::Imported;
pub use memory::{Allocation, Export, Shared};
use putlane_core::events::Mark;
use putlane_core::table::Key;

use crate::Result;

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

#[doc(hidden)]
pub type SharedCopier = Arc<Mutex<dyn Copier>>;

/// How a GPU buffer of this process is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(hidden)]
pub struct Access {
    pub device: i32,
    pub through_helper: bool,
}

impl Access {
    pub fn start_copier(self) -> Result<SharedCopier> {
        Ok(if self.through_helper {
            Arc::new(Mutex::new(helper::Helper::start(self.device)?))
        } else {
            Arc::new(Mutex::new(Engine::new(Context::create(self.device)?)))
        })
    }
}
