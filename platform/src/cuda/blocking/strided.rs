//! What we keep in one of the application's contexts: a stream, pinned staging memory and the kernel.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use putlane_core::gpu::attempts::Attempts;
use putlane_core::gpu::runs::{self, Block, RunList, blocks};
use putlane_core::memory::region::Span;
use putlane_kernels::ptx;
use putlane_kernels::strided::{BYTES_PER_BLOCK, CopyRuns, Run};

use super::counts::Counts;
use crate::cuda::driver::{Driver, sys};
use crate::cuda::{Context, GatedStream, KernelFunction, Location, Module, OwnStream, Pinned, is_at_rest};
use crate::{Result, cu, log};

/// The most that one list moves.
pub const STAGING_BYTES: u32 = 2 << 20;
/// This much crosses the bus in about the time of a launch.
const WHOLE_READ_BYTES: u64 = 256 << 10;
const MAX_RUNS: usize = 8192;
const MAX_PIECES: usize = runs::most_pieces(MAX_RUNS, STAGING_BYTES, BYTES_PER_BLOCK);

/// The two ends of a list. `None` is host memory.
#[derive(Clone, Copy)]
pub struct Sides {
    pub to: Option<Location>,
    pub from: Option<Location>,
}

enum Loading {
    NotTried(Attempts),
    Refused,
    Loaded(GatedStream, Module, KernelFunction<CopyRuns>),
}

#[repr(C)]
struct StagingArea {
    bytes: [u8; STAGING_BYTES as usize],
    /// What the kernel's blocks copy.
    table: [Run; MAX_PIECES],
}

pub struct StridedCopier {
    pub context: Arc<Context>,
    pub list: RunList<Box<[Run]>>,
    kernel: Loading,
    stream: OwnStream,
    staging: Pinned<StagingArea>,
}

impl StridedCopier {
    /// # Safety
    /// The context must live now. Later the copier may be used only while [`Self::is_alive`].
    pub unsafe fn new(driver: &'static Driver, raw: sys::CUcontext) -> Result<Self> {
        // SAFETY: the caller has promised that the context lives whenever we enter it. Its GPU is asked for below.
        let mut context = unsafe { Context::borrowed(driver, raw, 0) };
        let _entered = context.enter()?;
        // SAFETY: the output is a live field.
        unsafe { cu!(driver, cuCtxGetDevice(&mut context.device)) }?;
        let context = Arc::new(context);
        Ok(Self {
            // SAFETY: zeroes are valid bytes and runs, and the caller has promised no use after the context's end.
            staging: unsafe { Pinned::zeroed(&context) }?,
            stream: OwnStream::behind_default(&context)?,
            list: RunList::new(vec![Run::default(); MAX_RUNS].into(), STAGING_BYTES),
            kernel: Loading::NotTried(Attempts::default()),
            context,
        })
    }

