//! A group for a caller that can neither wait nor try again, and whose kernels wait for our copies.
//!
//! Each operation is taken at once, and has a request to test. Our own CUDA context makes the copies, and the target
//! makes every addition. Windows and requests are keys, so that stale ones are refused.
//!
//! That context is made when the caller announces operations, or else at the first one that this member makes or lands.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::time::Duration;

use putlane_core::Error as CoreError;
use putlane_core::base::table::Key;
use putlane_core::group::Contact;
use putlane_core::memory::region::Span;
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, ErrorKind, Result};

use super::carrier::{Way, Work};
use super::life::{Candidate, LEAVING_LIMIT, check_rank};
use super::member::{Group, Mode};
use super::operation::{Operation, addition_to};
use super::queued_window::QueuedWindow;
use super::state::State;
use putlane_platform::os::wait::Waiter;

/// How long a deregistration waits for a member that may be copying. One that takes longer has been stopped, and hears
/// of the revocation before it starts another copy.
const DRAIN_LIMIT: Duration = Duration::from_millis(250);
/// Room for more requests than this is made only when they come.
const MOST_RESERVED: usize = 1 << 16;
const STALE_WINDOW: CoreError = CoreError::Stale("memory handle");

/// One member. Any thread may call it, and it leaves when it is dropped.
pub struct QueuedGroup {
    group: Arc<Group>,
    /// It is locked before the group's state.
    windows: RwLock<GrowingTable<Key, Arc<QueuedWindow>>>,
    /// From then on, a window is made ready as it is registered.
    expects_operations: AtomicBool,
    /// Set once the windows from before then are ready too.
    has_caught_up: OnceLock<()>,
}

