//! A group's work in the caller's CUDA context. Only the caller's threads make these calls, never ours.
//!
//! A wait on a stream is a kernel that also watches a word of host memory. So a failure releases it with a plain
//! store, even while the application sits in a call that holds the context's lock.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use putlane_core::events::Driver as _;

use super::gates::GATES;
use super::invalid;
use super::pace::Pace;
use crate::cuda::driver::{self, NOT_READY, sys};
use crate::cuda::{Allocation, Context, RealEvents};
use crate::{Error, ErrorKind, Result, cu, lock};

/// A `CUstream`, which is also a `cudaStream_t`.
pub type Stream = sys::CUstream;

const SOURCE: &str = concat!(include_str!("kernels.ptx"), "\0");
/// The put kernel has this built in.
const THREADS: u32 = 1024;
/// Beyond this, the driver's copy and a second launch are faster than one block.
const LONGEST_BY_KERNEL: u64 = 256 << 10;

/// A stream that does not wait for the default one.
pub struct OwnStream {
    pub raw: Stream,
    context: Arc<Context>,
}

impl OwnStream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let _entered = context.enter()?;
        let raw =
            RealEvents(context.driver).create_stream(context.raw).map_err(putlane_core::Error::Driver)?;
        Ok(Self { raw, context: context.clone() })
    }

    fn is_idle(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        // SAFETY: the stream is ours and lives.
        match unsafe { (self.context.driver.cuStreamQuery)(self.raw) } {
            NOT_READY => Ok(false),
            code => self.context.driver.check("a put on the GPU", code).map(|()| true),
        }
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            RealEvents(self.context.driver).destroy_stream(self.raw);
        }
    }
}

/// Pinned host memory, which the kernels reach at the same addresses.
#[repr(C)]
pub struct Words {
    has_ended: AtomicU64,
    peeked: AtomicU64,
    /// For each gate, the ticket that its stream has come to, and the ticket that may go on.
    pub reached: [AtomicU64; GATES],
    pub opened: [AtomicU64; GATES],
}

/// A copy into GPU memory, and the word to store behind it.
pub struct GpuPut {
    pub to: u64,
    pub from: u64,
    pub len: u64,
    pub is_from_gpu: bool,
    pub signal: Option<(u64, u64)>,
}

pub struct Gpu {
    pub context: Arc<Context>,
    /// For the calls that name no stream.
    stream: Mutex<OwnStream>,
    is_stream_used: AtomicBool,
    module: sys::CUmodule,
    put: sys::CUfunction,
    wait: sys::CUfunction,
    words: *mut Words,
}

// SAFETY: the driver lets any thread use its handles, and the words are atomic.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

/// The context that the calling thread has current, if it has one.
pub fn current_context() -> Option<Arc<Context>> {
    let (driver, mut raw, mut device) = (driver::get().ok()?, ptr::null_mut(), 0);
    // SAFETY: the outputs are live locals.
    let is_found =
        unsafe { (driver.cuCtxGetCurrent)(&mut raw) == 0 && (driver.cuCtxGetDevice)(&mut device) == 0 };
    is_found.then(|| Arc::new(Context { driver, raw, device, owned: false }))
}

/// The context in which the caller works on this memory.
pub fn context_of(allocation: &Allocation) -> Result<Arc<Context>> {
    let (raw, device) = (allocation.context as sys::CUcontext, allocation.device);
    if !raw.is_null() {
        return Ok(Arc::new(Context { driver: driver::get()?, raw, device, owned: false }));
    }
    current_context().filter(|context| context.device == device).map_or_else(|| Context::primary(device), Ok)
}

