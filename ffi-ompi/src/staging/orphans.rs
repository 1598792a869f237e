//! The active requests that the program has freed. We keep them until they complete, since Open MPI uses their host
//! copies.
//!
//! Almost any call can show the program that such a receive has arrived, and many complete it outside `opal_progress`
//! or behind our turn in it. So its data is delivered from the request's own callback, before Open MPI goes on to the
//! next message. A sweep then frees the request and the host copy.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use putlane_platform::{Result, lock};

use super::library;
use super::operation::{SharedOperation, StagingContext};
use super::request_fields::OnCompletion;

#[derive(Clone)]
struct Orphan {
    request: usize,
    operation: SharedOperation,
}

/// A request is live for as long as it is in a list. Neither list is locked during a copy or a call of Open MPI's.
pub struct Orphans {
    /// The orphans that have results.
    receives: Mutex<Vec<Orphan>>,
    sends: Mutex<VecDeque<Orphan>>,
    count: AtomicUsize,
    on_completion: OnCompletion,
}

impl Orphans {
    /// `on_completion` must pass its request on to [`Self::deliver`].
    pub fn new(on_completion: OnCompletion) -> Self {
        Self {
            receives: Mutex::default(),
            sends: Mutex::default(),
            count: AtomicUsize::new(0),
            on_completion,
        }
    }

    /// Copies a receive's data to the GPU.
    ///
    /// # Safety
    /// Open MPI must be running this request's callback.
    pub unsafe fn deliver(&self, context: &StagingContext, request: usize) -> Result<()> {
        let found = lock(&self.receives).iter().find(|orphan| orphan.request == request).cloned();
        // SAFETY: Open MPI is running this request's callback, so the request is live.
        let outcome = unsafe { context.library.requests.outcome(request) };
        found.map_or(Ok(()), |orphan| lock(&orphan.operation).deliver(context, outcome))
    }

    /// Takes over a request.
    ///
    /// # Safety
    /// The request must be active, and nobody else's to use from now on.
    pub unsafe fn adopt(
        &self,
        context: &StagingContext,
        request: usize,
        operation: SharedOperation,
    ) -> Result<()> {
        self.count.fetch_add(1, Relaxed);
        if lock(&operation).awaits_results() {
            let mut receives = lock(&self.receives);
            receives.push(Orphan { request, operation });
            // SAFETY: no sweep can free the request while we hold the list, and the one that does takes the
            // callback back.
            unsafe { context.library.requests.call_on_completion(request, self.on_completion) };
            drop(receives);
            // Another thread may be completing it, and be past the callback. Progress waits for the transport's lock,
            // and the sweep that follows our call then finds the request complete.
            library::make_progress()?;
        } else {
            lock(&self.sends).push_back(Orphan { request, operation });
        }
        Ok(())
    }

    /// Forgets them all, once MPI has ended.
    pub fn clear(&self) {
        lock(&self.receives).clear();
        lock(&self.sends).clear();
        self.count.store(0, Relaxed);
    }

    /// Frees the requests that are complete, and hands their operations to `retire`.
    pub fn sweep(&self, context: &StagingContext, retire: impl Fn(SharedOperation)) -> Result<()> {
        if self.count.load(Relaxed) == 0 || library::is_finalized()? {
            return Ok(());
        }
        while let Some(orphan) = self.take_receive(context)?.or_else(|| self.take_send(context)) {
            self.count.fetch_sub(1, Relaxed);
            retire(orphan.operation);
            // SAFETY: the request is complete, and only this thread has taken it from its list.
            unsafe {
                context.library.requests.forget_callback(orphan.request, self.on_completion);
                library::free_request(orphan.request)?;
            }
        }
        Ok(())
    }

    /// Takes out a receive that is complete. If it missed its callback it is delivered first, while it is still in the
    /// list, so that another thread's sweep waits for the copy too.
    fn take_receive(&self, context: &StagingContext) -> Result<Option<Orphan>> {
        let requests = &context.library.requests;
        loop {
            // SAFETY: the list is locked, so its requests are live.
            let found = lock(&self.receives).iter().find_map(|orphan| unsafe {
                requests
                    .is_complete(orphan.request)
                    .then(|| (orphan.clone(), requests.outcome(orphan.request)))
            });
            let Some((Orphan { operation, .. }, outcome)) = found else { return Ok(None) };
            lock(&operation).deliver(context, outcome)?;
            let mut receives = lock(&self.receives);
            if let Some(index) =
                receives.iter().position(|other| SharedOperation::ptr_eq(&other.operation, &operation))
            {
                return Ok(Some(receives.swap_remove(index)));
            }
        }
    }

    /// Takes out the first send if it is complete, and else puts it last. Nobody waits for a send, so one look will do.
    fn take_send(&self, context: &StagingContext) -> Option<Orphan> {
        let mut sends = lock(&self.sends);
        // SAFETY: the list is locked, so its requests are live.
        if unsafe { context.library.requests.is_complete(sends.front()?.request) } {
            return sends.pop_front();
        }
        sends.rotate_left(1);
        None
    }
}
