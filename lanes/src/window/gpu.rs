//! A group's work in the caller's CUDA context. Only the caller's threads make these calls, never ours.
//!
//! A wait on a stream is a kernel that also watches a word of host memory. So a failure releases it with a plain
//! store, even while the application sits in a call that holds the context's lock.
//!
//! The application may reset or destroy its context while the group lives. Our stream and module go with it, and
//! their handles must not be used again. The words are our own memory, only pinned by the context, so they stay, and
//! the end of the pinning tells us that the context has gone.

use std::ffi::c_void;
use std::os::fd::AsFd;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use putlane_core::events::Driver as _;
use putlane_core::import_cache::Origin;

use super::gates::GATES;
use super::invalid;
use super::kernels::Kernels;
use super::pace::Pace;
use crate::cuda::driver::{self, NOT_READY, sys};
use crate::cuda::{Allocation, Context, Entered, Imported, RealEvents, Shared};
use crate::host::sealed_file;
use crate::{Error, ErrorKind, Result, cu, lock};

/// A `CUstream`, which is also a `cudaStream_t`.
pub type Stream = sys::CUstream;

/// The put kernel has this built in.
const THREADS: u32 = 1024;
/// Beyond this, the driver's copy and a second launch are faster than one block.
const LONGEST_BY_KERNEL: u64 = 256 << 10;

/// A stream that does not wait for the default one.
pub struct OwnStream {
    /// NULL once it has gone with its context.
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
        if !self.raw.is_null()
            && let Ok(_entered) = self.context.enter()
        {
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
    /// Whether puts on it may still be under way.
    is_stream_used: AtomicBool,
    /// A group drains the context before it lets go of them.
    kernels: Kernels,
    words: Imported,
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

fn pinned_words(context: &Arc<Context>) -> Result<Imported> {
    let len = size_of::<Words>().next_multiple_of(rustix::param::page_size()) as u64;
    let (file, origin) = (sealed_file(c"putlane-words", len)?, Origin { owner: 0, base: 0, buffer_id: 0 });
    Imported::open(context, &Shared { origin, len, key: Shared::HOST_KEY, descriptor: Some(file.as_fd()) })
}

impl Gpu {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let (stream, words) = (OwnStream::new(&context)?, pinned_words(&context)?);
        // SAFETY: the stream has just been made in this context.
        let kernels = unsafe { Kernels::take(&context, stream.raw) }?;
        Ok(Self {
            context,
            stream: Mutex::new(stream),
            is_stream_used: AtomicBool::new(false),
            kernels,
            words,
        })
    }

    pub fn words(&self) -> &Words {
        // SAFETY: their mapping is ours whatever becomes of the context, starts as zeroes, and is only accessed
        // atomically by the CPU.
        unsafe { &*(self.words.address as *const Words) }
    }

    /// It is an error if the application has reset or destroyed the context.
    pub fn check_context(&self) -> Result<()> {
        let reason = "the CUDA context in which this group used the GPU has been reset or destroyed";
        if self.words.is_alive() { Ok(()) } else { Err(Error::new(ErrorKind::Cuda, reason)) }
    }

    fn enter(&self) -> Result<Entered> {
        self.check_context()?;
        self.context.enter()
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
        let (own, _entered) = (stream.is_none().then(|| lock(&self.stream)), self.enter()?);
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
            self.launch(
                self.kernels.put(),
                if len > 0 { THREADS } else { 1 },
                stream,
                [to, from, len, address, value],
            )
        }
    }

    /// Makes a stream wait until `word` holds at least `value`. It first stores `value` at `announce`, if given.
    ///
    /// # Safety
    /// As [`Self::put`].
    pub unsafe fn wait(&self, stream: Stream, announce: Option<u64>, word: u64, value: u64) -> Result<()> {
        let (has_ended, _entered) = (self.words().has_ended.as_ptr() as u64, self.enter()?);
        // SAFETY: the caller's promise.
        unsafe {
            self.launch(self.kernels.wait(), 1, stream, [announce.unwrap_or(0), word, value, has_ended])
        }
    }

    /// A relayed put is queued once, and so cannot be part of a graph.
    ///
    /// # Safety
    /// The stream must be live.
    pub unsafe fn refuse_capture(&self, stream: Stream) -> Result<()> {
        let (mut status, _entered) = (0, self.enter()?);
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
        let _entered = self.enter()?;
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
        if !self.is_stream_used.load(Relaxed) {
            return Ok(true);
        }
        self.check_context()?;
        let stream = lock(&self.stream);
        let is_idle = stream.is_idle()?;
        // A put sets this under the same lock, so none can be missed.
        self.is_stream_used.store(!is_idle, Relaxed);
        Ok(is_idle)
    }

    /// Waits for all work in the context, as `cudaFree` does. The streams must have been released.
    pub fn drain(&self) {
        if let Ok(_entered) = self.enter() {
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
        if !self.words.is_alive() {
            lock(&self.stream).raw = ptr::null_mut();
        }
    }
}
