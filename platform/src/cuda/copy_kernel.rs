//! Many GPU-to-GPU copies in one kernel launch, each reported by a written word.
//!
//! A driver copy and its event cost the progress thread about 6 µs, which bounds the `cuda` lane. One launch
//! costs 4 µs for all the copies that are due, and reading a word costs nothing.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{ptr, slice};

use super::driver::{NOT_READY, sys};
use super::{Context, Direction, GpuCopy};
use crate::{Error, Result, cu};

const SOURCE: &str = concat!(include_str!("copy_kernel.ptx"), "\0");
// The kernel has these four numbers built in.
const MAX_COPIES: usize = 16;
const SLOTS: usize = 256;
const THREADS: u32 = 512;
const BLOCK_BYTES: u64 = 32 << 10;

const MAX_BLOCKS: u64 = 128;
/// Launches on different streams overlap.
const STREAMS: usize = 4;
/// A faulted kernel writes no word, so a long wait asks the driver.
const POLLS_PER_FAULT_CHECK: u32 = 1 << 14;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Entry {
    to: u64,
    from: u64,
    len: u64,
    blocks: u32,
    number: u32,
}

/// The kernel and its copies. Its resources end with its context, which must be our own.
pub struct CopyKernel {
    function: sys::CUfunction,
    streams: [sys::CUstream; STREAMS],
    launches: usize,
    /// On the GPU: for each slot, the blocks that have finished.
    arrivals: u64,
    /// In pinned memory: for each slot, the number of its latest finished copy.
    finished: &'static [AtomicU32],
    entries: [Entry; MAX_COPIES],
    held: usize,
    next_number: u32,
    fruitless_polls: u32,
    /// A failed launch loses the copies of every connection in it, so each must hear of it.
    failure: Option<Error>,
}

impl CopyKernel {
    pub fn new(context: &Context) -> Result<Self> {
        let (driver, _entered) = (context.driver, context.enter()?);
        let mut streams = [ptr::null_mut(); STREAMS];
        for stream in &mut streams {
            // SAFETY: the output is a live local.
            unsafe {
                cu!(driver, cuStreamCreate(stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
            }?;
        }
        let (mut module, mut function, mut words) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let mut arrivals: u64 = 0;
        // SAFETY: the outputs are live locals and the strings end in NUL. The words are used only through this
        // kernel, which its engine drops before the context that frees them.
        let finished: &[AtomicU32] = unsafe {
            cu!(driver, cuModuleLoadData(&mut module, SOURCE.as_ptr().cast()))?;
            cu!(driver, cuModuleGetFunction(&mut function, module, c"putlane_copy_batch".as_ptr()))?;
            cu!(driver, cuMemHostAlloc(&mut words, SLOTS * 4, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            ptr::write_bytes(words.cast::<u32>(), 0, SLOTS);
            cu!(driver, cuMemAlloc_v2(&mut arrivals, SLOTS * 4))?;
            cu!(driver, cuMemcpyHtoDAsync_v2(arrivals, words, SLOTS * 4, streams[0]))?;
            cu!(driver, cuStreamSynchronize(streams[0]))?;
            slice::from_raw_parts(words.cast(), SLOTS)
        };
        // As if one lap of copies had already finished.
        finished.iter().zip(0..).for_each(|(word, number)| word.store(number, Ordering::Relaxed));
        Ok(Self {
            function,
            streams,
            launches: 0,
            arrivals,
            finished,
            entries: Default::default(),
            held: 0,
            next_number: SLOTS as u32,
            fruitless_polls: 0,
            failure: None,
        })
    }

    /// Whether the kernel can make this copy.
    pub fn takes(copy: GpuCopy) -> bool {
        copy.direction == Direction::Across && (copy.to | copy.from).is_multiple_of(16)
    }

    /// Holds a copy for the next launch, and returns its number. `None` means "not yet".
    ///
    /// # Safety
    /// Both ranges must stay valid until the copy is done.
    pub unsafe fn add(&mut self, context: &Context, copy: GpuCopy) -> Result<Option<u32>> {
        let number = self.next_number;
        if !self.is_done(context, number.wrapping_sub(SLOTS as u32))? {
            return Ok(None);
        }
        if self.held == MAX_COPIES {
            self.launch(context)?;
        }
        let blocks = copy.len.div_ceil(BLOCK_BYTES).clamp(1, MAX_BLOCKS) as u32;
        self.entries[self.held] = Entry { to: copy.to, from: copy.from, len: copy.len, blocks, number };
        self.held += 1;
        self.next_number = number.wrapping_add(1);
        Ok(Some(number))
    }

    pub fn launch(&mut self, context: &Context) -> Result<()> {
        let rows = std::mem::take(&mut self.held);
        let Some(columns) = self.entries[..rows].iter().map(|entry| entry.blocks).max() else {
            return Ok(());
        };
        self.launches = self.launches.wrapping_add(1);
        let (function, stream, rows) = (self.function, self.streams[self.launches % STREAMS], rows as u32);
        let mut finished = self.finished.as_ptr();
        let mut arguments: [*mut c_void; 3] =
            [self.entries.as_mut_ptr().cast(), (&raw mut self.arrivals).cast(), (&raw mut finished).cast()];
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the arguments match the kernel's, and `add` was promised that the ranges are valid.
        let launched = context.enter().and_then(|_entered| unsafe {
            cu!(
                context.driver,
                cuLaunchKernel(function, columns, rows, 1, THREADS, 1, 1, 0, stream, arguments, extra)
            )
        });
        launched.inspect_err(|error| self.failure = Some(error.clone()))
    }

    pub fn is_done(&mut self, context: &Context, number: u32) -> Result<bool> {
        let latest = self.finished[number as usize % SLOTS].load(Ordering::Acquire);
        if latest.wrapping_sub(number) as i32 >= 0 {
            self.fruitless_polls = 0;
            return Ok(true);
        }
        self.fruitless_polls = self.fruitless_polls.wrapping_add(1);
        if self.fruitless_polls.is_multiple_of(POLLS_PER_FAULT_CHECK) {
            let _entered = context.enter()?;
            // A fault poisons the whole context, so any stream reports it.
            // SAFETY: the stream is ours and lives.
            let code = unsafe { (context.driver.cuStreamQuery)(self.streams[0]) };
            if code != NOT_READY {
                context
                    .driver
                    .check("a GPU copy", code)
                    .inspect_err(|error| self.failure = Some(error.clone()))?;
            }
        }
        self.failure.clone().map_or(Ok(false), Err)
    }
}