impl Gpu {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let (driver, stream, _entered) = (context.driver, OwnStream::new(&context)?, context.enter()?);
        let (module, put, wait, words, is_stream_used) = Default::default();
        let mut gpu = Self { context, stream: Mutex::new(stream), is_stream_used, module, put, wait, words };
        let find = |function, module, name: &CStr| {
            // SAFETY: the output is a live field, and the module is loaded.
            unsafe { cu!(driver, cuModuleGetFunction(function, module, name.as_ptr())) }
        };
        // SAFETY: the outputs are live fields, the source ends in NUL, and zero is a valid value of each word.
        unsafe {
            let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
            cu!(driver, cuMemHostAlloc((&raw mut gpu.words).cast(), size_of::<Words>(), flags))?;
            ptr::write_bytes(gpu.words, 0, 1);
            cu!(driver, cuModuleLoadData(&mut gpu.module, SOURCE.as_ptr().cast()))?;
        }
        find(&mut gpu.put, gpu.module, c"putlane_put")?;
        find(&mut gpu.wait, gpu.module, c"putlane_wait")?;
        Ok(gpu)
    }

    pub fn words(&self) -> &Words {
        // SAFETY: they live as long as we do, and the CPU accesses them only atomically.
        unsafe { &*self.words }
    }

    /// Ends every wait on a stream, now and from now on.
    pub fn release_streams(&self) {
        self.words().has_ended.store(1, Release);
    }

    /// Queues a put on the caller's stream, or else on ours.
    ///
    /// # Safety
    /// The stream must be live, and every address valid until it has passed the put.
    pub unsafe fn put(&self, stream: Option<Stream>, put: GpuPut) -> Result<()> {
        let GpuPut { to, from, mut len, is_from_gpu, signal } = put;
        let (own, _entered) = (stream.is_none().then(|| lock(&self.stream)), self.context.enter()?);
        let stream = own.as_ref().map_or(stream.unwrap_or_default(), |own| {
            self.is_stream_used.store(true, Relaxed);
            own.raw
        });
        let suits_kernel = is_from_gpu && len <= LONGEST_BY_KERNEL && (to | from | len).is_multiple_of(16);
        if len > 0 && (!suits_kernel || signal.is_none()) {
            // SAFETY: the caller's promise.
            unsafe { cu!(self.context.driver, cuMemcpyAsync(to, from, len as usize, stream)) }?;
            len = 0;
        }
        let Some((address, value)) = signal else { return Ok(()) };
        // SAFETY: the caller's promise. With nothing to copy, one thread will do.
        unsafe {
            self.launch(self.put, if len > 0 { THREADS } else { 1 }, stream, [to, from, len, address, value])
        }
    }

    /// Makes a stream wait until `word` holds at least `value`. It first stores `value` at `announce`, if given.
    ///
    /// # Safety
    /// As [`Self::put`].
    pub unsafe fn wait(&self, stream: Stream, announce: Option<u64>, word: u64, value: u64) -> Result<()> {
        let (has_ended, _entered) = (self.words().has_ended.as_ptr() as u64, self.context.enter()?);
        // SAFETY: the caller's promise.
        unsafe { self.launch(self.wait, 1, stream, [announce.unwrap_or(0), word, value, has_ended]) }
    }

    /// A relayed put is queued once, and so cannot be part of a graph.
    ///
    /// # Safety
    /// The stream must be live.
    pub unsafe fn refuse_capture(&self, stream: Stream) -> Result<()> {
        let (mut status, _entered) = (0, self.context.enter()?);
        // SAFETY: the caller's promise, and the output is a live local.
        unsafe { cu!(self.context.driver, cuStreamIsCapturing(stream, &mut status)) }?;
        if status == 0 { Ok(()) } else { Err(invalid("a graph can capture only puts on the cuda lane")) }
    }

    /// Reads a word of GPU memory.
    ///
    /// # Safety
    /// The word must be valid.
    pub unsafe fn peek(&self, address: u64, limit: Duration) -> Result<u64> {
        let (stream, peeked, mut pace) = (lock(&self.stream), &self.words().peeked, Pace::new(limit));
        let _entered = self.context.enter()?;
        // SAFETY: the caller's promise, and the lock keeps other threads from the destination.
        unsafe {
            cu!(self.context.driver, cuMemcpyDtoHAsync_v2(peeked.as_ptr().cast(), address, 8, stream.raw))
        }?;
        while !stream.is_idle()? {
            if !pace.pause(false) {
                return Err(Error::new(ErrorKind::Cuda, "the GPU did not read a signal in the group's time"));
            }
        }
        Ok(peeked.load(Acquire))
    }

    /// Whether the puts on our own stream have landed.
    pub fn is_idle(&self) -> Result<bool> {
        if self.is_stream_used.load(Relaxed) { lock(&self.stream).is_idle() } else { Ok(true) }
    }

    /// Waits for all work in the context, as `cudaFree` does. The streams must have been released.
    pub fn drain(&self) {
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: it takes nothing.
            unsafe { (self.context.driver.cuCtxSynchronize)() };
        }
    }

    /// # Safety
    /// The context must be current, the stream live, and the arguments what the kernel needs.
    unsafe fn launch<const N: usize>(
        &self,
        function: sys::CUfunction,
        threads: u32,
        stream: Stream,
        mut arguments: [u64; N],
    ) -> Result<()> {
        let mut pointers = arguments.each_mut().map(|argument| ptr::from_mut(argument).cast::<c_void>());
        let (driver, pointers, extra) = (self.context.driver, pointers.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        unsafe { cu!(driver, cuLaunchKernel(function, 1, 1, 1, threads, 1, 1, 0, stream, pointers, extra)) }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        // SAFETY: both are ours, and a group drains the context before it lets go of them.
        unsafe {
            if !self.module.is_null() {
                (self.context.driver.cuModuleUnload)(self.module);
            }
            if !self.words.is_null() {
                (self.context.driver.cuMemFreeHost)(self.words.cast());
            }
        }
    }
}
