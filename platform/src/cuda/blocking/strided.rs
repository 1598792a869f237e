//! What we keep in one of the application's contexts: a stream, pinned staging memory and the kernel.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::gpu::runs::{self, Block, Run, RunList};
use putlane_core::memory::region::Span;

use super::counts::Counts;
use super::kernel::{self, Kernel};
use crate::cuda::driver::{Driver, sys};
use crate::cuda::memory::attributes::buffer_id;
use crate::cuda::{Context, Location};
use crate::{Result, cu, log};

/// The most that one list moves.
pub const STAGING_BYTES: u32 = 2 << 20;
/// This much crosses the bus in about the time of a launch.
const WHOLE_READ_BYTES: u64 = 256 << 10;
const MAX_RUNS: usize = 8192;
const MAX_PIECES: usize = runs::most_pieces(MAX_RUNS, STAGING_BYTES, kernel::PIECE_BYTES);
/// The driver clamps it. Our kernel then gets the next free place, not the one after the application's grid.
const HIGHEST_PRIORITY: c_int = -100;

/// The two ends of a list. `None` is host memory.
#[derive(Clone, Copy)]
pub struct Sides {
    pub to: Option<Location>,
    pub from: Option<Location>,
}

enum Loading {
    NotTried,
    Refused,
    Loaded(Kernel),
}

pub struct StridedCopier {
    pub context: Context,
    pub list: RunList<Box<[Run]>>,
    stream: sys::CUstream,
    /// Pinned: the staged bytes, and behind them the kernel's pieces.
    staging: u64,
    staging_id: u64,
    kernel: Loading,
}

// SAFETY: the driver lets any thread use a stream and a module.
unsafe impl Send for StridedCopier {}

