//! The active requests that the program has freed. We keep them until they complete, since Open MPI uses their host
//! copies.
//!
//! Almost any call can show the program that such a receive has arrived, and many complete it outside `opal_progress`
//! or behind our turn in it. So its data is delivered from the request's own callback, before Open MPI goes on to the
//! next message. A sweep then frees the request and the host copy.

use core::ops::Deref;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use spin::mutex::SpinMutex;

use super::requests::CallOutcome;

#[derive(Clone)]
pub struct Orphan<T> {
    request: usize,
    operation: T,
}

/// A list that can grow, which the caller provides.
pub trait List<V>: Default + Deref<Target = [V]> {
    fn push(&mut self, value: V);
    fn swap_remove(&mut self, index: usize) -> V;
}

/// Open MPI and the host copies. It is shown only requests that have been adopted and not yet freed.
pub trait OrphanHost {
    /// A reference to an operation, which equals only its own clones.
    type Operation: Clone + PartialEq;
    type Error;

    /// Whether the operation has results that are still to be delivered.
    fn awaits_results(&self, operation: &Self::Operation) -> bool;
    /// Has [`Orphans::deliver`] called as the request completes. It is called under a lock.
    fn watch(&self, request: usize);
    /// How the request has ended, if it has. It is called under a lock, so it makes no progress.
    fn outcome(&self, request: usize) -> Option<CallOutcome>;
    fn make_progress(&self) -> Result<(), Self::Error>;
    /// Copies the results to the GPU unless that has been done, and waits for a thread that is doing it.
    fn deliver(&self, operation: &Self::Operation, outcome: CallOutcome) -> Result<(), Self::Error>;
    /// Frees a complete request, and ends its operation.
    fn free(&self, request: usize, operation: Self::Operation) -> Result<(), Self::Error>;
}

/// A request is live for as long as it is in a list. Neither list is locked during a copy or a call of Open MPI's.
#[derive(Default)]
pub struct Orphans<L> {
    /// The orphans that have results.
    receives: SpinMutex<L>,
    /// The others, and which of them is looked at next.
    sends: SpinMutex<(L, usize)>,
    count: AtomicUsize,
}

impl<L> Orphans<L> {
    pub fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }
}

impl<T: Clone + PartialEq, L: List<Orphan<T>> + Deref<Target = [Orphan<T>]>> Orphans<L> {
    /// Takes over an active request. A sweep must follow before the program learns of any later message.
    pub fn adopt<H: OrphanHost<Operation = T>>(
        &self,
        host: &H,
        request: usize,
        operation: T,
    ) -> Result<(), H::Error> {
        self.count.fetch_add(1, Relaxed);
        if !host.awaits_results(&operation) {
            self.sends.lock().0.push(Orphan { request, operation });
            return Ok(());
        }
        let mut receives = self.receives.lock();
        receives.push(Orphan { request, operation });
        // No sweep can free the request while the list is locked.
        host.watch(request);
        drop(receives);
        // Another thread may be completing it, and be past the callback. Progress waits for the transport's lock, and
        // the sweep then finds the request complete.
        host.make_progress()
    }

    /// Copies the data of a receive that Open MPI is completing to the GPU.
    pub fn deliver<H: OrphanHost<Operation = T>>(
        &self,
        host: &H,
        request: usize,
        outcome: CallOutcome,
    ) -> Result<(), H::Error> {
        let found = self.receives.lock().iter().find(|orphan| orphan.request == request).cloned();
        found.map_or(Ok(()), |orphan| host.deliver(&orphan.operation, outcome))
    }

    /// Frees the requests that are complete.
    pub fn sweep<H: OrphanHost<Operation = T>>(&self, host: &H) -> Result<(), H::Error> {
        while let Some(Orphan { request, operation }) =
            self.take_receive(host)?.or_else(|| self.take_send(host))
        {
            self.count.fetch_sub(1, Relaxed);
            host.free(request, operation)?;
        }
        Ok(())
    }

