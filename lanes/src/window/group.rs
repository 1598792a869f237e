//! A group's life: joining, progress, failure and leaving.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use putlane_core::window::{Card, Parcel};

use super::gpu::{self, Gpu};
use super::invalid;
use super::member::Member;
use super::pace::{ALERT, BLINK, Pace};
use super::state::State;
use super::wires::Wires;
use crate::cuda::{Allocation, Context};
use crate::host::Jobs;
use crate::mesh::joining::Joining;
use crate::{Error, ErrorKind, Result, Runtime, boundary, lock};
use putlane_platform::os::random;

/// Each member holds two connections to every other.
const MAX_RANKS: usize = 1024;
/// How long a member that leaves waits for its last puts, and for a member that has stopped reading.
const LEAVING_LIMIT: Duration = Duration::from_secs(1);
/// The thread's sleeps: while a caller makes progress, while a put may be relayed to us, and otherwise.
const STAND_BY: Duration = Duration::from_micros(200);
const DOZE: Duration = Duration::from_millis(1);
const SLUMBER: Duration = Duration::from_millis(10);

/// One member of a group. Any thread may call it, and it must be [closed](Self::close).
pub struct Group {
    /// This member's rank.
    pub rank: usize,
    /// What each member's exported handles call it, by rank.
    pub(super) ids: Vec<u64>,
    /// The limit of the waits that take none of their own.
    pub(super) timeout: Duration,
    state: Mutex<State>,
    has_failed: AtomicBool,
    pub(super) gpu: OnceLock<Gpu>,
    /// Held through each collective call. It counts the windows.
    pub(super) collective: Mutex<u64>,
    /// For long copies that the pool's threads share.
    pub(super) jobs: Mutex<Jobs>,
    thread: Mutex<Option<JoinHandle<()>>>,
    stops: AtomicBool,
    pub(super) runtime: Arc<Runtime>,
}

impl Group {
    /// Joins the other members. `allgather` is called once, with this member's bytes and room for everyone's, even
    /// if this member cannot start, so that all fail together.
    pub fn join(
        runtime: Result<Arc<Runtime>>,
        (rank, ranks): (usize, usize),
        timeout: Duration,
        allgather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
    ) -> Result<Arc<Self>> {
        if rank >= ranks || ranks > MAX_RANKS {
            return Err(invalid(format_args!(
                "there is no rank {rank} of {ranks}; a group has 1 to {MAX_RANKS}"
            )));
        }
        let start = runtime.and_then(|runtime| {
            let mut joining = Joining::new(&runtime, rank)?;
            joining.expect(ranks);
            Ok((joining, random()?, runtime))
        });
        let (invitation, id) = start
            .as_ref()
            .map_or((None, 0), |(joining, id, _)| (Some(joining.invitation()), u64::from_ne_bytes(*id)));
        let mut all = vec![0; ranks * Card::BYTES];
        allgather(&Card { rank: rank as u64, ranks: ranks as u64, id, invitation }.encode(), &mut all)?;
        let (joining, _, runtime) = start?;
        let read = |(rank, bytes)| {
            let card = Card::decode(bytes, rank, ranks).map_err(|error| Error::new(ErrorKind::Usage, error));
            let card = card.map_err(|error| error.during(format_args!("rank {rank}")))?;
            let unable = || Error::new(ErrorKind::Remote, format_args!("rank {rank} could not start"));
            Ok((card.id, card.invitation.ok_or_else(unable)?))
        };
        let (ids, invitations): (Vec<_>, Vec<_>) =
            all.chunks(Card::BYTES).enumerate().map(read).collect::<Result<_>>()?;
        let state = Mutex::new(State::new(id, connect(joining, &invitations, timeout)?));
        let (has_failed, gpu, collective, jobs, thread, stops) = Default::default();
        let group = Arc::new(Self {
            rank,
            ids,
            timeout,
            state,
            has_failed,
            gpu,
            collective,
            jobs,
            thread,
            stops,
            runtime,
        });
        // Without the barrier, a member that left at once would look dead to one that is still connecting.
        group.barrier().and_then(|()| group.start_thread()).map_err(|error| group.fail(error))?;
        Ok(group)
    }

    /// How many members there are.
    pub fn ranks(&self) -> usize {
        self.ids.len()
    }

    /// The error that ended the group, if one has.
    #[inline]
    pub fn status(&self) -> Result<()> {
        if self.has_failed.load(Acquire) { self.state().failure() } else { Ok(()) }
    }

    /// Ends the group and tells the others why. Every wait ends, on streams too, and nothing is relayed afterwards.
    pub fn fail(&self, error: Error) -> Error {
        self.fail_locked(&mut self.state(), error)
    }

