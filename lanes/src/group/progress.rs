//! Who makes a group's progress: a caller while it waits and keeps its core, and otherwise the group's thread.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard, TryLockError};
use std::thread;
use std::time::Duration;

use putlane_core::base::time::Instant;
use putlane_core::group::rma::Need;
use putlane_platform::os::wait::Waiter;
use putlane_platform::os::{self, clock};
use putlane_platform::{Error, ErrorKind, Result, boundary, lock};

use super::member::Member;
use super::state::{Front, MemberState};

/// How long the thread keeps out of the way of a caller that makes progress.
const STAND_BY: Duration = Duration::from_micros(200);
/// How long it does so for a caller that only polls, for as long as that lives.
const STAND_BY_FOR_POLLER: Duration = Duration::from_millis(10);
/// Puts that follow each other so closely are a run. No answer over TCP comes so soon.
const RUN_GAP: Duration = Duration::from_micros(5);
/// A caller that sleeps is woken by whoever makes progress. This covers a thread that has been stopped.
const LONGEST_HANDOVER: Duration = Duration::from_millis(100);

impl<F: Front> Member<F> {
    /// Ends the progress thread. Calls still make progress while they wait.
    pub fn stop_thread(&self) {
        self.stops.store(true, Relaxed);
        self.poller.interrupt();
        let handle = lock(&self.thread).take();
        if let Some(handle) = handle {
            let _ = handle.join();
        }
    }

    pub(super) fn start_thread(self: &Arc<Self>) -> Result<()> {
        let member = self.clone();
        let run = move || {
            let outcome = boundary::guard("progress", || {
                member.run_thread();
                Ok(())
            });
            if outcome.is_err() {
                member.fail(Error::new(ErrorKind::Internal, "the progress thread hit an internal error"));
            }
        };
        let handle = os::thread::start("putlane-group", run);
        *lock(&self.thread) = Some(handle.map_err(|cause| Error::system("starting a thread", cause))?);
        Ok(())
    }

    /// Makes progress until `check` has a value. A failure of the group ends the wait only if it has none.
    pub(super) fn wait<T>(
        &self,
        waiter: &mut Waiter,
        mut check: impl FnMut(&mut MemberState<F>) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut state = self.state();
        if let Some(value) = check(&mut state)? {
            return Ok(Some(value));
        }
        loop {
            self.drive_for(&mut state, waiter);
            if let Some(value) = check(&mut state)? {
                return Ok(Some(value));
            }
            state.failure()?;
            drop(state);
            let (mut woken, left) = (None, waiter.left());
            let sleep = |time| {
                // Another thread may have brought the news since we looked.
                let mut state = self.state();
                woken = check(&mut state).transpose();
                if woken.is_none() {
                    self.hand_over(state, time, left);
                }
            };
            let has_time = waiter.pause_with(sleep);
            if woken.is_some() || !has_time {
                return woken.transpose();
            }
            state = self.state();
        }
    }

    /// One step of progress by a caller that is waiting.
    pub(super) fn drive_for(&self, state: &mut MemberState<F>, waiter: &mut Waiter) {
        let now = clock::now();
        state.run_lasts_until = Instant::default();
        if self.drive(state, now) {
            waiter.note_move();
        }
        // One that only looks, or has begun to sleep, cannot be relied on to come back soon.
        if !waiter.has_slept && waiter.has_time(now) {
            state.driven_until = now + STAND_BY;
        }
        self.rouse(state);
    }

