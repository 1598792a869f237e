//! Connections: the core's put protocol over a [`Link`], with a lane chosen for each message.

mod copies;
mod link;
mod memory;
mod receiving;
mod relief;
mod send_lane;
mod sending;

use std::sync::{Arc, Mutex, MutexGuard};

pub(crate) use link::{ControlPath, Link};
use putlane_core::region::{MemoryKind, Span};
use putlane_core::table::Key;
pub use receiving::ReceiveConnection;
pub use sending::SendConnection;

use crate::janitor::Tended;
use crate::stats::Counters;
use crate::{Error, ErrorKind, Result, Runtime, lock};

/// Copies that one connection keeps in flight.
const PIECES: usize = 32;

/// A buffer to send or to receive into.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// Its addresses.
    pub span: Span,
    /// The registration around it, on the same connection. An empty buffer needs none.
    pub region: Key,
    /// Pairs a send with one buffer of a grouped receive.
    pub tag: i32,
}

/// What the two ends of a connection do differently.
trait End: Send + 'static {
    fn link(&mut self) -> &mut Link;
    /// Ends every copy that touches local memory, without the peer's help.
    fn abandon_copies(&mut self);
    /// Whether an open request has a buffer in this region.
    fn is_using(&mut self, region: Key) -> bool;
    /// The janitor's visit.
    fn tend(&mut self);
    /// The last call. Returns what was sent.
    fn close(&mut self) -> Counters;

    fn fail(&mut self, error: Error) -> Error {
        self.abandon_copies();
        self.link().fail(error)
    }
}

impl<E: End> Tended for Mutex<E> {
    fn tend(&self) -> bool {
        // A connection that is locked is being driven, and may be left with unsent bytes at any moment.
        let Ok(mut end) = self.try_lock() else { return !self.is_poisoned() };
        if end.link().failure().is_ok() {
            end.tend();
        }
        end.link().wants_brisk_visits()
    }
}

/// What the two ends do alike. Any thread may call it.
struct Connection<E: End> {
    end: Arc<Mutex<E>>,
    runtime: Arc<Runtime>,
    visits: Key,
}

impl<E: End> Connection<E> {
    fn new(mut end: E) -> Result<Self> {
        let runtime = end.link().runtime.clone();
        let end = Arc::new(Mutex::new(end));
        let visits = runtime.janitor.adopt(end.clone())?;
        lock(&runtime.stats).opened();
        Ok(Self { end, runtime, visits })
    }

    fn lock(&self) -> MutexGuard<'_, E> {
        self.end.lock().unwrap_or_else(|poisoned| {
            let mut end = poisoned.into_inner();
            end.fail(Error::new(
                ErrorKind::Internal,
                "an earlier call on this connection hit an internal error",
            ));
            end
        })
    }

    /// Runs a data-path call. A bad argument changes nothing; any other error fails the connection for good.
    fn drive<T>(&self, call: impl FnOnce(&mut E) -> Result<T>) -> Result<T> {
        let mut end = self.lock();
        end.link().failure()?;
        call(&mut end)
            .map_err(|error| if error.kind == ErrorKind::Argument { error } else { end.fail(error) })
    }

    fn abort(&self, error: &Error) {
        self.lock().fail(error.clone());
    }

    fn register(&self, span: Span, kind: MemoryKind) -> Result<Key> {
        // Preparing may wait for the application's CUDA context, which may be waiting for this connection.
        let preparer = self.lock().link().preparer();
        let prepared = preparer.prepare(span, kind)?;
        self.lock().link().register(prepared)
    }

    fn deregister(&self, region: Key) -> Result<()> {
        let removed = {
            let mut end = self.lock();
            if end.is_using(region) {
                end.fail(Error::new(
                    ErrorKind::Usage,
                    "memory was deregistered while a request was using it",
                ));
            }
            end.link().deregister(region)
        };
        removed.map(drop)
    }
}

impl<E: End> Drop for Connection<E> {
    fn drop(&mut self) {
        self.runtime.janitor.release(self.visits);
        let mut end = self.lock();
        let counters = end.close();
        end.abandon_copies();
        lock(&self.runtime.stats).closed(&end.link().peer, &counters, self.runtime.settings.stats);
    }
}
