//! Copies between any two addresses, each in the context of its memory.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::gpu::runs::Block;
use putlane_core::memory::region::Span;

use super::counts::Counts;
use super::host::HostMemory;
use super::strided::{StridedCopier, copy_on_host};
use crate::cuda::driver::Driver;
use crate::cuda::driver::sys::{CUcontext, CUstream};
use crate::cuda::{Context, Location};
use crate::{Result, cu, lock};

/// Copies between any two addresses of this process.
pub struct BlockingCopier {
    pub(super) driver: &'static Driver,
    host: HostMemory,
    /// A thread takes its strided copier out, so that no lock is held while it waits for the GPU.
    idle: Mutex<Vec<StridedCopier>>,
    pub(super) counts: Counts,
}

impl BlockingCopier {
    /// Calls nothing in the driver yet.
    pub fn new(driver: &'static Driver) -> Self {
        Self { driver, host: HostMemory::find(), idle: Mutex::default(), counts: Counts::default() }
    }

    /// The GPU memory at an address. `None` means that the CPU can use it.
    #[inline]
    pub fn place(&self, address: u64) -> Option<Location> {
        if self.is_known_host(address) { None } else { Location::of(self.driver, address) }
    }

    /// Lets [`Self::is_known_host`] know what the threads that exist now have from `malloc`. Only the first call counts.
    pub fn note_threads(&self) {
        self.host.find_arenas();
    }

    /// Whether an address is known to be host memory without asking the driver.
    #[inline]
    pub fn is_known_host(&self, address: u64) -> bool {
        self.is_surely_host(address) || self.host.is_in_arena(address)
    }

    /// Whether a glance shows that an address is host memory.
    #[inline(always)]
    pub fn is_surely_host(&self, address: u64) -> bool {
        self.host.contains(address, address)
    }

    /// The same for a whole range.
    pub fn is_surely_all_host(&self, span: Span) -> bool {
        self.host.contains(span.base, span.base.saturating_add(span.len.saturating_sub(1)))
    }

    /// Whether an address is known to be host memory, with no GPU memory within a terabyte.
    #[inline(always)]
    pub fn is_far_from_gpus(&self, address: u64) -> bool {
        self.host.is_secluded(address)
    }

    /// Whether the application has initialised the driver, without which it has no GPU memory.
    pub fn is_driver_in_use(&self) -> bool {
        // SAFETY: the output is a live local.
        unsafe { (self.driver.cuCtxGetCurrent)(&mut std::ptr::null_mut()) == 0 }
    }

    /// Copies, and waits. The two sides may overlap.
    ///
    /// # Safety
    /// Both ranges must be valid.
    pub unsafe fn copy(&self, block: Block) -> Result<()> {
        let Some(place) = self.place(block.from).or_else(|| self.place(block.to)) else {
            // SAFETY: the caller has promised that both ranges are valid, and both sides are host memory.
            unsafe { copy_on_host(block) };
            return Ok(());
        };
        self.counts.single_copies.fetch_add(1, Relaxed);
        let strided_copier = match self.take_strided(&place) {
            Ok(strided_copier) => strided_copier,
            Err(_) if block.to.abs_diff(block.from) >= block.len => {
                // SAFETY: the caller has promised that both ranges are valid, and the sides lie apart.
                return unsafe { self.copy_on_default_stream(block, &place) };
            }
            Err(error) => return Err(error),
        };
        // SAFETY: the caller has promised that both ranges are valid.
        let copied = unsafe { strided_copier.copy(block) };
        self.put_back(strided_copier);
        copied
    }

    /// Serves where the driver refuses us a stream or pinned memory.
    ///
    /// # Safety
    /// Both ranges must be valid, and must not overlap.
    unsafe fn copy_on_default_stream(&self, block: Block, place: &Location) -> Result<()> {
        let context = self.context_of(place)?;
        let (_entered, stream) = (context.enter()?, std::ptr::null_mut());
        // SAFETY: the caller has promised that both ranges are valid, and every context has this stream.
        unsafe {
            cu!(self.driver, cuMemcpyAsync(block.to, block.from, block.len as usize, stream))?;
            cu!(self.driver, cuStreamSynchronize(stream))
        }
    }

    /// Starts a copy on the caller's stream.
    ///
    /// # Safety
    /// The stream must be live, and both ranges valid until it has made the copy.
    pub unsafe fn start_copy(&self, block: Block, stream: CUstream) -> Result<()> {
        self.counts.single_copies.fetch_add(1, Relaxed);
        // SAFETY: the caller has promised a live stream, and keeps both ranges until that has made the copy.
        unsafe { cu!(self.driver, cuMemcpyAsync(block.to, block.from, block.len as usize, stream)) }
    }

    /// Frees what we hold in the application's contexts. A later copy starts afresh.
    pub fn release(&self) {
        let copiers = std::mem::take(&mut *lock(&self.idle));
        drop(copiers);
    }

    /// What has been done since the last call, as a line for the log.
    pub fn take_counts(&self) -> String {
        let Counts { single_copies, blocks, bulk_copies, kernels } = &self.counts;
        let [single, blocks, bulk, kernels] =
            [single_copies, blocks, bulk_copies, kernels].map(|count| count.swap(0, Relaxed));
        format!("single_copies={single} blocks={blocks} bulk_copies={bulk} kernels={kernels}")
    }

    /// The memory's own context. VMM and pool memory have none: they take the thread's, which may be NULL too.
    fn nearest_context(&self, place: &Location) -> Result<CUcontext> {
        let mut context = place.context as CUcontext;
        if context.is_null() {
            // SAFETY: the output is a live local.
            unsafe { cu!(self.driver, cuCtxGetCurrent(&mut context)) }?;
        }
        Ok(context)
    }

    /// The nearest context, or else one on the memory's GPU. It is for use during the application's call.
    pub(super) fn context_of(&self, place: &Location) -> Result<Context> {
        let mut context = self.nearest_context(place)?;
        if context.is_null() {
            context = Context::primary(place.device.max(0))?.raw();
        }
        // SAFETY: the context owns live memory, is current, or is retained for good.
        Ok(unsafe { Context::borrowed(self.driver, context, place.device) })
    }

    /// A strided copier in such a context.
    pub(super) fn take_strided(&self, place: &Location) -> Result<StridedCopier> {
        let context = self.nearest_context(place)?;
        let serves = |strided_copier: &StridedCopier| {
            let own = &strided_copier.context;
            if context.is_null() { own.device == place.device } else { own.raw() == context }
        };
        let found = {
            let mut idle = lock(&self.idle);
            idle.iter().position(serves).map(|index| idle.swap_remove(index))
        };
        if let Some(strided_copier) = found.filter(StridedCopier::is_alive) {
            return Ok(strided_copier);
        }
        lock(&self.idle).retain(StridedCopier::is_alive);
        // SAFETY: the context lives now, and a strided copier enters it only while it lives.
        unsafe { StridedCopier::new(self.driver, self.context_of(place)?.raw()) }
    }

    pub(super) fn put_back(&self, strided_copier: StridedCopier) {
        lock(&self.idle).push(strided_copier);
    }
}
