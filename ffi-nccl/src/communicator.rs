//! What we know of each communicator that NCCL has made while we watched.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError, RwLock, mpsc};
use std::time::Duration;

use nccl_sys::{IN_PROGRESS, REMOTE_ERROR, SUCCESS, Status};
use putlane_core::collective::Call;
use putlane_platform::cuda::ordered::Stream;
use putlane_platform::{Result, lock, log, os};

use crate::nccl::{Comm, Config, real};
use crate::team::Team;

/// Between two looks at something that another thread does.
pub const POLL_PERIOD: Duration = Duration::from_micros(200);
/// Freeing that takes longer waits for other work on the GPU, which may wait for this thread's next call.
const FREEING_LIMIT: Duration = Duration::from_secs(1);

static ALL: RwLock<BTreeMap<usize, Arc<Communicator>>> = RwLock::new(BTreeMap::new());

pub fn find(comm: Comm) -> Option<Arc<Communicator>> {
    ALL.read().unwrap_or_else(PoisonError::into_inner).get(&comm.addr()).cloned()
}

/// One call of a turn.
#[derive(Clone, Copy)]
pub struct Step {
    /// `None` if an earlier step of the turn has the same.
    pub stream: Option<Stream>,
    /// `None` if NCCL runs it.
    pub call: Option<Call>,
}

/// A turn that has begun, and ends once NCCL has launched its own part from a thread of its own.
#[derive(Default)]
struct PendingTurn {
    steps: Vec<Step>,
    launch_on: usize,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for PendingTurn {}

pub struct Communicator {
    /// The same on all its ranks, and on no others.
    pub key: u64,
    pub config: Config,
    /// How often it has been split, which all its ranks do together.
    pub splits: AtomicU64,
    /// NCCL's handle, or 0 while there is none that our threads may use.
    handle: Mutex<usize>,
    /// Set once the ranks have decided.
    team: OnceLock<Option<Team>>,
    /// Set once NCCL is to refuse or run every further call.
    is_closed: AtomicBool,
    /// Set once no kernel of ours may wait any more, not even one of a team that has yet to form.
    is_released: Mutex<bool>,
    has_pending_turn: AtomicBool,
    pending_turn: Mutex<PendingTurn>,
    said_stuck: Once,
}

impl Communicator {
    pub fn new(key: u64, config: Config) -> Arc<Self> {
        let (splits, handle, team, is_closed, is_released, has_pending_turn, pending_turn) =
            Default::default();
        let said_stuck = Once::new();
        Arc::new(Self {
            key,
            config,
            splits,
            handle,
            team,
            is_closed,
            is_released,
            has_pending_turn,
            pending_turn,
            said_stuck,
        })
    }

    /// Makes it known under NCCL's handle.
    pub fn enlist(self: &Arc<Self>, comm: Comm) {
        *lock(&self.handle) = comm as usize;
        let replaced = ALL.write().unwrap_or_else(PoisonError::into_inner).insert(comm.addr(), self.clone());
        drop(replaced);
    }

    /// Undoes that, before NCCL frees the handle.
    pub fn delist(&self) {
        let handle = std::mem::take(&mut *lock(&self.handle));
        let removed = ALL.write().unwrap_or_else(PoisonError::into_inner).remove(&handle);
        drop(removed);
    }

    /// Asks NCCL something, unless the program has ended the communicator. One thread asks at a time, since NCCL frees a
    /// non-blocking call's job for whoever finds it finished, and would do so twice.
    pub fn ask<T>(&self, question: impl FnOnce(Comm) -> T) -> Option<T> {
        let handle = lock(&self.handle);
        (*handle != 0).then(|| question(*handle as Comm))
    }

    /// NCCL's own word on it. `None` if the program has ended it.
    pub fn nccl_state(&self) -> Option<Status> {
        let mut state = SUCCESS;
        // SAFETY: every release has it, the handle lives while it is asked about, and the output is a live local.
        let status = self.ask(|comm| unsafe { real!(ncclCommGetAsyncError(comm, &raw mut state)) })?;
        Some(if status == SUCCESS { state } else { status })
    }

    /// The same, once NCCL's work on it is over.
    pub fn await_nccl(&self) -> Option<Status> {
        while self.nccl_state()? == IN_PROGRESS {
            std::thread::sleep(POLL_PERIOD);
        }
        self.nccl_state()
    }

    pub fn decide(&self, team: Option<Team>) {
        let _ = self.team.set(team);
        if *lock(&self.is_released) {
            self.release();
        }
    }

    /// Its kernels, if it has any. It waits for the ranks' decision, which is bounded once NCCL's init has ended.
    fn team(&self) -> Option<&Team> {
        self.team.wait().as_ref()
    }

