//! A thread's group of calls, which NCCL launches together at the last `ncclGroupEnd`. A call outside one is a group alone.
//!
//! The calls of one communicator in a group make a turn. Turns run one at a time, whether they hold our kernels, NCCL's or
//! both. Where a group holds more than one communicator's kernels of ours, or any of NCCL's, ours run on a stream beside the
//! program's. A peer may make the same calls one by one, in either order, so neither part may wait for the other.

use std::cell::Cell;
use std::sync::Arc;

use nccl_sys::{IN_PROGRESS, SUCCESS, Status};
use putlane_core::collective::Call;
use putlane_platform::Result;
use putlane_platform::cuda::ordered::Stream;

use crate::communicator::{self, Communicator, Step};
use crate::making::{self, Birth};
use crate::nccl::Comm;

struct Entry {
    communicator: Arc<Communicator>,
    step: Step,
    /// In a turn's first entry, once that has begun: the stream for our kernels.
    launch_on: Option<Stream>,
}

/// Its lists are kept from one group to the next, so that a call allocates nothing.
#[derive(Default)]
struct Group {
    depth: usize,
    /// Those of one communicator lie together.
    entries: Vec<Entry>,
    has_forwarded: bool,
    births: Vec<Birth>,
    /// Communicators that are freed only once NCCL has ended them all, since one's kernels may wait behind another's.
    ended: Vec<Arc<Communicator>>,
}

thread_local! {
    static GROUP: Cell<Group> = Cell::default();
}

/// A destructor may call NCCL after the thread's variables have gone. It then has no group.
fn with_group<T>(body: impl FnOnce(&mut Group) -> T) -> T {
    let mut group = GROUP.try_with(Cell::take).unwrap_or_default();
    let result = body(&mut group);
    let _ = GROUP.try_with(|kept| kept.set(group));
    result
}

pub fn start_group() {
    with_group(|group| group.depth += 1);
}

/// `forward` ends NCCL's group.
pub fn end_group(forward: impl FnOnce() -> Status) -> Result<Status> {
    with_group(|group| {
        group.depth = group.depth.saturating_sub(1);
        if group.depth > 0 { Ok(forward()) } else { group.launch(forward) }
    })
}

/// Gives up the calls that we hold, if the group is about to end.
pub fn withdraw(mut give_up: impl FnMut(Comm, Stream, Call)) {
    with_group(|group| {
        let (mut stream, held) =
            (std::ptr::null_mut(), if group.depth == 1 { group.entries.len() } else { 0 });
        for Entry { communicator, step, .. } in group.entries.drain(..held) {
            stream = step.stream.unwrap_or(stream);
            step.call.and_then(|call| communicator.ask(|comm| give_up(comm, stream, call)));
        }
    });
}

/// Takes a call if that is one for our kernels, and otherwise has `forward` give it to NCCL.
///
/// # Safety
/// The stream and the call's buffers must be as NCCL would need them.
pub unsafe fn submit(
    comm: Comm,
    stream: Stream,
    call: Option<Call>,
    forward: impl FnOnce() -> Status,
) -> Result<Status> {
    let communicator = communicator::find(comm);
    let takes = communicator
        .as_ref()
        .and_then(|known| known.open_team())
        .map(|team| call.filter(|call| team.takes(call)));
    with_group(|group| {
        let is_taken = matches!(takes, Some(Some(_)));
        if let Some((communicator, call)) = communicator.zip(takes) {
            group.add(communicator, stream, call);
        }
        group.has_forwarded |= !is_taken;
        let forward = || if is_taken { SUCCESS } else { forward() };
        if group.depth > 0 { Ok(forward()) } else { group.launch(forward) }
    })
}

/// Goes on with a communicator for which NCCL has returned this status, now or at the end of the group.
pub fn add_birth(birth: Birth, status: Status) {
    with_group(|group| {
        if group.depth > 0 { group.births.push(birth) } else { making::go_on([birth].into_iter(), status) }
    });
}

/// Frees a communicator that NCCL has been told to end, now or at the end of the group.
pub fn add_ended(communicator: Arc<Communicator>) {
    with_group(|group| group.ended.extend((group.depth > 0).then_some(communicator)));
}

fn is_same_turn(one: &Entry, other: &Entry) -> bool {
    Arc::ptr_eq(&one.communicator, &other.communicator)
}

fn steps(turn: &[Entry]) -> impl Iterator<Item = Step> + Clone {
    turn.iter().map(|entry| entry.step)
}

impl Group {
    fn add(&mut self, communicator: Arc<Communicator>, stream: Stream, call: Option<Call>) {
        let is_its = |entry: &Entry| Arc::ptr_eq(&entry.communicator, &communicator);
        let is_known = self.entries.iter().any(|entry| is_its(entry) && entry.step.stream == Some(stream));
        let is_forwarding = self.entries.iter().any(|entry| is_its(entry) && entry.step.call.is_none());
        if call.is_some() || !is_known || !is_forwarding {
            let at = self.entries.iter().rposition(is_its).map_or(self.entries.len(), |last| last + 1);
            let step = Step { stream: (!is_known).then_some(stream), call };
            self.entries.insert(at, Entry { communicator, step, launch_on: None });
        }
    }

    /// NCCL launches first. It may connect then and wait for the whole GPU, and so for a kernel of ours that had begun.
    fn launch(&mut self, forward: impl FnOnce() -> Status) -> Result<Status> {
        let is_mixed =
            std::mem::take(&mut self.has_forwarded) || self.entries.chunk_by(is_same_turn).count() > 1;
        let mut outcome = Ok(());
        for turn in self.entries.chunk_by_mut(is_same_turn) {
            let has_ours = steps(turn).any(|step| step.call.is_some());
            // SAFETY: `submit` was promised the streams.
            match unsafe { turn[0].communicator.begin_turn(steps(turn), is_mixed && has_ours) } {
                Ok(stream) => turn[0].launch_on = Some(stream),
                Err(error) if has_ours => outcome = Err(error),
                // NCCL will meet the same fault, and report it in its own way.
                Err(_) => {}
            }
        }
        let status = forward();
        for turn in self.entries.chunk_by(is_same_turn) {
            let Entry { communicator, launch_on: Some(launch_on), .. } = &turn[0] else { continue };
            if status == IN_PROGRESS && steps(turn).any(|step| step.call.is_none()) {
                communicator.defer_turn(steps(turn), *launch_on);
                continue;
            }
            // NCCL launches nothing of a group that it has refused.
            let is_accepted = matches!(status, SUCCESS | IN_PROGRESS);
            let steps = steps(turn).map(|step| Step { call: step.call.filter(|_| is_accepted), ..step });
            // SAFETY: the turn has begun with these streams, and `submit` was promised the buffers.
            let ended = unsafe { communicator.end_turn(steps, *launch_on) };
            outcome = outcome.and(if is_accepted { ended } else { Ok(()) });
        }
        self.entries.clear();
        making::go_on(self.births.drain(..), status);
        self.ended.clear();
        outcome.map(|()| status)
    }
}
