//! Blocking copies in the application's own contexts, for a host whose calls return only when the data has moved.
//!
//! Nothing here initialises CUDA or makes a context until it is shown GPU memory. Copies go on a stream that
//! waits for the context's default stream, so they see what the application queued there.

mod host;
mod kernel;
mod mover;
mod place;
mod transfer;

use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use host::HostMemory;
use mover::Mover;
pub use place::Place;
use putlane_core::strided::Block;
pub use transfer::Transfer;

use super::Context;
use super::driver::Driver;
use super::driver::sys::{CUcontext, CUstream};
use crate::{Result, cu, lock};

/// What has been done so far.
#[derive(Default)]
struct Counts {
    /// Copies that were asked for one at a time.
    single_copies: AtomicU64,
    /// Blocks that moved in batches, and the driver copies and launches that moved them.
    blocks: AtomicU64,
    bulk_copies: AtomicU64,
    kernels: AtomicU64,
}

/// Copies between any two addresses of this process.
pub struct Guest {
    driver: &'static Driver,
    host: HostMemory,
    /// A thread takes its mover out, so that no lock is held while it waits for the GPU.
    idle: Mutex<Vec<Mover>>,
    counts: Counts,
}

impl Guest {
    /// Calls nothing in the driver yet.
    pub fn new(driver: &'static Driver) -> Self {
        Self { driver, host: HostMemory::find(), idle: Mutex::default(), counts: Counts::default() }
    }

    /// The GPU memory at an address. `None` means that the CPU can use it.
    #[inline]
    pub fn place(&self, address: u64) -> Option<Place> {
        if self.is_surely_host(address) { None } else { Place::of(self.driver, address) }
    }

    /// Whether an address is known to be host memory without asking the driver.
    #[inline]
    pub fn is_surely_host(&self, address: u64) -> bool {
        self.host.contains(address)
    }

    /// Copies, and waits. The two sides may overlap.
    ///
    /// # Safety
    /// Both ranges must be valid.
    pub unsafe fn copy(&self, block: Block) -> Result<()> {
        let Some(place) = self.place(block.from).or_else(|| self.place(block.to)) else {
            // SAFETY: the caller's promise, and both sides are host memory.
            unsafe { copy_on_host(block) };
            return Ok(());
        };
        self.counts.single_copies.fetch_add(1, Relaxed);
        let mover = self.take_mover(&place)?;
        // SAFETY: the caller's promise.
        let copied = unsafe { mover.copy(block) };
        self.put_back(mover);
        copied
    }

    /// Starts a copy on the caller's stream.
    ///
    /// # Safety
    /// The stream must be live, and both ranges valid until it has made the copy.
    pub unsafe fn start_copy(&self, block: Block, stream: CUstream) -> Result<()> {
        self.counts.single_copies.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { cu!(self.driver, cuMemcpyAsync(block.to, block.from, block.len as usize, stream)) }
    }

    /// Frees what we hold in the application's contexts. A later copy starts afresh.
    pub fn release(&self) {
        let movers = std::mem::take(&mut *lock(&self.idle));
        drop(movers);
    }

    /// What has been done since the last call, as a line for the log.
    pub fn take_counts(&self) -> String {
        let Counts { single_copies, blocks, bulk_copies, kernels } = &self.counts;
        let [single, blocks, bulk, kernels] =
            [single_copies, blocks, bulk_copies, kernels].map(|count| count.swap(0, Relaxed));
        format!("single_copies={single} blocks={blocks} bulk_copies={bulk} kernels={kernels}")
    }

    /// A mover in the memory's own context. VMM and pool memory have none: they take the thread's, or else
    /// one on their GPU.
    fn take_mover(&self, place: &Place) -> Result<Mover> {
        let mut context = place.context as CUcontext;
        if context.is_null() {
            // SAFETY: the output is a live local.
            unsafe { cu!(self.driver, cuCtxGetCurrent(&mut context)) }?;
        }
        let serves = |mover: &Mover| match context.is_null() {
            true => mover.context.device == place.device,
            false => mover.context.raw == context,
        };
        let found = {
            let mut idle = lock(&self.idle);
            idle.iter().position(serves).map(|index| idle.swap_remove(index))
        };
        if let Some(mover) = found.filter(Mover::is_alive) {
            return Ok(mover);
        }
        lock(&self.idle).retain(Mover::is_alive);
        if context.is_null() {
            context = Context::primary(place.device.max(0))?.raw;
        }
        Mover::new(self.driver, context)
    }

    fn put_back(&self, mover: Mover) {
        lock(&self.idle).push(mover);
    }
}

/// # Safety
/// Both ranges must be valid host memory.
unsafe fn copy_on_host(block: Block) {
    if block.len > 0 {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy(block.from as *const u8, block.to as *mut u8, block.len as usize) };
    }
}