    /// The state for a caller that polls without a pause. `None` while another thread has it or wants it.
    pub(super) fn state_if_free(&self) -> Option<MutexGuard<'_, MemberState<F>>> {
        if self.contenders.load(Relaxed) > 0 {
            return None;
        }
        match self.state.try_lock() {
            Ok(state) => Some(state),
            Err(TryLockError::WouldBlock) => None,
            Err(poisoned) => {
                drop(poisoned);
                Some(self.state())
            }
        }
    }

    /// One step of progress by a caller that polls without a pause.
    pub(super) fn drive_as_poller(&self, state: &mut MemberState<F>) {
        let now = clock::now();
        self.drive(state, now);
        state.driven_until = now + STAND_BY_FOR_POLLER;
        self.rouse(state);
    }

    /// One step of a caller's progress with one member.
    pub(super) fn drive_with(&self, state: &mut MemberState<F>, rank: usize) {
        state.run_lasts_until = Instant::default();
        let moved = state.progress_with(rank, clock::now());
        self.conclude(state, moved);
        self.rouse(state);
    }

    /// The same for a put, unless the call before was a put too and has only just returned. Then it waits for the rest of
    /// that run, whose last one has a signal or is flushed, or else for the thread.
    pub(super) fn drive_unless_in_run(&self, state: &mut MemberState<F>, rank: usize) {
        let now = clock::now();
        if now < state.run_lasts_until {
            // The thread steps in at the time that the run's first puts gave it.
            if state.driven_until < now {
                state.driven_until = now + STAND_BY;
            }
            state.run_lasts_until = now + RUN_GAP;
            return self.rouse(state);
        }
        self.drive_with(state, rank);
        state.run_lasts_until = clock::now() + RUN_GAP;
    }

    /// Wakes the thread, if the caller leaves work behind that is due before it would wake.
    pub(super) fn rouse(&self, state: &mut MemberState<F>) {
        if state.thread_expects.take_if(|expected| state.relay.need < *expected).is_some() {
            self.poller.interrupt();
        }
    }

    /// True if anything moved.
    fn drive(&self, state: &mut MemberState<F>, now: Instant) -> bool {
        let moved = if state.failure.is_none() { state.progress(&self.poller, now) } else { Ok(false) };
        self.conclude(state, moved)
    }

    fn conclude(&self, state: &mut MemberState<F>, moved: Result<bool>) -> bool {
        let has_moved = moved.map_err(|error| self.fail_locked(state, error)).unwrap_or(false);
        if has_moved && state.sleepers > 0 {
            self.moved.notify_all();
        }
        has_moved
    }

    /// Leaves progress to the thread, and sleeps until something moves. While relays need polling it sleeps only for
    /// `polling_sleep`, since it may be waiting for what only polling shows.
    fn hand_over(&self, mut state: MutexGuard<'_, MemberState<F>>, polling_sleep: Duration, left: Duration) {
        let time = match state.relay.need {
            _ if state.failure.is_some() => return,
            Need::Never if !self.stops.load(Relaxed) => LONGEST_HANDOVER,
            Need::At(due) if !self.stops.load(Relaxed) => due - clock::now(),
            _ => polling_sleep,
        };
        state.driven_until = Instant::default();
        state.sleepers += 1;
        // A poisoned lock is dealt with when the caller takes it again.
        if let Ok((mut state, _)) = self.moved.wait_timeout(state, time.min(left)) {
            state.sleepers -= 1;
        }
    }

    fn run_thread(&self) {
        let mut waiter = Waiter::new(Duration::MAX);
        while !self.stops.load(Relaxed) && !self.has_failed.load(Relaxed) {
            let (mut state, now) = (self.state(), clock::now());
            let was_asleep = state.thread_expects.take().is_some();
            if let Some(region) = state.relay.links.local.unprepared.take() {
                drop(state);
                if let Err(error) = self.prepare(&region) {
                    self.fail(error);
                }
                continue;
            }
            if now < state.driven_until {
                let time = state.driven_until - now;
                drop(state);
                thread::sleep(time);
                continue;
            }
            if was_asleep || waiter.has_slept {
                state.listen_next();
            }
            if self.drive(&mut state, now) {
                waiter.note_move();
            }
            let limit = match state.relay.need {
                Need::Never => None,
                Need::At(due) => Some(due - now),
                _ => {
                    drop(state);
                    waiter.pause_with(|time| self.poller.sleep(Some(time)));
                    continue;
                }
            };
            state.thread_expects = Some(state.relay.need);
            drop(state);
            self.poller.sleep(limit);
            waiter.note_move();
        }
    }
}
