//! A group's work in the caller's CUDA context. Only the caller's threads make these calls, never ours.
//!
//! A wait on a stream is a kernel that also watches a word of host memory. So a failure releases it with a plain
//! store, even while the application sits in a call that holds the context's lock.
//!
//! The application may reset or destroy its context while the group lives. Our stream and module go with it, and
//! their handles must not be used again. The words stay, and tell us that the context has gone.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use putlane_core::group::rma::Effect;
use putlane_kernels::window::{PutSignal, WaitSignal};

use super::kernels::WindowKernels;
use super::words::PinnedWords;
use crate::cuda::driver::sys;
use crate::cuda::{Allocation, Context, Entered, OwnStream, SharedCopier};
use crate::os::wait::Waiter;
use crate::{Error, Result, cu, lock};

/// A `CUstream`, which is also a `cudaStream_t`.
pub type Stream = sys::CUstream;

/// Beyond this, the driver's copy and a second launch are faster than one block.
const LONGEST_BY_KERNEL: u64 = 256 << 10;

/// How far a caller can run ahead of its streams with relayed puts.
pub const GATES: usize = 256;
/// A look at a signal gets this long even from a caller that has no time left. It usually takes microseconds.
const SHORTEST_PEEK_LIMIT: Duration = Duration::from_millis(50);

/// Pinned host memory, which the kernels reach too.
#[repr(C)]
pub struct Words {
    has_ended: AtomicU64,
    peeked: AtomicU64,
    /// The latest ticket that our own stream has passed.
    passed: AtomicU64,
    /// For each gate, the turn that its stream has come to, and the turn that may go on.
    pub reached: [AtomicU64; GATES],
    pub opened: [AtomicU64; GATES],
}

/// A copy to or from GPU memory, and the word to change after it.
pub struct GpuPut {
    pub to: u64,
    pub from: u64,
    pub len: u64,
    /// Whether the source lies on the group's own GPU.
    pub is_from_gpu: bool,
    pub signal: Option<(u64, u64, Effect)>,
}

pub struct Gpu {
    pub context: Arc<Context>,
    pub words: Arc<PinnedWords<Words>>,
    /// It maps the peers' memory in this context, and makes no copies.
    pub imports: SharedCopier,
    /// Takes the puts that name no stream.
    put_stream: OwnStream,
    /// How many puts have been queued on it, and how many of those are known to have landed.
    puts_queued: AtomicU64,
    puts_landed: AtomicU64,
    /// The latest ticket. It is locked while that is queued, so that the stream passes tickets in order.
    last_ticket: Mutex<u64>,
    /// For looks at signals, which thus wait for no put. Whoever has it may use the word that they land in.
    peek_stream: Mutex<OwnStream>,
    has_abandoned_peek: AtomicBool,
    /// A group drains the context before it lets go of them.
    kernels: WindowKernels,
}

/// The context that the calling thread has current, if it has one.
pub fn current_context() -> Option<Arc<Context>> {
    // SAFETY: it lives now, and a `Gpu` enters it later only while its words are still pinned.
    unsafe { Context::current() }.map(Arc::new)
}

/// The context in which the caller works on this memory.
pub fn context_of(allocation: &Allocation) -> Result<Arc<Context>> {
    // SAFETY: the context owns the memory, so it lives now, and the rest is as in `current_context`.
    unsafe { Context::for_memory(allocation.context, allocation.device) }
}

