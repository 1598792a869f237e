//! The copy engine: asynchronous copies in one context, tracked by the core's event queues.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use putlane_core::events::{self, EventQueues, Queue};
use putlane_core::import_cache::{Import, ImportCache};
use putlane_core::table::{Key, Slot};

use super::batch::Batcher;
use super::driver::sys::{self, CUcontext, CUevent, CUstream};
use super::driver::{Driver, NOT_READY};
use super::memory::Imported;
use super::{Context, Copier, Direction, GpuCopy, Shared, Ticket};
use crate::storage::Growing;
use crate::{Result, log};

/// Events queried in one poll. Each query costs about a microsecond of the host's only progress thread.
const POLL_BUDGET: usize = 4;
/// The driver sends a host-to-device copy below this size through the compute queue.
const INLINE_COPY_LIMIT: u64 = 32 << 10;

/// The core's view of the real driver. The caller keeps the right context current.
pub struct RealEvents(pub &'static Driver);

fn outcome(code: u32) -> std::result::Result<(), u32> {
    if code == 0 { Ok(()) } else { Err(code) }
}

#[allow(clippy::not_unsafe_ptr_arg_deref)] // The pointers are handles, which the driver checks.
impl events::Driver for RealEvents {
    type Context = CUcontext;
    type Stream = CUstream;
    type Event = CUevent;

    fn context_id(&mut self, context: CUcontext) -> Option<u64> {
        let mut id = 0;
        // SAFETY: the output is a live local.
        (unsafe { (self.0.cuCtxGetId)(context, &mut id) } == 0).then_some(id)
    }

    fn create_stream(&mut self, _: CUcontext) -> std::result::Result<CUstream, u32> {
        let (mut stream, flags) = (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the output is a live local.
        outcome(unsafe { (self.0.cuStreamCreate)(&mut stream, flags) }).map(|()| stream)
    }

    fn create_event(&mut self, _: CUcontext) -> std::result::Result<CUevent, u32> {
        let (mut event, flags) = (ptr::null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the output is a live local.
        outcome(unsafe { (self.0.cuEventCreate)(&mut event, flags) }).map(|()| event)
    }

    fn record(&mut self, event: CUevent, stream: CUstream) -> std::result::Result<(), u32> {
        // SAFETY: the queues pass only handles that they made and whose context lives.
        outcome(unsafe { (self.0.cuEventRecord)(event, stream) })
    }

    fn query(&mut self, event: CUevent) -> std::result::Result<bool, u32> {
        // SAFETY: as in `record`.
        match unsafe { (self.0.cuEventQuery)(event) } {
            NOT_READY => Ok(false),
            code => outcome(code).map(|()| true),
        }
    }

    fn destroy_stream(&mut self, stream: CUstream) {
        // SAFETY: as in `record`.
        unsafe { (self.0.cuStreamDestroy_v2)(stream) };
    }

    fn destroy_event(&mut self, event: CUevent) {
        // SAFETY: as in `record`.
        unsafe { (self.0.cuEventDestroy_v2)(event) };
    }
}

/// A [`Copier`] in the context that it is handed.
pub struct Engine {
    events: RealEvents,
    queues: EventQueues<RealEvents, Growing<Slot<Queue<RealEvents>>>>,
    imports: ImportCache<Imported, Growing<Slot<Import<Imported>>>>,
    /// Only under MPS. Without it a kernel would wait for the GPU's turn, which a peer copy need not.
    batcher: Option<Batcher>,
    under_mps: bool,
    context: Arc<Context>,
}

// SAFETY: the driver lets any thread use the handles inside.
unsafe impl Send for Engine {}

impl Engine {
    /// An engine with no queues.
    pub fn new(context: Arc<Context>) -> Self {
        let under_mps = context.driver.runs_under_mps(context.device);
        let batcher = (under_mps && context.owned).then(|| Batcher::new(&context)).and_then(|batcher| {
            batcher.map_err(|error| log::info(format_args!("GPU copies are not batched: {error}"))).ok()
        });
        let (queues, imports) = Default::default();
        Self { events: RealEvents(context.driver), queues, imports, batcher, under_mps, context }
    }
}

impl Copier for Engine {
    fn open_queue(&mut self) -> Result<Key> {
        Ok(self.queues.open(&mut self.events, self.context.raw)?)
    }

    fn close_queue(&mut self, queue: Key) {
        let _entered = self.context.enter();
        self.queues.close(&mut self.events, queue);
    }

    fn attach(&mut self, memory: &Shared) -> Result<(Key, u64)> {
        // A copy that is held back must not outlive a stale mapping that this evicts.
        self.kick()?;
        let key = self.imports.acquire(memory.origin, || Imported::open(&self.context, memory))?;
        Ok((key, self.imports.get(key)?.address))
    }

    fn detach(&mut self, mapping: Key) {
        self.imports.release(mapping);
    }

    unsafe fn start(&mut self, queue: Key, copy: GpuCopy) -> Result<Option<Ticket>> {
        if let Some(batcher) = self.batcher.as_mut().filter(|_| Batcher::takes(copy)) {
            // SAFETY: the caller's promise.
            return Ok(unsafe { batcher.add(&self.context, copy) }?.map(Ticket::Numbered));
        }
        let (driver, under_mps, _entered) = (self.context.driver, self.under_mps, self.context.enter()?);
        // SAFETY: the caller's promise.
        let enqueue = |stream| unsafe { enqueue(driver, stream, copy, under_mps) };
        Ok(self.queues.submit(&mut self.events, queue, enqueue)?.map(Ticket::Event))
    }

    fn kick(&mut self) -> Result<()> {
        self.batcher.as_mut().map_or(Ok(()), |batcher| batcher.launch(&self.context))
    }

    fn is_done(&mut self, ticket: Ticket) -> Result<bool> {
        match (ticket, &mut self.batcher) {
            (Ticket::Event(mark), _) => {
                if !self.queues.is_done(mark)? {
                    let _entered = self.context.enter()?;
                    self.queues.poll(&mut self.events, POLL_BUDGET);
                }
                Ok(self.queues.is_done(mark)?)
            }
            (Ticket::Numbered(number), Some(batcher)) => batcher.is_done(&self.context, number),
            (Ticket::Numbered(_), None) => Err(putlane_core::Error::Stale("GPU copy").into()),
        }
    }
}

/// # Safety
/// Both ranges must stay valid until the stream has passed the copy.
unsafe fn enqueue(
    driver: &Driver,
    stream: CUstream,
    copy: GpuCopy,
    under_mps: bool,
) -> std::result::Result<(), u32> {
    let GpuCopy { to, from, len, direction } = copy;
    // SAFETY: the caller's promise; the two-row copies lie within the same ranges.
    unsafe {
        match direction {
            // Without MPS the compute queue waits milliseconds for the application's kernel to be preempted.
            // A copy of two rows always goes to the copy engine, which does not.
            Direction::In if !under_mps && (2..INLINE_COPY_LIMIT).contains(&len) => {
                outcome((driver.cuMemcpy2DAsync_v2)(&two_rows(to, from, len / 2), stream))?;
                if len % 2 == 0 {
                    return Ok(());
                }
                outcome((driver.cuMemcpy2DAsync_v2)(&two_rows(to + len - 2, from + len - 2, 1), stream))
            }
            Direction::In => {
                outcome((driver.cuMemcpyHtoDAsync_v2)(to, from as *const c_void, len as usize, stream))
            }
            Direction::Out => {
                outcome((driver.cuMemcpyDtoHAsync_v2)(to as *mut c_void, from, len as usize, stream))
            }
            Direction::Across => outcome((driver.cuMemcpyDtoDAsync_v2)(to, from, len as usize, stream)),
        }
    }
}

fn two_rows(to: u64, from: u64, width: u64) -> sys::CUDA_MEMCPY2D {
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_HOST,
        srcHost: from as *const c_void,
        srcDevice: 0,
        srcArray: ptr::null_mut(),
        srcPitch: width as usize,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: ptr::null_mut(),
        dstDevice: to,
        dstArray: ptr::null_mut(),
        dstPitch: width as usize,
        WidthInBytes: width as usize,
        Height: 2,
    }
}
