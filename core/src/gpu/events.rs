//! Tracks asynchronous work on CUDA streams, for any number of peers and contexts.
//!
//! Each queue has a stream, made at first use, and a FIFO of events. Only queues with events pending are
//! polled, in turn and within a budget, so neither idle nor stalled ones cost the others anything.

use heapless::{Deque, Vec};

use crate::Error;
use crate::base::table::{Slot, Storage, Table};

crate::key! {
    /// Names a queue of [`EventQueues`].
    pub struct QueueKey;
}
crate::key! {
    struct ContextKey;
}

/// The most events pending on one queue.
pub const QUEUE_DEPTH: usize = 32;
/// The most contexts with open queues.
pub const MAX_CONTEXTS: usize = 16;
const SPARE_EVENTS: usize = 128;

/// The CUDA calls that the queues need. Errors are the driver's codes.
pub trait Driver {
    /// A context's handle, which a later context may get again.
    type Context: Copy;
    /// A non-blocking stream.
    type Stream: Copy;
    /// An event without timing.
    type Event: Copy;

    /// The id, never reused, of the context that has this handle now.
    fn context_id(&mut self, context: Self::Context) -> Option<u64>;
    /// Makes a stream.
    fn create_stream(&mut self, context: Self::Context) -> Result<Self::Stream, u32>;
    /// Makes an event.
    fn create_event(&mut self, context: Self::Context) -> Result<Self::Event, u32>;
    /// Records `event` behind the work on `stream`.
    fn record(&mut self, event: Self::Event, stream: Self::Stream) -> Result<(), u32>;
    /// Whether the work before `event` has finished.
    fn query(&mut self, event: Self::Event) -> Result<bool, u32>;
    /// Frees a stream.
    fn destroy_stream(&mut self, stream: Self::Stream);
    /// Frees an event.
    fn destroy_event(&mut self, event: Self::Event);
}

/// Names one piece of submitted work.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    queue: QueueKey,
    sequence: u64,
}

struct ContextResources<D: Driver> {
    handle: D::Context,
    id: u64,
    queues: usize,
    spare: Vec<D::Event, SPARE_EVENTS>,
}

impl<D: Driver> ContextResources<D> {
    /// Streams and events die with their context, and must not be touched afterwards.
    fn check(&self, driver: &mut D) -> Result<(), Error> {
        if driver.context_id(self.handle) == Some(self.id) { Ok(()) } else { Err(Error::ContextDestroyed) }
    }

    fn recycle(&mut self, driver: &mut D, event: D::Event) {
        if let Err(event) = self.spare.push(event) {
            driver.destroy_event(event);
        }
    }
}

/// One queue; the caller provides their storage.
pub struct Queue<D: Driver> {
    context: ContextKey,
    stream: Option<D::Stream>,
    pending: Deque<D::Event, QUEUE_DEPTH>,
    completed: u64,
    failure: Option<Error>,
    /// The next queue in the ring of active ones; `None` while this one is not in it.
    next_active: Option<QueueKey>,
}

type Contexts<D> = Table<ContextKey, ContextResources<D>, Vec<Slot<ContextResources<D>>, MAX_CONTEXTS>>;

/// All queues, and the resources of their contexts.
pub struct EventQueues<D: Driver, S> {
    contexts: Contexts<D>,
    queues: Table<QueueKey, Queue<D>, S>,
    /// The active queue that had its turn last. Its successor is next.
    last_polled: Option<QueueKey>,
    active: usize,
}

impl<D: Driver, S: Default> Default for EventQueues<D, S> {
    fn default() -> Self {
        Self { contexts: Table::default(), queues: Table::default(), last_polled: None, active: 0 }
    }
}

impl<D: Driver, S: Storage<Slot<Queue<D>>>> EventQueues<D, S> {
    const STALE: Error = Error::Stale("event queue");

    /// Opens a queue in a context. It takes no CUDA resources until it is used.
    pub fn open(&mut self, driver: &mut D, handle: D::Context) -> Result<QueueKey, Error> {
        let id = driver.context_id(handle).ok_or(Error::ContextDestroyed)?;
        let context = match self.contexts.find(|context| context.id == id) {
            Some(key) => key,
            None => {
                let resources = ContextResources { handle, id, queues: 0, spare: Vec::new() };
                self.contexts.insert(resources).map_err(|_| Error::Full("table of CUDA contexts"))?
            }
        };
        self.contexts.get_mut(context).ok_or(Self::STALE)?.queues += 1;
        let queue = Queue {
            context,
            stream: None,
            pending: Deque::new(),
            completed: 0,
            failure: None,
            next_active: None,
        };
        self.queues.insert(queue).map_err(|_| {
            self.leave_context(driver, context);
            Error::Full("table of event queues")
        })
    }

