//! What the core's orphans need of Open MPI and of the host copies.

use std::ffi::c_int;
use std::ops::Deref;

use putlane_core::ompi::orphans::{List, Orphan, OrphanHost};
use putlane_core::ompi::requests::CallOutcome;
use putlane_platform::{Error, Result, lock};

use super::operation::{SharedOperation, StagingContext};
use crate::library;

type Entry = Orphan<SharedOperation>;

#[derive(Default)]
pub struct OrphanList(Vec<Entry>);

impl Deref for OrphanList {
    type Target = [Entry];

    fn deref(&self) -> &[Entry] {
        &self.0
    }
}

impl List<Entry> for OrphanList {
    fn push(&mut self, orphan: Entry) {
        self.0.push(orphan);
    }

    fn swap_remove(&mut self, index: usize) -> Entry {
        self.0.swap_remove(index)
    }
}

pub struct Adopter<'a, F> {
    context: &'a StagingContext,
    on_completion: unsafe extern "C" fn(usize) -> c_int,
    retire: F,
}

impl<'a, F> Adopter<'a, F> {
    /// `on_completion` must have the orphans deliver its request, and `retire` ends an operation.
    ///
    /// # Safety
    /// It must be shown only requests that are live, and nobody else's to use.
    pub unsafe fn new(
        context: &'a StagingContext,
        on_completion: unsafe extern "C" fn(usize) -> c_int,
        retire: F,
    ) -> Self {
        Self { context, on_completion, retire }
    }
}

impl<F: Fn(SharedOperation)> OrphanHost for Adopter<'_, F> {
    type Operation = SharedOperation;
    type Error = Error;

    fn awaits_results(&self, operation: &SharedOperation) -> bool {
        lock(operation).awaits_results()
    }

    fn watch(&self, request: usize) {
        // SAFETY: `new` was promised a live request, and `free` takes the callback back.
        unsafe { self.context.library.requests.call_on_completion(request, self.on_completion) };
    }

    fn outcome(&self, request: usize) -> Option<CallOutcome> {
        let requests = &self.context.library.requests;
        // SAFETY: `new` was promised a live request, and its outcome is read only once it is complete.
        unsafe { requests.is_complete(request).then(|| requests.outcome(request)) }
    }

    fn make_progress(&self) -> Result<()> {
        library::make_progress()
    }

    fn deliver(&self, operation: &SharedOperation, outcome: CallOutcome) -> Result<()> {
        lock(operation).deliver(self.context, outcome)
    }

    fn free(&self, request: usize, operation: SharedOperation) -> Result<()> {
        (self.retire)(operation);
        // SAFETY: the request is complete, and `new` was promised that it is ours.
        unsafe {
            self.context.library.requests.forget_callback(request, self.on_completion);
            library::free_request(request)
        }
    }
}