    /// Whether its context still exists.
    pub fn is_alive(&self) -> bool {
        self.staging.is_alive()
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
                    self.start(Block { to: self.staging.address(), ..step })?;
                    self.start(Block { from: self.staging.address(), ..step })
                })
            }
        };
        started.and(self.stream.synchronize())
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
        // SAFETY: the caller has promised that the list's ranges are valid, and the destination is host memory.
        if sides.to.is_none() && self.list.wants_kernel() && unsafe { self.gather_on_host(counts) }? {
            return Ok(());
        }
        let is_here = |side: Option<Location>| side.is_none_or(|place| place.device == self.context.device);
        let wants_kernel = is_here(sides.to) && is_here(sides.from) && self.list.wants_kernel();
        if wants_kernel
            && let Loading::NotTried(attempts) = &mut self.kernel
            && attempts.is_due()
            && is_at_rest(&self.context)
        {
            self.kernel = self.load_kernel().unwrap_or_else(|error| {
                log::warn(format_args!("irregular GPU data takes one copy for each run: {error}"));
                Loading::Refused
            });
        }
        let staging = self.staging.address();
        let legs = || self.list.through(staging);
        let on_gpu = || {
            legs().map(|(inward, outward)| match sides {
                Sides { to: None, .. } => inward,
                Sides { from: None, .. } => outward,
                _ => Run { to: outward.to, to_stride: outward.to_stride, ..inward },
            })
        };
        // SAFETY: the caller has promised that the list's ranges are valid. A list fits the staging memory and its
        // pieces the table, and the GPU uses neither outside this call.
        unsafe {
            if sides.from.is_none() {
                legs().flat_map(|(inward, _)| blocks(inward)).for_each(|block| copy_on_host(block));
            }
            let mut is_moved = false;
            if let Loading::Loaded(gated, _, function) = &mut self.kernel
                && wants_kernel
                && gated.is_clear()?
            {
                let (table, mut runs) = (&mut self.staging.table, 0);
                on_gpu().flat_map(|run| runs::pieces(run, BYTES_PER_BLOCK)).for_each(|piece| {
                    table[runs as usize] = piece;
                    runs += 1;
                });
                let table = table.as_ptr() as u64;
                // The later blocks take the place of the first.
                let launch =
                    |stream, gate| function.launch(stream, CopyRuns { table, runs, gate }).map(|()| 1);
                is_moved = gated.start(launch, |has_room| has_room)?;
                if is_moved {
                    counts.kernels.fetch_add(1, Relaxed);
                    gated.stream().synchronize()?;
                }
            }
            if !is_moved {
                on_gpu().try_for_each(|run| self.start_run(run, counts)).and(self.stream.synchronize())?;
            }
            if sides.to.is_none() {
                legs().flat_map(|(_, outward)| blocks(outward)).for_each(|block| copy_on_host(block));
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
        // SAFETY: the caller has promised that the list's ranges are valid. Both ends are mapped, and a hole in GPU
        // memory is longer than the span, which fits the staging memory.
        unsafe {
            if self.start(Block { to: self.staging.address(), from: base, len }).is_err() {
                return Ok(false);
            }
            counts.bulk_copies.fetch_add(1, Relaxed);
            self.stream.synchronize()?;
            for block in self.list.blocks() {
                copy_on_host(Block { from: self.staging.address() + (block.from - base), ..block });
            }
        }
        Ok(true)
    }

    /// # Safety
    /// The run's ranges must stay valid until the stream has been waited for.
    unsafe fn start_run(&self, run: Run, counts: &Counts) -> Result<()> {
        // SAFETY: the caller keeps both ranges until the stream has been waited for.
        let start_rows =
            || unsafe { (self.context.driver.cuMemcpy2DAsync_v2)(&pitched(run), self.stream.raw()) };
        // The driver refuses some pitches, and those go row by row.
        if runs::is_pitched(&run) && start_rows() == 0 {
            counts.bulk_copies.fetch_add(1, Relaxed);
            return Ok(());
        }
        blocks(run).try_for_each(|block| {
            counts.bulk_copies.fetch_add(1, Relaxed);
            // SAFETY: the caller keeps both ranges until the stream has been waited for.
            unsafe { self.start(block) }
        })
    }

    /// # Safety
    /// Both ranges must stay valid until the stream has been waited for.
    unsafe fn start(&self, block: Block) -> Result<()> {
        // SAFETY: the caller keeps both ranges until the stream has been waited for.
        unsafe {
            cu!(
                self.context.driver,
                cuMemcpyAsync(block.to, block.from, block.len as usize, self.stream.raw())
            )
        }
    }

    fn load_kernel(&self) -> Result<Loading> {
        let module = Module::load(&self.context, ptx::STRIDED)?;
        let stream = GatedStream::new(&self.context, module.state()?)?;
        module.function().map(|function| Loading::Loaded(stream, module, function))
    }
}

impl Drop for StridedCopier {
    fn drop(&mut self) {
        if !self.is_alive() {
            self.stream.forget();
            if let Loading::Loaded(_, module, _) = &mut self.kernel {
                module.forget();
            }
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
        // SAFETY: the caller has promised that both ranges are valid.
        unsafe { ptr::copy(block.from as *const u8, block.to as *mut u8, block.len as usize) };
    }
}