    /// Forgets them all, once MPI has ended.
    pub fn clear(&self) {
        self.count.store(0, Relaxed);
        // They are dropped after their locks.
        let _receives = core::mem::take(&mut *self.receives.lock());
        let _sends = core::mem::take(&mut *self.sends.lock());
    }

    /// Takes out a receive that is complete. If it missed its callback it is delivered first, while it is still in the
    /// list, so that another thread's sweep waits for the copy too.
    fn take_receive<H: OrphanHost<Operation = T>>(&self, host: &H) -> Result<Option<Orphan<T>>, H::Error> {
        loop {
            let ended = |orphan: &Orphan<T>| Some((host.outcome(orphan.request)?, orphan.operation.clone()));
            let Some((outcome, operation)) = self.receives.lock().iter().find_map(ended) else {
                return Ok(None);
            };
            host.deliver(&operation, outcome)?;
            let mut receives = self.receives.lock();
            if let Some(index) = receives.iter().position(|other| other.operation == operation) {
                return Ok(Some(receives.swap_remove(index)));
            }
        }
    }

    /// Takes out the next send if it is complete. Nobody waits for a send, so one look will do.
    fn take_send(&self, host: &impl OrphanHost) -> Option<Orphan<T>> {
        let (sends, next) = &mut *self.sends.lock();
        let index = next.checked_rem(sends.len())?;
        *next = index + 1;
        host.outcome(sends[index].request).map(|_| sends.swap_remove(index))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    impl<V> List<V> for Vec<V> {
        fn push(&mut self, value: V) {
            Vec::push(self, value);
        }
        fn swap_remove(&mut self, index: usize) -> V {
            Vec::swap_remove(self, index)
        }
    }

    /// Each operation has its request's number, and the odd ones are receives.
    #[derive(Default)]
    struct Host {
        complete: RefCell<Vec<usize>>,
        log: RefCell<Vec<(&'static str, usize)>>,
    }

    impl Host {
        fn note(&self, step: &'static str, request: usize) -> Result<(), ()> {
            self.log.borrow_mut().push((step, request));
            Ok(())
        }
    }

    impl OrphanHost for Host {
        type Operation = usize;
        type Error = ();

        fn awaits_results(&self, operation: &usize) -> bool {
            operation % 2 == 1
        }
        fn watch(&self, _: usize) {}
        fn outcome(&self, request: usize) -> Option<CallOutcome> {
            self.complete.borrow().contains(&request).then_some(CallOutcome::WHOLE)
        }
        fn make_progress(&self) -> Result<(), ()> {
            Ok(())
        }
        fn deliver(&self, &operation: &usize, _: CallOutcome) -> Result<(), ()> {
            self.note("deliver", operation)
        }
        fn free(&self, request: usize, _: usize) -> Result<(), ()> {
            self.note("free", request)
        }
    }

    fn adopted(requests: &[usize]) -> (Orphans<Vec<Orphan<usize>>>, Host) {
        let (orphans, host) = (Orphans::default(), Host::default());
        requests.iter().for_each(|&request| orphans.adopt(&host, request, request).unwrap());
        (orphans, host)
    }

    #[test]
    fn a_receive_is_delivered_by_its_callback_or_else_before_it_is_freed() {
        let (orphans, host) = adopted(&[1, 3]);
        orphans.deliver(&host, 1, CallOutcome::WHOLE).unwrap();
        host.complete.borrow_mut().push(3);
        orphans.sweep(&host).unwrap();
        assert_eq!(host.log.take(), [("deliver", 1), ("deliver", 3), ("free", 3)]);
        assert!(!orphans.is_empty());
    }

    #[test]
    fn a_send_that_never_ends_holds_up_no_other() {
        let (orphans, host) = adopted(&[2, 4, 6, 8]);
        host.complete.borrow_mut().extend([4, 6, 8]);
        (0..4).for_each(|_| orphans.sweep(&host).unwrap());
        let mut log = host.log.take();
        log.sort();
        assert_eq!(log, [("free", 4), ("free", 6), ("free", 8)]);
    }
}
