//! The first release's CUDA types. Safe code can put any handle into them, so each is looked up before it is used.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, Weak};

use putlane_core::events::{self, Driver as _};
use putlane_core::table::Key;
use putlane_platform::cuda::driver::Driver;
use putlane_platform::cuda::driver::sys::{CUcontext, CUevent, CUresult, CUstream};
use putlane_platform::cuda::{self as platform, EventDriver};
pub use putlane_platform::cuda::{
    Allocation, Copier, Direction, Entered, Export, GpuCopy, Shared, Ticket, driver, helper,
};
use putlane_platform::{Error, Result, lock};

/// Moved to `putlane_platform::cuda::blocking`.
pub mod guest {
    pub use putlane_platform::cuda::Location as Place;
    pub use putlane_platform::cuda::blocking::{BlockingCopier as Guest, Transfer};
}

const INVALID_HANDLE: u32 = CUresult::CUDA_ERROR_INVALID_HANDLE as u32;

/// The real context behind each that was made here, by the address of the latter.
static MADE: Mutex<Vec<(usize, Arc<platform::Context>)>> = Mutex::new(Vec::new());
/// The same contexts, for as long as anything keeps them.
static KNOWN: Mutex<Vec<Weak<platform::Context>>> = Mutex::new(Vec::new());
/// The streams and the events that [`RealEvents`] has made and not destroyed.
static STREAMS: Mutex<Handles> = Mutex::new(BTreeMap::new());
static EVENTS: Mutex<Handles> = Mutex::new(BTreeMap::new());

/// Each handle with the handle and the id of its context, with which it dies.
type Handles = BTreeMap<usize, (usize, u64)>;

/// A context of our own, or one that the application lends.
pub struct Context {
    /// The driver that it belongs to.
    pub driver: &'static Driver,
    /// The driver's handle. One that was not made here must be the GPU's primary context, or the thread's current one.
    pub raw: CUcontext,
    /// Its GPU.
    pub device: c_int,
    /// Whether we made it, and destroy it.
    pub owned: bool,
}

// SAFETY: the handle is only a name, which is looked up before any use.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Makes a context on the GPU with this ordinal, leaving the thread's current one as it was.
    pub fn create(ordinal: c_int) -> Result<Arc<Self>> {
        Ok(Self::wrap(platform::Context::create(ordinal)?, true))
    }

    /// The context that the CUDA runtime uses on the GPU with this ordinal. It stays retained.
    pub fn primary(ordinal: c_int) -> Result<Arc<Self>> {
        Ok(Self::wrap(platform::Context::primary(ordinal)?, false))
    }

    /// Makes the context current until the guard is dropped.
    pub fn enter(&self) -> Result<Entered> {
        self.real()?.enter()
    }

    fn wrap(real: Arc<platform::Context>, owned: bool) -> Arc<Self> {
        let context = Arc::new(Self { driver: real.driver, raw: real.raw(), device: real.device, owned });
        let mut known = lock(&KNOWN);
        known.retain(|context| context.strong_count() > 0);
        known.push(Arc::downgrade(&real));
        lock(&MADE).push((Arc::as_ptr(&context).addr(), real));
        context
    }

    fn real(&self) -> Result<Arc<platform::Context>> {
        let unknown = || Error::argument("the handle is not that of a known CUDA context");
        let primary =
            || platform::Context::primary(self.device).ok().filter(|context| context.raw() == self.raw);
        find(self.raw).or_else(primary).ok_or_else(unknown)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let address = std::ptr::from_ref(self).addr();
        let real = lock(&MADE).extract_if(.., |(made, _)| *made == address).next();
        drop(real);
    }
}

/// The context with this handle, if it was made here or is current.
fn find(raw: CUcontext) -> Option<Arc<platform::Context>> {
    let known = lock(&KNOWN).iter().filter_map(Weak::upgrade).find(|context| context.raw() == raw);
    known.or_else(|| {
        // SAFETY: only unsafe code can have made a context of the application's current, and only such code destroys it.
        unsafe { platform::Context::current() }.filter(|context| context.raw() == raw).map(Arc::new)
    })
}

/// One allocation, freed when this is dropped.
pub struct GpuBuffer(platform::GpuBuffer);

impl GpuBuffer {
    /// VMM memory that other processes can import by descriptor, as `ncclMemAlloc` gives.
    pub fn shareable(context: &Arc<Context>, len: usize) -> Result<Self> {
        platform::GpuBuffer::shareable(&context.real()?, len).map(Self)
    }

    /// Memory that belongs to the context, as `cudaMalloc` gives.
    pub fn legacy(context: &Arc<Context>, len: usize) -> Result<Self> {
        platform::GpuBuffer::legacy(&context.real()?, len).map(Self)
    }