    /// Ends the group if the error is the GPU's, since the others would wait for what it was to do.
    pub(super) fn fail_on_gpu(&self, error: Error) -> Error {
        if error.kind == ErrorKind::Cuda { self.fail(error) } else { error }
    }

    /// Waits until every put that was started before has landed. Puts on a stream count once it has passed them.
    pub fn flush(&self, limit: Duration) -> Result<bool> {
        let (mut pace, mut state) = (Pace::new(limit), self.state());
        state.members.iter_mut().flatten().for_each(|member| _ = member.outbox.mark());
        drop(state);
        // Marking again as each member's turn comes saves a list of marks, and asks nothing new.
        let (mut rank, mut mark) = (0, None);
        let relayed = self.wait(&mut pace, false, |state| {
            state.failure()?;
            while let Some(member) = state.members.get_mut(rank) {
                if let Some(Member { outbox, .. }) = member {
                    let wanted = *mark.get_or_insert_with(|| outbox.mark());
                    if !outbox.has_landed(wanted) {
                        return Ok(None);
                    }
                }
                (rank, mark) = (rank + 1, None);
            }
            Ok(Some(()))
        })?;
        Ok(self.await_gpu(&mut pace)? && relayed.is_some())
    }

    /// Leaves the group without the others' help. They carry on, unless `aborts` or our last puts cannot land.
    pub fn close(&self, aborts: bool) {
        let is_orderly = !aborts && matches!(self.flush(LEAVING_LIMIT), Ok(true));
        self.stop_thread();
        let mut state = self.state();
        if is_orderly {
            say_farewell(&state);
        }
        let reason = format!("rank {} destroyed the group while it was in use", self.rank);
        self.fail_locked(&mut state, Error::new(ErrorKind::Usage, reason));
        drop(state);
        self.settle_gpu();
    }

    /// Ends the progress thread. Calls still make progress while they wait.
    pub fn stop_thread(&self) {
        self.stops.store(true, Relaxed);
        let handle = lock(&self.thread).take();
        if let Some(handle) = handle {
            handle.thread().unpark();
            let _ = handle.join();
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|poisoned| {
            let mut state = poisoned.into_inner();
            self.fail_locked(
                &mut state,
                Error::new(ErrorKind::Internal, "an earlier call hit an internal error"),
            );
            state
        })
    }

    /// Makes progress until `check` has a value. A failure of the group ends the wait only if it has none.
    pub(super) fn wait<T>(
        &self,
        pace: &mut Pace,
        awaits_parcel: bool,
        mut check: impl FnMut(&mut State) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        loop {
            let mut state = self.state();
            let has_moved = self.drive(&mut state, None, awaits_parcel);
            if let Some(value) = check(&mut state)? {
                return Ok(Some(value));
            }
            state.failure()?;
            state.is_driven |= !pace.left().is_zero();
            drop(state);
            if !pace.pause(has_moved) {
                return Ok(None);
            }
        }
    }

    /// One step of a caller's progress, with one member or with all. True if anything moved.
    pub(super) fn drive(&self, state: &mut State, rank: Option<usize>, awaits_parcel: bool) -> bool {
        let words = self.gpu.get().map(Gpu::words);
        let moved = match rank {
            Some(rank) => state.progress_with(rank, words, awaits_parcel),
            None => state.progress(words, awaits_parcel),
        };
        self.rouse(state);
        moved.map_err(|error| self.fail_locked(state, error)).unwrap_or(false)
    }

    /// Wakes the thread, if there is work that the caller may leave behind.
    pub(super) fn rouse(&self, state: &mut State) {
        if state.is_dozing && state.is_busy() {
            state.is_dozing = false;
            lock(&self.thread).iter().for_each(|handle| handle.thread().unpark());
        }
    }

    /// Prepares the group for GPU memory like this.
    pub(super) fn start_gpu(&self, allocation: &Allocation) -> Result<()> {
        let context = &self.gpu_in(|| gpu::context_of(allocation))?.context;
        if context.device != allocation.device || ![0, context.raw as usize].contains(&allocation.context) {
            return Err(invalid("a rank's GPU memory in one group must belong to one GPU and one context"));
        }
        Ok(())
    }

    /// The group's GPU, which is started in this context if there is none yet.
    pub(super) fn gpu_in(&self, context: impl FnOnce() -> Result<Arc<Context>>) -> Result<&Gpu> {
        if let Some(gpu) = self.gpu.get() {
            return gpu.check_context().map(|()| gpu);
        }
        let mut started = Some(Gpu::new(context()?)?);
        let mut state = self.state();
        state.gates.make_room();
        // Under the lock, so that a failure cannot miss it. If another thread was first, ours is dropped unlocked.
        if self.gpu.get().is_none() {
            started.take().map(|gpu| self.gpu.set(gpu));
        }
        state.failure()?;
        self.gpu.get().ok_or_else(|| Error::new(ErrorKind::Internal, "the GPU was not started"))
    }