    /// Has `enqueue` put work on the queue's stream, and marks its end. `None` means that the queue is full.
    pub fn submit(
        &mut self,
        driver: &mut D,
        key: QueueKey,
        enqueue: impl FnOnce(D::Stream) -> Result<(), u32>,
    ) -> Result<Option<Mark>, Error> {
        let queue = self.queues.get_mut(key).ok_or(Self::STALE)?;
        let context = self.contexts.get_mut(queue.context).ok_or(Self::STALE)?;
        queue.failure.map_or(Ok(()), Err)?;
        if queue.pending.is_full() {
            return Ok(None);
        }
        context.check(driver)?;
        let stream = match queue.stream {
            Some(stream) => stream,
            None => *queue.stream.insert(driver.create_stream(context.handle).map_err(Error::Driver)?),
        };
        let event = match context.spare.pop() {
            Some(event) => event,
            None => driver.create_event(context.handle).map_err(Error::Driver)?,
        };
        if let Err(code) = enqueue(stream).and_then(|()| driver.record(event, stream)) {
            context.recycle(driver, event);
            return Err(Error::Driver(code));
        }
        let _ = queue.pending.push_back(event);
        let mark = Mark { queue: key, sequence: queue.completed + queue.pending.len() as u64 };
        if queue.next_active.is_none() {
            self.activate(key);
        }
        Ok(Some(mark))
    }

    /// Queries at most `budget` events, starting with the queue that has waited longest for its turn.
    pub fn poll(&mut self, driver: &mut D, mut budget: usize) {
        for _ in 0..self.active {
            let Some(key) = self.successor(self.last_polled).filter(|_| budget > 0) else { return };
            let Some(queue) = self.queues.get_mut(key) else { return };
            let Some(context) = self.contexts.get_mut(queue.context) else { return };
            queue.failure = queue.complete(driver, context, &mut budget).err();
            if queue.failure.is_some() || queue.pending.is_empty() {
                self.deactivate_next();
            } else {
                self.last_polled = Some(key);
            }
        }
    }

    /// Whether the marked work has been seen to finish. It is an error if it never will.
    pub fn is_done(&self, mark: Mark) -> Result<bool, Error> {
        let queue = self.queues.get(mark.queue).ok_or(Self::STALE)?;
        if queue.completed >= mark.sequence { Ok(true) } else { queue.failure.map_or(Ok(false), Err) }
    }

    /// Closes a queue without waiting for its work. The last one of a context frees that context's events.
    pub fn close(&mut self, driver: &mut D, key: QueueKey) {
        if self.queues.get(key).is_some_and(|queue| queue.next_active.is_some()) {
            while self.successor(self.last_polled) != Some(key) {
                self.last_polled = self.successor(self.last_polled);
            }
            self.deactivate_next();
        }
        let Some(queue) = self.queues.remove(key) else { return };
        if self.contexts.get(queue.context).is_some_and(|context| context.check(driver).is_ok()) {
            queue.pending.iter().for_each(|&event| driver.destroy_event(event));
            if let Some(stream) = queue.stream {
                driver.destroy_stream(stream);
            }
        }
        self.leave_context(driver, queue.context);
    }

    fn leave_context(&mut self, driver: &mut D, key: ContextKey) {
        let Some(context) = self.contexts.get_mut(key) else { return };
        context.queues -= 1;
        if context.queues == 0 {
            if context.check(driver).is_ok() {
                context.spare.iter().for_each(|&event| driver.destroy_event(event));
            }
            self.contexts.remove(key);
        }
    }

    fn successor(&self, key: Option<QueueKey>) -> Option<QueueKey> {
        self.queues.get(key?)?.next_active
    }

    fn link(&mut self, from: Option<QueueKey>, to: Option<QueueKey>) {
        if let Some(queue) = from.and_then(|key| self.queues.get_mut(key)) {
            queue.next_active = to;
        }
    }

    /// Adds a queue to the ring, last in turn.
    fn activate(&mut self, key: QueueKey) {
        self.link(Some(key), self.successor(self.last_polled).or(Some(key)));
        self.link(self.last_polled, Some(key));
        self.last_polled = Some(key);
        self.active += 1;
    }

    /// Takes the queue whose turn it is out of the ring.
    fn deactivate_next(&mut self) {
        let leaving = self.successor(self.last_polled);
        self.link(self.last_polled, self.successor(leaving));
        self.link(leaving, None);
        self.active -= 1;
        if self.active == 0 {
            self.last_polled = None;
        }
    }
}

impl<D: Driver> Queue<D> {
    fn complete(
        &mut self,
        driver: &mut D,
        context: &mut ContextResources<D>,
        budget: &mut usize,
    ) -> Result<(), Error> {
        context.check(driver)?;
        while let Some(&event) = self.pending.front().filter(|_| *budget > 0) {
            *budget -= 1;
            if !driver.query(event).map_err(Error::Driver)? {
                break;
            }
            self.pending.pop_front();
            self.completed += 1;
            context.recycle(driver, event);
        }
        Ok(())
    }
}
