//! Watches NCCL make a communicator, and then has its ranks form a team.
//!
//! A rank announces itself before NCCL's call, and never makes a call of NCCL that talks to its peers. So one that lacks
//! this library notices nothing. NCCL may finish at once, at the end of a group, or later on a thread of its own.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use nccl_sys::{IN_PROGRESS, SUCCESS, Status};
use putlane_lanes::Meeting;
use putlane_platform::settings::Settings;
use putlane_platform::{Result, boundary, lock, os};

use crate::communicator::{self, Communicator, POLL_PERIOD};
use crate::nccl::{Comm, real};
use crate::team::{Position, Team};

/// Children for which NCCL has yet to give a handle, each with its parent's. It does that last.
static UNBORN: Mutex<Vec<(usize, Arc<Handover>)>> = Mutex::new(Vec::new());

/// Passes the new handle on to the program, but only once we know the communicator by it.
struct Handover {
    /// Where NCCL writes it. That may be after any end of ours, so it is never freed.
    slot: &'static AtomicPtr<std::ffi::c_void>,
    /// The address of the program's variable, until that has been written for good.
    output: Mutex<Option<usize>>,
    communicator: Arc<Communicator>,
}

impl Handover {
    /// Copies the handle to the program's variable. True once that is final, as it is if NCCL `has_ended`.
    fn pass_on(&self, has_ended: bool) -> bool {
        let (mut output, comm) = (lock(&self.output), self.slot.load(Acquire));
        let Some(variable) = *output else { return true };
        if !comm.is_null() {
            self.communicator.enlist(comm);
        }
        // SAFETY: NCCL's contract has the program keep its variable until it has seen the call end, which we report.
        unsafe { AtomicPtr::from_ptr(variable as *mut Comm) }.store(comm, Release);
        output.take_if(|_| has_ended || !comm.is_null()).is_some()
    }
}

/// Hands over the children of a communicator on which NCCL's work has ended, or which the program has.
pub fn hand_over_children(comm: Comm, parent: &Communicator) {
    // Its state is asked for under the lock, since another thread may have split it after our caller asked.
    let is_over = |(of, _): &mut (usize, _)| *of == comm.addr() && parent.nccl_state() != Some(IN_PROGRESS);
    let ended = Vec::from_iter(lock(&UNBORN).extract_if(.., is_over));
    ended.iter().for_each(|(_, child)| _ = child.pass_on(true));
}

/// A communicator for which NCCL has been called.
pub struct Birth {
    handover: Arc<Handover>,
    /// NULL unless it is split or shrunk off another.
    parent: Comm,
    meeting: Result<Meeting>,
}

impl Birth {
    /// Announces this rank, and has `make` call NCCL with a variable for the handle. There is no birth if NCCL refuses.
    ///
    /// # Safety
    /// The output must be writable until the program has seen the call end.
    pub unsafe fn begin(
        communicator: Arc<Communicator>,
        parent: Comm,
        output: *mut Comm,
        make: impl FnOnce(*mut Comm) -> Status,
    ) -> (Status, Option<Self>) {
        let meeting = Settings::from_env()
            .and_then(|settings| Meeting::announce(&settings.directory, communicator.key));
        let slot: &AtomicPtr<_> = Box::leak(Box::new(AtomicPtr::new(null_mut())));
        let handover = Arc::new(Handover { slot, output: Mutex::new(Some(output as usize)), communicator });
        let status = make(slot.as_ptr());
        handover.pass_on(false);
        let birth = Self { handover, parent, meeting };
        if matches!(status, SUCCESS | IN_PROGRESS) {
            return (status, Some(birth));
        }
        birth.handover.communicator.decide(None);
        (status, None)
    }

    /// Goes on after the call, or its group, has returned this status. Ranks of one thread each need a thread of their own,
    /// which this returns if NCCL has finished.
    fn go_on(self, status: Status) -> Option<JoinHandle<()>> {
        let Self { handover, parent, meeting } = self;
        let communicator = handover.communicator.clone();
        // Some calls on a non-blocking communicator return success at once, and only its state tells the truth.
        let is_busy = |communicator: &Communicator| communicator.nccl_state() == Some(IN_PROGRESS);
        let is_under_way =
            status == IN_PROGRESS || communicator::find(parent).is_some_and(|parent| is_busy(&parent));
        if !handover.pass_on(!is_under_way) {
            lock(&UNBORN).push((parent.addr(), handover.clone()));
        }
        let is_finished = !is_under_way && !is_busy(&communicator);
        let form = move || {
            while !handover.pass_on(false) {
                std::thread::sleep(POLL_PERIOD);
            }
            lock(&UNBORN).retain(|(_, unborn)| !Arc::ptr_eq(unborn, &handover));
            let communicator = &handover.communicator;
            let is_made =
                matches!(status, SUCCESS | IN_PROGRESS) && communicator.await_nccl() == Some(SUCCESS);
            let position = is_made
                .then(|| communicator.ask(position_of))
                .flatten()
                .filter(|position| position.ranks > 1);
            let form =
                || Ok(position.and_then(|position| Team::form(meeting, position, communicator.config)));
            communicator.decide(boundary::guard("making a communicator", form).ok().flatten());
        };
        os::thread::start("putlane-nccl", form)
            .inspect_err(|_| communicator.decide(None))
            .ok()
            .filter(|_| is_finished)
    }
}

/// Goes on with the births of one call or group. If that was blocking, their teams have formed when this returns.
pub fn go_on(births: impl Iterator<Item = Birth>, status: Status) {
    let threads = Vec::from_iter(births.filter_map(|birth| birth.go_on(status)));
    threads.into_iter().for_each(|thread| _ = thread.join());
}

fn position_of(comm: Comm) -> Position {
    let [mut rank, mut ranks, mut device]: [c_int; 3] = [0; 3];
    // SAFETY: every release has these, the handle lives while it is asked about, and the outputs are live locals.
    unsafe {
        real!(ncclCommUserRank(comm, &raw mut rank));
        real!(ncclCommCount(comm, &raw mut ranks));
        real!(ncclCommCuDevice(comm, &raw mut device));
    }
    Position { rank: rank as usize, ranks: ranks as usize, device }
}