    /// Waits for the GPU work that may touch memory which is about to go.
    pub(super) fn settle_gpu(&self) {
        let Some(gpu) = self.gpu.get() else { return };
        if self.status().is_ok() && matches!(self.await_gpu(&mut Pace::new(self.timeout)), Ok(false)) {
            self.fail(Error::new(ErrorKind::Cuda, "the GPU did not finish our puts in the group's time"));
        }
        if self.status().is_err() {
            gpu.drain();
        }
    }

    fn await_gpu(&self, pace: &mut Pace) -> Result<bool> {
        while !self.gpu.get().map_or(Ok(true), Gpu::is_idle).map_err(|error| self.fail(error))? {
            if !pace.pause(false) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn fail_locked(&self, state: &mut State, mut error: Error) -> Error {
        // A bad argument is one that changed nothing.
        if error.kind == ErrorKind::Argument {
            error.kind = ErrorKind::Usage;
        }
        let error = state.failure.get_or_insert(error).clone();
        self.has_failed.store(true, Release);
        state.members.iter_mut().filter_map(Option::take).for_each(|member| member.wires.abort(&error));
        self.gpu.get().into_iter().for_each(Gpu::release_streams);
        error
    }

    fn start_thread(self: &Arc<Self>) -> Result<()> {
        let group = self.clone();
        let run = move || {
            if boundary::guard("progress", || group.make_progress()).is_err() {
                group.fail(Error::new(ErrorKind::Internal, "the progress thread hit an internal error"));
            }
        };
        let handle = thread::Builder::new().name("putlane-group".into()).spawn(run);
        *lock(&self.thread) = Some(handle.map_err(|cause| Error::system("starting a thread", cause))?);
        Ok(())
    }

    fn make_progress(&self) -> Result<()> {
        let (mut last_move, mut was_busy) = (Instant::now(), false);
        while !self.stops.load(Relaxed) && !self.has_failed.load(Relaxed) {
            let mut state = self.state();
            let stands_by = std::mem::take(&mut state.is_driven);
            let moved =
                if stands_by { Ok(false) } else { state.progress(self.gpu.get().map(Gpu::words), false) };
            let has_moved = moved.map_err(|error| self.fail_locked(&mut state, error)).unwrap_or(false);
            let is_busy = state.is_busy();
            if has_moved || (is_busy && !was_busy) {
                last_move = Instant::now();
            }
            was_busy = is_busy;
            let sleep = match last_move.elapsed() {
                _ if stands_by => STAND_BY,
                idle if idle < ALERT && (is_busy || state.expects_puts()) => Duration::ZERO,
                idle if is_busy => (idle / 1024).clamp(BLINK, DOZE),
                idle => (idle / 16).clamp(BLINK, if state.expects_puts() { DOZE } else { SLUMBER }),
            };
            state.is_dozing = sleep > STAND_BY;
            drop(state);
            if sleep.is_zero() { thread::yield_now() } else { thread::park_timeout(sleep) }
        }
        Ok(())
    }
}

/// Waits until each farewell has left, along with all that is queued before it. Closing would drop them, and the
/// others would take us for dead.
fn say_farewell(state: &State) {
    for member in state.members.iter().flatten() {
        let _ = member.wires.tell(Parcel::Farewell(member.inbox.landed()), None);
    }
    let (mut waiting, mut pace) = (state.flush_parcels(), Pace::new(LEAVING_LIMIT));
    while waiting > 0 && pace.pause(false) {
        let before = std::mem::replace(&mut waiting, state.flush_parcels());
        if waiting < before {
            pace = Pace::new(LEAVING_LIMIT);
        }
    }
}

/// The other members, by rank.
fn connect(
    mut joining: Joining,
    invitations: &[putlane_core::greeting::Invitation],
    timeout: Duration,
) -> Result<Vec<Option<Member>>> {
    let mut members: Vec<_> = invitations.iter().map(|_| None).collect();
    let mut pace = Pace::new(timeout);
    joining.dial(invitations)?;
    loop {
        if let Some(peers) = joining.poll()? {
            for peer in peers {
                let rank = peer.rank;
                members[rank] = Some(Member::new(Wires::new(peer.into_connections())?));
            }
            return Ok(members);
        }
        if !pace.pause(false) {
            return Err(Error::new(
                ErrorKind::Remote,
                format_args!("not every rank connected within {timeout:?}"),
            ));
        }
    }
}
