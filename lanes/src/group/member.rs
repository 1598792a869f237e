//! One member of a group: what it holds, its failure, and its GPU.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use putlane_core::base::lanes::LaneId;
use putlane_platform::cuda::{Allocation, Context};
use putlane_platform::host::Jobs;
use putlane_platform::os::poller::Poller;
use putlane_platform::{Error, ErrorKind, Result};

use super::doorbell::Doorbell;
use super::gates::Gates;
use super::state::State;
use crate::connection::Runtime;
use crate::memory::Exporter;
use putlane_platform::cuda::ordered::{self, Gpu};
use putlane_platform::os::wait::Waiter;

/// How a group's operations are made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// By calls that may wait, which copy in the caller's CUDA context.
    Calls,
    /// Through queues, which copy in our own. The parts of a window may differ in size and kind.
    Queues,
}

/// What never changes about one rank.
pub(super) struct RankInfo {
    /// What its exported handles call it.
    pub id: u64,
    /// The lane that carries our records to it.
    pub control: LaneId,
    /// Ours for its signals, if it is on this machine.
    pub doorbell: Option<Doorbell>,
}

/// One member of a group. Any thread may call it, and it must [leave](Self::leave).
pub struct Group {
    pub(super) rank: usize,
    pub(super) ranks: Vec<RankInfo>,
    pub(super) mode: Mode,
    /// The limit of the waits that take none of their own.
    pub(super) timeout: Duration,
    pub(super) state: Mutex<State>,
    /// The threads that are waiting for that lock. One that polls without a pause would starve them.
    pub(super) contenders: AtomicUsize,
    /// Notified when something has moved, and when the group fails.
    pub(super) moved: Condvar,
    pub(super) has_failed: AtomicBool,
    pub(super) poller: Poller,
    /// Where all who may store a signal here look for sleepers.
    pub(super) doorbells: Vec<Doorbell>,
    pub(super) fabrics: Vec<Arc<dyn Exporter>>,
    pub(super) gpu: OnceLock<Gpu>,
    /// Held through each collective call. It counts the windows.
    pub(super) collective: Mutex<u64>,
    /// For long copies that the pool's threads share. Nobody waits for it.
    pub(super) jobs: Mutex<Jobs>,
    pub(super) thread: Mutex<Option<JoinHandle<()>>>,
    pub(super) stops: AtomicBool,
    pub(super) runtime: Arc<Runtime>,
}

impl Group {
    /// This member's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many members there are.
    pub fn ranks(&self) -> usize {
        self.ranks.len()
    }

    /// The limit of the waits that take none of their own.
    pub fn timeout(&self) -> Duration {
        self.timeout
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

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        if let Ok(state) = self.state.try_lock() {
            return state;
        }
        self.contenders.fetch_add(1, Relaxed);
        let state = self.state.lock();
        self.contenders.fetch_sub(1, Relaxed);
        state.unwrap_or_else(|poisoned| {
            let mut state = poisoned.into_inner();
            self.fail_locked(
                &mut state,
                Error::new(ErrorKind::Internal, "an earlier call hit an internal error"),
            );
            state
        })
    }

    #[cold]
    pub(super) fn fail_locked(&self, state: &mut State, mut error: Error) -> Error {
        // A bad argument is one that changed nothing.
        if error.kind == ErrorKind::Argument {
            error.kind = ErrorKind::Usage;
        }
        let error = state.failure.get_or_insert(error).clone();
        self.has_failed.store(true, Release);
        // The streams come first, since the application may be waiting for them with its context locked.
        if let Some(gpu) = self.gpu.get() {
            gpu.release_streams();
        }
        state.links.peers.iter_mut().filter_map(Option::take).for_each(|peer| peer.abort(&error));
        state.links.streams.drain();
        self.moved.notify_all();
        self.poller.interrupt();
        error
    }

    /// Prepares the group for GPU memory like this.
    pub(super) fn start_gpu(&self, allocation: &Allocation) -> Result<()> {
        let context = &self.gpu_in(|| ordered::context_of(allocation))?.context;
        if context.device != allocation.device || ![0, context.raw() as usize].contains(&allocation.context) {
            return Err(Error::argument(
                "a rank's GPU memory in one group must belong to one GPU and one context",
            ));
        }
        Ok(())
    }

    /// The group's GPU, which is started in this context if there is none yet.
    pub(super) fn gpu_in(&self, context: impl FnOnce() -> Result<Arc<Context>>) -> Result<&Gpu> {
        if let Some(gpu) = self.gpu.get() {
            return gpu.check_context().map(|()| gpu);
        }
        let started = Gpu::new(context()?)?;
        // It is set under the lock, so that a failure cannot miss it.
        let mut state = self.state();
        let words = started.words.clone();
        let second = self.gpu.set(started).err();
        if second.is_none() {
            (state.gates, state.links.local.words) = (Some(Gates::new(words.clone())), Some(words));
        }
        let failure = state.failure();
        // If another thread was first, ours is dropped unlocked.
        drop(state);
        failure?;
        self.gpu.get().ok_or_else(|| Error::new(ErrorKind::Internal, "the GPU was not started"))
    }

    /// Waits for the GPU work that may touch memory which is about to go.
    pub fn settle_gpu(&self) {
        let Some(gpu) = self.gpu.get() else { return };
        if self.status().is_ok()
            && matches!(self.await_gpu(&mut Waiter::new(self.timeout), Gpu::is_settled), Ok(false))
        {
            self.fail(Error::new(ErrorKind::Cuda, "the GPU did not finish our puts in the group's time"));
        }
        if self.status().is_err() {
            gpu.drain();
        }
    }

    pub(super) fn await_gpu(
        &self,
        waiter: &mut Waiter,
        is_done: impl Fn(&Gpu) -> Result<bool>,
    ) -> Result<bool> {
        while !self.gpu.get().map_or(Ok(true), &is_done).map_err(|error| self.fail(error))? {
            if !waiter.pause() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