impl StridedCopier {
    /// # Safety
    /// The context must live now. [`Self::is_alive`] says for how much longer.
    pub unsafe fn new(driver: &'static Driver, raw: sys::CUcontext) -> Result<Self> {
        // SAFETY: the caller's promise. The GPU is asked for below.
        let mut context = unsafe { Context::borrowed(driver, raw, 0) };
        let _entered = context.enter()?;
        let (mut staging, mut stream) = (ptr::null_mut(), ptr::null_mut());
        let len = STAGING_BYTES as usize + MAX_PIECES * size_of::<Run>();
        // SAFETY: the outputs are live locals, and the memory is freed only if nothing else holds it.
        unsafe {
            cu!(driver, cuCtxGetDevice(&mut context.device))?;
            cu!(driver, cuMemHostAlloc(&mut staging, len, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            cu!(driver, cuStreamCreateWithPriority(&mut stream, 0, HIGHEST_PRIORITY))
                .inspect_err(|_| _ = (driver.cuMemFreeHost)(staging))?;
        }
        Ok(Self {
            context,
            list: RunList::new(vec![Run::default(); MAX_RUNS].into(), STAGING_BYTES),
            stream,
            staging: staging as u64,
            staging_id: buffer_id(driver, staging as u64),
            kernel: Loading::NotTried,
        })
    }

    /// Whether its context still exists. A destroyed context's handle must not be used even to ask, but its
    /// pinned memory goes with it.
    pub fn is_alive(&self) -> bool {
        buffer_id(self.context.driver, self.staging) == self.staging_id
    }

    /// Copies, and waits. The two sides may overlap.
    ///
    /// # Safety
    /// Both ranges must be valid.
    pub unsafe fn copy(&self, block: Block) -> Result<()> {
        let _entered = self.context.enter()?;
        // SAFETY: the caller's promise; the stream keeps the uses of the staging memory apart.
        let started = unsafe {
            if block.to.abs_diff(block.from) >= block.len {
                self.start(block)
            } else {
                runs::overlapping_steps(block, STAGING_BYTES.into()).try_for_each(|step| {
                    self.start(Block { to: self.staging, ..step })?;
                    self.start(Block { from: self.staging, ..step })
                })
            }
        };
        started.and(self.wait())
    }

    /// Makes the list's copies, and waits. A host side goes through the staging memory, which the GPU can reach.
    ///
    /// # Safety
    /// The list's ranges must be valid, and lie in `sides`.
    pub unsafe fn move_list(&mut self, sides: Sides, counts: &Counts) -> Result<()> {
        if self.list.runs().is_empty() {
            return Ok(());
        }
        let _entered = self.context.enter()?;
        // SAFETY: the caller's promise, and the destination is host memory.
        if sides.to.is_none() && self.list.wants_kernel() && unsafe { self.gather_on_host(counts) }? {
            return Ok(());
        }
        let is_here = |side: Option<Location>| side.is_none_or(|place| place.device == self.context.device);
        let wants_kernel = is_here(sides.to) && is_here(sides.from) && self.list.wants_kernel();
        if wants_kernel && matches!(self.kernel, Loading::NotTried) {
            self.kernel = Kernel::load(self.context.driver).map(Loading::Loaded).unwrap_or_else(|error| {
                log::warn(format_args!("irregular GPU data takes one copy for each run: {error}"));
                Loading::Refused
            });
        }
        let legs = || self.list.through(self.staging);
        let on_gpu = legs().map(|(inward, outward)| match sides {
            Sides { to: None, .. } => inward,
            Sides { from: None, .. } => outward,
            _ => Run { to: outward.to, to_stride: outward.to_stride, ..inward },
        });
        // SAFETY: the caller's promise. A list fits the staging memory and its pieces the table, and the GPU
        // uses neither outside this call.
        unsafe {
            if sides.from.is_none() {
                legs().flat_map(|(inward, _)| inward.blocks()).for_each(|block| copy_on_host(block));
            }
            let started = match &self.kernel {
                Loading::Loaded(kernel) if wants_kernel => {
                    counts.kernels.fetch_add(1, Relaxed);
                    let table = (self.staging + u64::from(STAGING_BYTES)) as *mut Run;
                    kernel.launch(on_gpu, std::slice::from_raw_parts_mut(table, MAX_PIECES), self.stream)
                }
                _ => on_gpu.into_iter().try_for_each(|run| self.start_run(run, counts)),
            };
            started.and(self.wait())?;
            if sides.to.is_none() {
                legs().flat_map(|(_, outward)| outward.blocks()).for_each(|block| copy_on_host(block));
            }
        }
        Ok(())
    }

    /// Reads sources that lie close together in one copy, gaps included, and picks the blocks out of that. Unlike a
    /// kernel, such a copy does not wait for another process's turn on the GPU. `false` means that nothing has moved.
    ///
    /// # Safety
    /// The list's ranges must be valid, with the destinations in host memory.
    unsafe fn gather_on_host(&self, counts: &Counts) -> Result<bool> {
        let Some(Span { base, len }) = self.list.sources_within(WHOLE_READ_BYTES) else { return Ok(false) };
        // SAFETY: the caller's promise. Both ends are mapped, and a hole in GPU memory is longer than the span,
        // which fits the staging memory.
        unsafe {
            if self.start(Block { to: self.staging, from: base, len }).is_err() {
                return Ok(false);
            }
            counts.bulk_copies.fetch_add(1, Relaxed);
            self.wait()?;
            for block in self.list.runs().iter().flat_map(|run| run.blocks()) {
                copy_on_host(Block { from: self.staging + (block.from - base), ..block });
            }
        }
        Ok(true)
    }

    /// # Safety
    /// The run's ranges must stay valid until [`Self::wait`] returns.
    unsafe fn start_run(&self, run: Run, counts: &Counts) -> Result<()> {
        // SAFETY: the caller's promise.
        let start_rows = || unsafe { (self.context.driver.cuMemcpy2DAsync_v2)(&pitched(run), self.stream) };
        // The driver refuses some pitches, and those go row by row.
        if run.is_pitched() && start_rows() == 0 {
            counts.bulk_copies.fetch_add(1, Relaxed);
            return Ok(());
        }
        run.blocks().try_for_each(|block| {
            counts.bulk_copies.fetch_add(1, Relaxed);
            // SAFETY: the caller's promise.
            unsafe { self.start(block) }
        })
    }

    /// # Safety
    /// Both ranges must stay valid until [`Self::wait`] returns.
    unsafe fn start(&self, block: Block) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            cu!(self.context.driver, cuMemcpyAsync(block.to, block.from, block.len as usize, self.stream))
        }
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the stream is ours and lives.
        unsafe { cu!(self.context.driver, cuStreamSynchronize(self.stream)) }
    }
}

impl Drop for StridedCopier {
    fn drop(&mut self) {
        let Some(Ok(_entered)) = self.is_alive().then(|| self.context.enter()) else { return };
        // SAFETY: all three are ours and idle, and their context is current.
        unsafe {
            if let Loading::Loaded(kernel) = &self.kernel {
                kernel.unload();
            }
            (self.context.driver.cuStreamDestroy_v2)(self.stream);
            (self.context.driver.cuMemFreeHost)(self.staging as *mut _);
        }
    }
}

fn pitched(run: Run) -> sys::CUDA_MEMCPY2D {
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: ptr::null(),
        srcDevice: run.from,
        srcArray: ptr::null_mut(),
        srcPitch: run.from_stride as usize,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: ptr::null_mut(),
        dstDevice: run.to,
        dstArray: ptr::null_mut(),
        dstPitch: run.to_stride as usize,
        WidthInBytes: run.len as usize,
        Height: run.rows as usize,
    }
}

/// # Safety
/// Both ranges must be valid host memory.
pub unsafe fn copy_on_host(block: Block) {
    if block.len > 0 {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy(block.from as *const u8, block.to as *mut u8, block.len as usize) };
    }
}