impl Gpu {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        let (put_stream, peek_stream) = (OwnStream::new(&context)?, OwnStream::new(&context)?);
        Ok(Self {
            // SAFETY: they are all atomic.
            words: Arc::new(unsafe { PinnedWords::zeroed(&context) }?),
            kernels: WindowKernels::take(&context, &put_stream)?,
            imports: SharedCopier::in_context(context.clone()),
            put_stream,
            puts_queued: AtomicU64::new(0),
            puts_landed: AtomicU64::new(0),
            last_ticket: Mutex::new(0),
            peek_stream: Mutex::new(peek_stream),
            has_abandoned_peek: AtomicBool::new(false),
            context,
        })
    }

    /// It is an error if the application has reset or destroyed the context.
    pub fn check_context(&self) -> Result<()> {
        self.words.check_context()
    }

    /// It is an error if the context's copies cannot reach the caller's memory, which has this `name`.
    pub fn check_reach(&self, allocation: Option<Allocation>, name: &str) -> Result<()> {
        if allocation.is_none_or(|allocation| allocation.is_readable_from(&self.context)) {
            return Ok(());
        }
        let reason = "lies on another GPU, which has not granted the group's GPU access to it";
        Err(Error::argument(format_args!("the {name} {reason}")))
    }

    fn enter(&self) -> Result<Entered> {
        self.check_context()?;
        self.context.enter()
    }

    /// Ends every wait on a stream, now and from now on.
    pub fn release_streams(&self) {
        self.words.has_ended.store(1, Release);
    }

    /// Queues a put on the caller's stream, or else on ours.
    ///
    /// # Safety
    /// The stream must be live, and every address valid until it has passed the put.
    pub unsafe fn put(&self, stream: Option<Stream>, put: GpuPut) -> Result<()> {
        // SAFETY: the caller keeps the addresses and its stream until that has passed the put, and our own stream lives
        // as long as the context.
        let queued = unsafe { self.enqueue(stream.unwrap_or(self.put_stream.raw()), put) };
        if stream.is_none() {
            self.puts_queued.fetch_add(1, Release);
        }
        queued
    }

    /// A number that [`Self::has_passed`] accepts once the puts that are on our own stream now have landed.
    pub fn give_ticket(&self) -> Result<u64> {
        let mut last = lock(&self.last_ticket);
        let signal = Some((self.words.for_kernels(&self.words.passed), *last + 1, Effect::Store));
        // SAFETY: it copies nothing, and the word stays until the context has been drained.
        unsafe { self.put(None, GpuPut { to: 0, from: 0, len: 0, is_from_gpu: true, signal }) }?;
        *last += 1;
        Ok(*last)
    }

    pub fn has_given(&self, ticket: u64) -> bool {
        ticket <= *lock(&self.last_ticket)
    }

    pub fn has_passed(&self, ticket: u64) -> Result<bool> {
        // A fault stores no word, so the driver is asked too.
        Ok(self.words.passed.load(Acquire) >= ticket || self.is_idle()?)
    }

    /// # Safety
    /// The stream must be live, and every address valid until it has passed the put.
    unsafe fn enqueue(&self, stream: Stream, put: GpuPut) -> Result<()> {
        let (GpuPut { to, from, mut len, is_from_gpu, signal }, _entered) = (put, self.enter()?);
        let suits_kernel = is_from_gpu && len <= LONGEST_BY_KERNEL && (to | from | len).is_multiple_of(16);
        if len > 0 && (!suits_kernel || signal.is_none()) {
            // SAFETY: the caller keeps the addresses and its stream until that has passed the put.
            unsafe { cu!(self.context.driver, cuMemcpyAsync(to, from, len as usize, stream)) }?;
            len = 0;
        }
        let Some((signal, value, effect)) = signal else { return Ok(()) };
        let (spoiled, len, adds) = (self.kernels.spoiled, len as u32, effect == Effect::Add);
        // SAFETY: the module is never unloaded, and the caller has promised the stream and the addresses.
        unsafe { self.kernels.put.launch(stream, PutSignal { to, from, signal, value, spoiled, len, adds }) }
    }

    /// Makes a stream wait until `word` holds at least `value`. It first stores `value` at `announce`, if given.
    ///
    /// # Safety
    /// The stream must be live, and both words valid until it has passed the wait.
    pub unsafe fn wait(&self, stream: Stream, announce: Option<u64>, word: u64, value: u64) -> Result<()> {
        let (has_ended, _entered) = (self.words.for_kernels(&self.words.has_ended), self.enter()?);
        let (announce, spoiled) = (announce.unwrap_or(0), self.kernels.spoiled);
        // SAFETY: the module is never unloaded, our words stay until the context has been drained, and the caller has
        // promised the stream and the addresses.
        unsafe { self.kernels.wait.launch(stream, WaitSignal { announce, word, value, has_ended, spoiled }) }
    }

    /// A relayed put is queued once, and so cannot be part of a graph.
    ///
    /// # Safety
    /// The stream must be live.
    pub unsafe fn refuse_capture(&self, stream: Stream) -> Result<()> {
        let (mut status, _entered) = (0, self.enter()?);
        // SAFETY: the caller has promised a live stream, and the output is a live local.
        unsafe { cu!(self.context.driver, cuStreamIsCapturing(stream, &mut status)) }?;
        if status == 0 {
            Ok(())
        } else {
            Err(Error::argument(
                "a graph can capture only puts on the cuda lane, and additions only where that is atomic",
            ))
        }
    }

    /// Reads a word of GPU memory. `None` if the GPU has not done that in time.
    ///
    /// # Safety
    /// The word must be valid.
    pub unsafe fn peek(&self, address: u64, limit: Duration) -> Result<Option<u64>> {
        let mut waiter = Waiter::new(limit.max(SHORTEST_PEEK_LIMIT));
        // The signal may be the answer to a put of ours, whose failure must then end the wait.
        self.is_idle()?;
        let _entered = self.enter()?;
        let stream = loop {
            match self.peek_stream.try_lock() {
                Ok(stream) => break stream,
                Err(_) if waiter.pause() => {}
                Err(_) => return Ok(None),
            }
        };
        let word = self.words.peeked.as_ptr().cast();
        // SAFETY: the caller has promised that the word is valid. The lock keeps other threads from the destination,
        // and the stream orders this after any look that was given up on.
        unsafe { cu!(self.context.driver, cuMemcpyDtoHAsync_v2(word, address, 8, stream.raw())) }?;
        while !stream.is_idle()? {
            if !waiter.pause() {
                // The word must have been read before its window goes.
                self.has_abandoned_peek.store(true, Relaxed);
                return Ok(None);
            }
        }
        Ok(Some(self.words.peeked.load(Acquire)))
    }

    /// Whether no put and no look of ours can still touch memory.
    pub fn is_settled(&self) -> Result<bool> {
        if self.has_abandoned_peek.load(Relaxed) {
            self.check_context()?;
            let Ok(stream) = self.peek_stream.try_lock() else { return Ok(false) };
            if !stream.is_idle()? {
                return Ok(false);
            }
            self.has_abandoned_peek.store(false, Relaxed);
        }
        self.is_idle()
    }

    /// Whether the puts on our own stream have landed.
    pub fn is_idle(&self) -> Result<bool> {
        let queued = self.puts_queued.load(Acquire);
        if self.puts_landed.load(Relaxed) >= queued {
            return Ok(true);
        }
        self.check_context()?;
        let is_idle = self.put_stream.is_idle()?;
        if is_idle {
            self.puts_landed.fetch_max(queued, Relaxed);
        }
        Ok(is_idle)
    }

    /// Waits for all work in the context, as `cudaFree` does. The streams must have been released.
    pub fn drain(&self) {
        if let Ok(_entered) = self.enter() {
            // SAFETY: it takes nothing.
            unsafe { (self.context.driver.cuCtxSynchronize)() };
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.kernels.hand_on();
        if self.check_context().is_err() {
            self.put_stream.forget();
            lock(&self.peek_stream).forget();
        }
    }
}
