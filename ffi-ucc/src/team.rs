//! A team's mesh, and the collectives in flight on it.

use std::collections::VecDeque;
use std::time::Instant;

use putlane_core::greeting::Note;
use putlane_lanes::mesh::Mesh;
use putlane_platform::{Error, ErrorKind, Result, log};

use crate::abi::{self, Address, Callback, Status};
use crate::introduction::Introduction;
use crate::requests::{Request, StatusWord};
use crate::status_of;

/// This rank's place in a team.
#[derive(Clone, Copy)]
pub struct Place {
    pub rank: usize,
    pub size: usize,
}

/// One post.
struct Flight {
    /// Of its exchange.
    number: u64,
    label: u64,
    status: StatusWord,
    callback: Callback,
    deadline: Option<Instant>,
}

/// What a team has from its first collective that runs as puts.
pub struct Puts {
    pub introduction: Introduction,
    is_introduced: bool,
    mesh: Result<Mesh>,
    in_flight: VecDeque<Flight>,
    /// The exchange whose timeout ended the mesh.
    timed_out: Option<u64>,
    next_label: u64,
    /// Labels that we have not reached yet and another rank has declined.
    declined: Vec<(u64, Error)>,
}

impl Puts {
    pub fn new(introduction: Introduction, mesh: Result<Mesh>) -> Self {
        Self {
            introduction,
            is_introduced: false,
            mesh,
            in_flight: VecDeque::new(),
            timed_out: None,
            next_label: 0,
            declined: Vec::new(),
        }
    }

    /// The next collective's label, and whether it can run.
    pub fn take_label(&mut self) -> (u64, Result<()>) {
        let label = self.next_label;
        self.next_label += 1;
        let declined = self.declined.extract_if(.., |(declined, _)| *declined == label).last();
        (label, declined.map_or_else(|| self.failure(), |(_, reason)| Err(reason)))
    }

    /// Whether the other ranks cannot hear from us until we make more progress.
    pub fn is_starting(&self) -> bool {
        self.is_being_introduced() || self.mesh.as_ref().is_ok_and(Mesh::is_joining)
    }

    /// Whether libucc's allgather is running, and no rank is known to have deserted it.
    pub fn is_being_introduced(&self) -> bool {
        !self.is_introduced && !self.mesh.as_ref().is_ok_and(|mesh| mesh.failure().is_err())
    }

    /// Starts a request. Unless it ends at once, its end is reported by [`Self::next_finished`].
    ///
    /// # Safety
    /// Its buffers must stay valid until then.
    pub unsafe fn post(&mut self, request: &Request, status: StatusWord) -> Result<()> {
        self.failure()?;
        let (plan, mesh) = (&request.plan, self.mesh.as_mut().map_err(|error| error.clone())?);
        // SAFETY: the caller's promise, and the plan has checked what can be.
        let number = unsafe { mesh.post(plan.exchange) };
        // A failure is kept by the mesh, and reported like any other end.
        let _ = mesh.progress();
        if number < mesh.finished() && self.in_flight.is_empty() && plan.callback.function.is_none() {
            status.set(abi::OK);
            return Ok(());
        }
        let deadline = plan.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.in_flight.push_back(Flight {
            number,
            label: request.label,
            status,
            callback: plan.callback,
            deadline,
        });
        status.set(abi::IN_PROGRESS);
        Ok(())
    }

    /// Does what can be done without waiting. True if a request has ended.
    pub fn advance(&mut self) -> bool {
        let is_introduced = !self.is_introduced && !self.introduction.is_running();
        self.is_introduced |= is_introduced;
        let Ok(mesh) = &mut self.mesh else { return false };
        if is_introduced {
            let joined = self.introduction.invitations().and_then(|invitations| mesh.join(&invitations));
            let _ = joined.map_err(|error| mesh.fail(error));
        }
        let Some(oldest) = self.in_flight.front() else {
            return mesh.is_joining() && mesh.progress().is_err();
        };
        if oldest.number >= mesh.finished() && mesh.progress().is_ok() {
            let is_late = |flight: &&Flight| {
                flight.number >= mesh.finished()
                    && flight.deadline.is_some_and(|deadline| Instant::now() > deadline)
            };
            let Some(late) = self.in_flight.iter().find(is_late) else {
                return oldest.number < mesh.finished();
            };
            self.timed_out = Some(late.number);
            mesh.fail(Error::new(ErrorKind::Remote, "a collective timed out"));
        }
        true
    }

    /// Sets the status of the oldest request in flight if it has ended, and returns that and its callback.
    pub fn next_finished(&mut self) -> Option<(Status, Callback)> {
        let (flight, mesh) = (self.in_flight.front()?, self.mesh.as_ref().ok()?);
        let mut status = abi::OK;
        if flight.number >= mesh.finished() {
            let error = self.explain(mesh.failure().err()?);
            log::warn(format_args!("ucc_context_progress: {error}"));
            status =
                if self.timed_out == Some(flight.number) { abi::TIMED_OUT } else { status_of(error.kind) };
        }
        flight.status.set(status);
        self.in_flight.pop_front().map(|flight| (status, flight.callback))
    }

    /// The next note from another rank.
    pub fn next_note(&mut self) -> Option<(usize, Note)> {
        self.mesh.as_mut().ok()?.next_note()
    }

    /// Another rank posts nothing with this label from exchange `posted` on, so waiting for it is a failure.
    pub fn forsake(&mut self, label: u64, posted: u64, reason: &Error) {
        if label >= self.next_label {
            self.declined.push((label, reason.clone()));
        } else if self.in_flight.iter().any(|flight| flight.label == label && flight.number >= posted) {
            self.fail(reason.clone());
        }
    }

    /// Tells the other ranks that we post nothing more with this label.
    pub fn decline(&mut self, label: u64) {
        self.mesh.iter_mut().for_each(|mesh| mesh.decline(label));
    }

    pub fn unmap(&mut self, mapping: u64) {
        self.mesh.iter_mut().for_each(|mesh| mesh.unmap(mapping));
    }

    /// Fails the requests in flight, if there are any, and with them the mesh.
    pub fn fail(&mut self, error: Error) {
        if let Some(mesh) = self.mesh.as_mut().ok().filter(|_| !self.in_flight.is_empty()) {
            mesh.fail(error);
        }
    }

    fn failure(&self) -> Result<()> {
        let mesh = self.mesh.as_ref().map_err(Error::clone)?;
        mesh.failure().map_err(|error| self.explain(error).during("the team's puts have ended"))
    }

    #[cold]
    fn explain(&self, error: Error) -> Error {
        let has_worked = self.mesh.as_ref().is_ok_and(|mesh| mesh.finished() > 0);
        if has_worked || error.kind != ErrorKind::Remote { error } else { self.introduction.explain(error) }
    }
}

/// A team that libucc has made.
pub struct Team {
    pub context: Address,
    pub place: Place,
    /// All its collectives go to libucc.
    pub forwards: bool,
    pub puts: Option<Puts>,
}