impl QueuedGroup {
    /// Joins the members with these contacts, as `rank`. It gives up once `is_cancelled`.
    pub fn join(
        candidate: Candidate,
        rank: usize,
        contacts: &[Contact],
        timeout: Duration,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Self> {
        check_rank(rank, contacts.len())?;
        if contacts[rank] != candidate.contact() {
            return Err(Error::argument(format_args!("the handle of rank {rank} is not this listener's")));
        }
        let group = candidate.join((rank, contacts), Mode::Queues, timeout, is_cancelled)?;
        Ok(Self {
            group,
            windows: RwLock::default(),
            expects_operations: AtomicBool::new(false),
            has_caught_up: OnceLock::new(),
        })
    }

    /// Makes room for so many open operations to each rank.
    pub fn reserve(&self, operations: usize) -> Result<()> {
        let room = operations.saturating_mul(self.group.ranks()).min(MOST_RESERVED);
        let mut state = self.group.state();
        Ok(state.queues.reserve(room).and_then(|()| state.links.local.loans.reserve(room))?)
    }

    /// Registers a window, together with all other members. Their parts may have any size and kind.
    ///
    /// # Safety
    /// The memory must stay valid for every operation on it, until it is deregistered or this member has left.
    pub unsafe fn register(&self, span: Span) -> Result<Key> {
        // SAFETY: the caller's promise.
        let window = Arc::new(unsafe { QueuedWindow::register(&self.group, span) }?);
        let inserted = self.windows.write().unwrap_or_else(PoisonError::into_inner).insert(window.clone());
        let key = inserted.map_err(|_| CoreError::Full("table of windows"))?;
        // Either we see the flag, or the thread that sets it sees the window.
        if self.expects_operations.load(SeqCst) {
            window.targets()?;
        }
        Ok(key)
    }

    /// Makes what operations need, for all windows now and to come. That may be a CUDA context, which may in turn wait
    /// for a program that is in a call such as `cudaFree`. So call this before anything can wait for an operation.
    #[inline]
    pub fn expect_operations(&self) {
        self.has_caught_up.get_or_init(|| {
            self.expects_operations.store(true, SeqCst);
            let table = self.windows.read().unwrap_or_else(PoisonError::into_inner);
            let windows = Vec::from_iter(table.iter().map(|(_, window)| window.clone()));
            drop(table);
            // A failure stays with the group.
            windows.iter().for_each(|window| _ = window.targets());
        });
    }

    /// Ends our part of a window, without the others' help. The group fails if our operations on it do not end soon.
    pub fn deregister(&self, key: Key) -> Result<()> {
        let removed = self.windows.write().unwrap_or_else(PoisonError::into_inner).remove(key);
        let window = removed.ok_or(STALE_WINDOW)?;
        let is_unused = |State { queues, protocol, .. }: &mut State| {
            let mut users =
                queues.all().filter(|(work, _)| work.windows.is_some_and(|used| used.contains(&key)));
            let is_unused = users.all(|(work, receipt)| {
                receipt.is_some_and(|receipt| protocol.is_over(work.rank, receipt) == Ok(true))
            });
            Ok(is_unused.then_some(()))
        };
        if matches!(self.group.wait(&mut Waiter::new(LEAVING_LIMIT), is_unused), Ok(None)) {
            self.group.fail(Error::new(
                ErrorKind::Usage,
                "a window was deregistered while an operation was using it",
            ));
        }
        window.map.revoke();
        let is_drained = |state: &mut State| Ok(state.protocol.has_all_replies().then_some(()));
        // A failure stays with the group, and the window has ended either way.
        let _ = self.group.wait(&mut Waiter::new(DRAIN_LIMIT), is_drained);
        Ok(())
    }

    /// Takes an operation, and returns its request. A refused one has written nothing. Unless operations have been
    /// [expected](Self::expect_operations), the first one is slow.
    pub fn submit(&self, operation: &Operation) -> Result<Key> {
        self.expect_operations();
        let windows = self.windows.read().unwrap_or_else(PoisonError::into_inner);
        let (rank, find) = (operation.rank, |key| windows.get(key).ok_or(STALE_WINDOW));
        check_rank(rank, self.group.ranks())?;
        let target_in = |key| -> Result<_> { Ok(&find(key)?.targets()?[rank]) };
        let mut work = Work { rank, way: Way::None, addition: None, windows: None };
        if let Some((word, value)) = operation.addition {
            work.addition = Some(addition_to(target_in(word.window)?, word.offset, value)?);
        }
        let [local, remote] = [operation.local.window, operation.remote.window];
        let ends =
            if operation.len > 0 { Some((&find(local)?.map.region, target_in(remote)?)) } else { None };
        let mut state = self.group.state();
        state.failure()?;
        if let Some((ours, target)) = ends {
            state.protocol.require(rank)?;
            work.way = operation.choose_way(ours, target, &state.links.streams)?;
            work.windows = (!matches!(work.way, Way::Value(..))).then_some([local, remote]);
        }
        let request = state.queues.submit(rank, operation.queue, work)?;
        self.group.drive_as_poller(&mut state);
        Ok(request)
    }

    /// Makes progress, and says whether an operation is over: a put's source is free, or a get's data has come. That
    /// ends its request.
    pub fn test(&self, request: Key) -> Result<bool> {
        let Some(mut state) = self.group.state_if_free() else { return Ok(false) };
        if !state.end_request(request)? {
            self.group.drive_as_poller(&mut state);
            state.failure()?;
            return state.end_request(request);
        }
        Ok(true)
    }

    /// Makes progress, in place of the group's thread.
    pub fn poll(&self) -> Result<()> {
        let Some(mut state) = self.group.state_if_free() else { return Ok(()) };
        self.group.drive_as_poller(&mut state);
        state.failure()
    }

    /// The error that ended the group, if one has.
    pub fn status(&self) -> Result<()> {
        self.group.status()
    }

    /// Leaves now. The others carry on, unless our last operations cannot end.
    pub fn leave(&self) {
        self.group.leave();
    }

    /// Leaves now, and ends the group for the others.
    pub fn desert(&self) {
        self.group.desert();
    }
}

impl Drop for QueuedGroup {
    fn drop(&mut self) {
        self.leave();
    }
}

impl State {
    /// True if the request's operation was over.
    fn end_request(&mut self, request: Key) -> Result<bool> {
        let (work, receipt) = self.queues.look(request)?;
        let is_over = receipt.map_or(Ok(false), |receipt| self.protocol.is_over(work.rank, receipt))?;
        if is_over {
            self.queues.forget(request);
        }
        Ok(is_over)
    }
}
