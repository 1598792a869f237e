//! The calls of a queued group.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::time::Duration;

use putlane_core::Error as CoreError;
use putlane_core::group::Contact;
use putlane_core::group::rma::Need;
use putlane_core::group::rma::queues::RequestKey;
use putlane_core::memory::region::Span;
use putlane_platform::cuda::finish_unmaps;
use putlane_platform::os::wait::Waiter;
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, ErrorKind, Result};

use super::executor::{Movement, PutSource, WindowKey, Work, WorkQueues};
use super::operation::{QueuedOperation, addition_to};
use super::window::QueuedWindow;
use crate::group::candidate::{Candidate, check_rank, connect_to_self};
use crate::group::leaving::LEAVING_LIMIT;
use crate::group::member::Member;
use crate::group::state::MemberState;
use crate::runtime::stats::Tally;

/// How long a deregistration waits for a member that may be copying. One that takes longer has been stopped, and hears
/// of the revocation before it starts another copy.
const DRAIN_LIMIT: Duration = Duration::from_millis(250);
/// Room for more requests than this is made only when they come.
const MOST_RESERVED: usize = 1 << 16;
const STALE_WINDOW: CoreError = CoreError::Stale("memory handle");

/// One member of a queued group. Any thread may call it, and it leaves when it is dropped.
pub struct QueuedGroup {
    member: Arc<Member<WorkQueues>>,
    /// It is locked before the member's state.
    windows: RwLock<GrowingTable<WindowKey, Arc<QueuedWindow>>>,
    /// Once it is set, a window is made ready as it is registered.
    expects_operations: AtomicBool,
    /// Set once the windows from before that are ready too.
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
        let mut joined = candidate.join(rank, contacts, timeout, is_cancelled)?;
        joined.pairs.push(connect_to_self(&joined.runtime, rank, timeout)?);
        let tallies = (0..contacts.len()).map(|other| Tally::between(&joined.runtime.stats, rank, other));
        let queues = WorkQueues::new(tallies.collect());
        let (windows, expects_operations, has_caught_up) = Default::default();
        Ok(Self { member: Member::start(joined, queues)?, windows, expects_operations, has_caught_up })
    }

    /// Makes room for so many open operations to each rank.
    pub fn reserve(&self, operations: usize) -> Result<()> {
        let room = operations.saturating_mul(self.member.ranks()).min(MOST_RESERVED);
        let mut state = self.member.state();
        Ok(state.front.queues.reserve(room).and_then(|()| state.relay.links.local.buffers.reserve(room))?)
    }

    /// Registers a window, together with all other members. Their parts may have any size and kind.
    ///
    /// # Safety
    /// The memory must stay valid for every operation on it, until it is deregistered or this member has left.
    pub unsafe fn register(&self, span: Span) -> Result<WindowKey> {
        // SAFETY: the caller keeps the memory until `deregister` has revoked our part, or the member has left.
        let window = Arc::new(unsafe { QueuedWindow::register(&self.member, span) }?);
        let inserted = self.windows.write().unwrap_or_else(PoisonError::into_inner).insert(window.clone());
        let key = inserted.map_err(|_| CoreError::Full("table of windows"))?;
        // Either we see the flag, or the thread that sets it sees the window.
        if self.expects_operations.load(SeqCst) {
            window.parts()?;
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
            windows.iter().for_each(|window| _ = window.parts());
        });
    }

    /// Ends our part of a window, without the others' help. The group fails if our operations on it do not end soon.
    pub fn deregister(&self, key: WindowKey) -> Result<()> {
        let removed = self.windows.write().unwrap_or_else(PoisonError::into_inner).remove(key);
        let window = removed.ok_or(STALE_WINDOW)?;
        let is_unused = |MemberState { front, relay, .. }: &mut MemberState<WorkQueues>| {
            let mut users =
                front.queues.all().filter(|(work, _)| work.windows.is_some_and(|used| used.contains(&key)));
            let is_unused = users.all(|(work, receipt)| {
                receipt.is_some_and(|receipt| relay.protocol.is_over(work.rank, receipt) == Ok(true))
            });
            Ok(is_unused.then_some(()))
        };
        if matches!(self.member.wait(&mut Waiter::new(LEAVING_LIMIT), is_unused), Ok(None)) {
            let reason = "a window was deregistered while an operation was using it";
            self.member.fail(Error::new(ErrorKind::Usage, reason));
        }
        window.ours.revoke();
        let is_drained =
            |state: &mut MemberState<_>| Ok(state.relay.protocol.has_all_replies().then_some(()));
        // A failure stays with the group, and the window has ended either way.
        let _ = self.member.wait(&mut Waiter::new(DRAIN_LIMIT), is_drained);
        Ok(())
    }

    /// Takes an operation, and returns its request. A refused one has written nothing. Unless operations have been
    /// [expected](Self::expect_operations), the first one is slow.
    pub fn submit(&self, operation: &QueuedOperation) -> Result<RequestKey> {
        self.expect_operations();
        let windows = self.windows.read().unwrap_or_else(PoisonError::into_inner);
        let (rank, find) = (operation.rank, |key| windows.get(key).ok_or(STALE_WINDOW));
        check_rank(rank, self.member.ranks())?;
        let target_in = |key| -> Result<_> { Ok(&find(key)?.parts()?[rank]) };
        let mut work = Work { rank, movement: Movement::None, addition: None, windows: None };
        if let Some((word, value)) = operation.addition {
            work.addition = Some(addition_to(target_in(word.window)?, word.offset, value)?);
        }
        let [local, remote] = [operation.local.window, operation.remote.window];
        let ends =
            if operation.len > 0 { Some((&find(local)?.ours.region, target_in(remote)?)) } else { None };
        let mut state = self.member.state();
        state.failure()?;
        if let Some((ours, target)) = ends {
            state.relay.protocol.require(rank)?;
            work.movement = operation.choose_movement(ours, target, &state.front.streams)?;
            let is_read = matches!(work.movement, Movement::Put { source: PutSource::Value(_), .. });
            work.windows = (!is_read).then_some([local, remote]);
        }
        let request = state.front.queues.submit(rank, operation.queue, work)?;
        if state.front.rounds.after_submission() {
            self.member.drive_as_poller(&mut state);
        } else {
            // The thread starts it if the caller does not come back.
            state.relay.need = Need::Now;
            self.member.rouse(&mut state);
        }
        Ok(request)
    }

    /// Makes progress, and says whether an operation is over: a put's source is free, or a get's data has come. That
    /// ends its request.
    pub fn test(&self, request: RequestKey) -> Result<bool> {
        let Some(mut state) = self.member.state_if_free() else { return Ok(false) };
        if state.end_request(request)? {
            return Ok(true);
        }
        if state.front.rounds.after_test() {
            self.member.drive_as_poller(&mut state);
        }
        state.failure().map(|()| false)
    }

    /// Makes progress, in place of the group's thread.
    pub fn poll(&self) -> Result<()> {
        let Some(mut state) = self.member.state_if_free() else { return Ok(()) };
        if state.front.rounds.after_round() {
            self.member.drive_as_poller(&mut state);
        }
        state.failure()
    }

    /// The error that ended the group, if one has.
    pub fn status(&self) -> Result<()> {
        self.member.status()
    }

    /// Leaves now. The others carry on, unless our last operations cannot end.
    pub fn leave(&self) {
        self.member.say_farewell_after(|waiter| {
            let dequeued =
                self.member.wait(waiter, |state| Ok((!state.front.queues.is_busy()).then_some(())))?;
            Ok(dequeued.is_some() && self.member.flush_relay(waiter)?)
        });
        self.desert();
    }

    /// Leaves now, and ends the group for the others.
    pub fn desert(&self) {
        self.member.close();
        finish_unmaps();
    }
}

impl Drop for QueuedGroup {
    fn drop(&mut self) {
        self.leave();
    }
}

impl MemberState<WorkQueues> {
    /// Ends a request if its operation is over, and says whether it was.
    fn end_request(&mut self, request: RequestKey) -> Result<bool> {
        let (work, receipt) = self.front.queues.look(request)?;
        let is_over = receipt.map_or(Ok(false), |receipt| self.relay.protocol.is_over(work.rank, receipt))?;
        if is_over {
            self.front.queues.forget(request);
            self.front.rounds.note_ended();
        }
        Ok(is_over)
    }
}