    /// The same for a call that the program makes now, without a wait if that is one which NCCL would refuse.
    pub fn open_team(&self) -> Option<&Team> {
        let is_early = self.team.get().is_none() && self.nccl_state() != Some(SUCCESS);
        if is_early || self.is_closed.load(Relaxed) { None } else { self.team() }
    }

    /// Leaves all further calls to NCCL.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// Closes it, and ends the waits of its kernels.
    pub fn release(&self) {
        self.close();
        *lock(&self.is_released) = true;
        self.team.get().into_iter().flatten().for_each(Team::release);
    }

    /// Waits for the calls that have been queued, as NCCL does for its own before it ends a communicator.
    pub fn settle(&self) {
        if let Some(Ok(engine)) = self.team.get().and_then(Option::as_ref).map(Team::engine) {
            let _ = self.end_pending_turn().and_then(|()| engine.settle(Duration::MAX));
            // Where the program keeps its graphs apart itself, only this waits for a replay.
            if !engine.control().is_stuck() {
                engine.drain();
            }
        }
    }

    /// Our own part of its state, for when NCCL's is success. It waits for nothing that a dead peer could hold up.
    pub fn state(&self) -> Result<Status> {
        let team = match self.team.get() {
            None => return Ok(IN_PROGRESS),
            Some(None) => return Ok(SUCCESS),
            Some(Some(team)) => team,
        };
        if team.engine()?.control().is_stuck() {
            self.said_stuck
                .call_once(|| log::warn(format_args!("a collective cannot end: {}", team.failure())));
            return Ok(REMOTE_ERROR);
        }
        if self.has_pending_turn.load(Acquire) {
            let Ok(mut pending) = self.pending_turn.try_lock() else { return Ok(IN_PROGRESS) };
            // The turn may have been left since the caller asked NCCL.
            if self.nccl_state() == Some(IN_PROGRESS) {
                return Ok(IN_PROGRESS);
            }
            self.end(&mut pending)?;
        }
        Ok(SUCCESS)
    }

    /// Leaves a turn for whoever first sees that NCCL has launched its part.
    pub fn defer_turn(&self, steps: impl Iterator<Item = Step>, launch_on: Stream) {
        let mut pending = lock(&self.pending_turn);
        pending.steps.extend(steps);
        pending.launch_on = launch_on as usize;
        self.has_pending_turn.store(true, Release);
    }

    /// Ends that turn now, for a program that goes on without having asked.
    pub fn end_pending_turn(&self) -> Result<()> {
        if self.has_pending_turn.load(Acquire) && self.await_nccl().is_some() {
            self.end(&mut lock(&self.pending_turn))?;
        }
        Ok(())
    }

    fn end(&self, pending: &mut PendingTurn) -> Result<()> {
        // SAFETY: NCCL's contract has the program keep the streams and the buffers until its call has been launched.
        let ended = unsafe { self.end_turn(pending.steps.iter().copied(), pending.launch_on as Stream) };
        pending.steps.clear();
        self.has_pending_turn.store(false, Release);
        ended
    }

    /// Begins a turn, and returns the stream for our kernels.
    ///
    /// # Safety
    /// The streams must be live.
    pub unsafe fn begin_turn(&self, steps: impl Iterator<Item = Step>, runs_beside: bool) -> Result<Stream> {
        let mut streams = steps.filter_map(|step| step.stream);
        let Some((team, first)) = self.team().zip(streams.next()) else { return Ok(std::ptr::null_mut()) };
        self.end_pending_turn()?;
        // SAFETY: the caller has promised the streams, and NCCL's contract lets one thread at a time use a communicator.
        unsafe { team.engine()?.begin_turn(first, streams, runs_beside) }
    }

    /// Launches our calls of a turn, and ends it.
    ///
    /// # Safety
    /// The turn must have begun with these steps, whose buffers are valid.
    pub unsafe fn end_turn(
        &self,
        steps: impl Iterator<Item = Step> + Clone,
        launch_on: Stream,
    ) -> Result<()> {
        let (calls, mut streams) =
            (steps.clone().filter_map(|step| step.call), steps.filter_map(|step| step.stream));
        let Some((team, first)) = self.team().zip(streams.next()) else { return Ok(()) };
        // SAFETY: the caller has promised the turn.
        unsafe { team.engine()?.end_turn(first, streams, launch_on, calls) }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        let Some(team) = self.team.take().flatten() else { return };
        let (is_freeing, has_freed) = mpsc::channel::<()>();
        team.release();
        if os::thread::start("putlane-nccl", move || drop((team, is_freeing))).is_ok() {
            let _ = has_freed.recv_timeout(FREEING_LIMIT);
        }
    }
}