    /// Its first address.
    pub fn address(&self) -> u64 {
        self.0.address()
    }

    /// Copies `bytes` to `offset`, and waits.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.write(offset, bytes)
    }

    /// Fills `bytes` from `offset`, and waits.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.read(offset, bytes)
    }
}

/// A [`Copier`] in the context that it is handed.
pub struct Engine(Result<platform::Engine>);

impl Engine {
    /// An engine with no queues. If the context is not known, its calls fail.
    pub fn new(context: Arc<Context>) -> Self {
        Self(context.real().map(platform::Engine::new))
    }

    fn real(&mut self) -> Result<&mut platform::Engine> {
        self.0.as_mut().map_err(|error| error.clone())
    }
}

impl Copier for Engine {
    fn open_queue(&mut self) -> Result<Key> {
        self.real()?.open_queue()
    }

    fn close_queue(&mut self, queue: Key) {
        if let Ok(engine) = &mut self.0 {
            engine.close_queue(queue);
        }
    }

    fn attach(&mut self, memory: &Shared) -> Result<(Key, u64)> {
        self.real()?.attach(memory)
    }

    fn detach(&mut self, mapping: Key) {
        if let Ok(engine) = &mut self.0 {
            engine.detach(mapping);
        }
    }

    unsafe fn start(&mut self, queue: Key, copy: GpuCopy) -> Result<Option<Ticket>> {
        // SAFETY: the caller's promise.
        unsafe { self.real()?.start(queue, copy) }
    }

    fn kick(&mut self) -> Result<()> {
        self.real()?.kick()
    }

    fn is_done(&mut self, ticket: Ticket) -> Result<bool> {
        self.real()?.is_done(ticket)
    }
}

/// The core's view of the real driver. The caller keeps the right context current.
pub struct RealEvents(pub &'static Driver);

impl RealEvents {
    fn checked(&self) -> EventDriver {
        // SAFETY: each method below looks its handles up, and keeps them from being destroyed meanwhile.
        unsafe { EventDriver::new(self.0) }
    }

    /// Notes a handle that has just been made in the current context.
    fn remember(&self, made: &Mutex<Handles>, handle: usize) {
        // SAFETY: it is only asked for its id, now.
        if let Some(context) = unsafe { platform::Context::current() }
            && let Some(id) = self.checked().context_id(context.raw())
        {
            lock(made).insert(handle, (context.raw().addr(), id));
        }
    }

    /// The context of a live handle, which stays while the result is held.
    fn require(&self, made: &Handles, handle: usize) -> std::result::Result<Arc<platform::Context>, u32> {
        let &(raw, id) = made.get(&handle).ok_or(INVALID_HANDLE)?;
        find(raw as CUcontext)
            .filter(|context| self.checked().context_id(context.raw()) == Some(id))
            .ok_or(INVALID_HANDLE)
    }
}

impl events::Driver for RealEvents {
    type Context = CUcontext;
    type Stream = CUstream;
    type Event = CUevent;

    fn context_id(&mut self, context: CUcontext) -> Option<u64> {
        self.checked().context_id(find(context)?.raw())
    }

    fn create_stream(&mut self, context: CUcontext) -> std::result::Result<CUstream, u32> {
        self.checked().create_stream(context).inspect(|stream| self.remember(&STREAMS, stream.addr()))
    }

    fn create_event(&mut self, context: CUcontext) -> std::result::Result<CUevent, u32> {
        self.checked().create_event(context).inspect(|event| self.remember(&EVENTS, event.addr()))
    }

    fn record(&mut self, event: CUevent, stream: CUstream) -> std::result::Result<(), u32> {
        let (streams, events) = (lock(&STREAMS), lock(&EVENTS));
        let _contexts = (self.require(&streams, stream.addr())?, self.require(&events, event.addr())?);
        self.checked().record(event, stream)
    }

    fn query(&mut self, event: CUevent) -> std::result::Result<bool, u32> {
        let events = lock(&EVENTS);
        let _context = self.require(&events, event.addr())?;
        self.checked().query(event)
    }

    fn destroy_stream(&mut self, stream: CUstream) {
        let mut streams = lock(&STREAMS);
        if let Ok(_context) = self.require(&streams, stream.addr()) {
            self.checked().destroy_stream(stream);
        }
        streams.remove(&stream.addr());
    }

    fn destroy_event(&mut self, event: CUevent) {
        let mut events = lock(&EVENTS);
        if let Ok(_context) = self.require(&events, event.addr()) {
            self.checked().destroy_event(event);
        }
        events.remove(&event.addr());
    }
}
