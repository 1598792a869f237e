//! A team's mesh, and the collectives in flight on it.

use std::sync::Arc;

use putlane_core::link::control::{ListenHandle, MeshMessage};
use putlane_core::ucc::bootstrap::{RankInfo, short_of_descriptors};
use putlane_core::ucc::status::{self, Status};
use putlane_core::ucc::team::{Ending, Flight, Ledger};
use putlane_platform::os::{clock, limits};
use putlane_platform::storage::GrowingFifo;
use putlane_platform::{Error, ErrorKind, Result, log};

use super::handles::Address;
use super::mesh::Mesh;
use super::requests::{Callback, StatusWord, UccRequest};
use crate::connection::Runtime;

/// How the end of a post reaches the application.
type Notification = (StatusWord, Callback);
type GrowingLedger =
    Ledger<Notification, Error, GrowingFifo<Flight<Notification>>, GrowingFifo<(u64, Error)>>;

/// UCC's code for an error.
pub fn status_of(kind: ErrorKind) -> Status {
    match kind {
        ErrorKind::Argument | ErrorKind::Usage => status::INVALID_PARAM,
        ErrorKind::System => status::NO_RESOURCE,
        ErrorKind::Remote | ErrorKind::Cuda | ErrorKind::Internal => status::NO_MESSAGE,
    }
}

/// The allgather, run by libucc, in which a team's ranks learn each other's [`RankInfo`].
pub trait Allgather {
    /// Everyone's bytes once they have come, and until then its status.
    fn outcome(&self) -> std::result::Result<&[[u8; RankInfo::BYTES]], Status>;

    /// Whether libucc may still write its buffers. It cannot cancel a request.
    fn is_running(&self) -> bool {
        self.outcome().is_err_and(|status| status > status::OK)
    }
}

/// This rank's place in a team.
#[derive(Clone, Copy)]
pub struct Membership {
    pub rank: usize,
    pub size: usize,
}

impl Membership {
    /// Starts to listen for the other ranks, and returns what the allgather must tell them. A rank that cannot start
    /// takes part all the same, so that all fail together.
    pub fn listen(self, runtime: Result<Arc<Runtime>>) -> (Result<Mesh>, RankInfo) {
        let listening = runtime.and_then(|runtime| Mesh::new(&runtime, self.rank, self.size));
        let listen_handle = listening.as_ref().ok().map(|&(_, listen_handle)| listen_handle);
        let mesh = listening.map(|(mesh, _)| mesh);
        (mesh, RankInfo { listen_handle, spare_descriptors: limits::spare_descriptors() })
    }
}

/// A team that libucc has made.
pub struct Team<A> {
    pub context: Address,
    pub membership: Membership,
    /// Whether all its collectives go to libucc.
    pub forwards: bool,
    pub puts: Option<Box<Puts<A>>>,
}

/// What a team has from its first collective that runs as puts.
pub struct Puts<A> {
    pub allgather: A,
    has_gathered: bool,
    mesh: Result<Mesh>,
    ledger: GrowingLedger,
}

impl<A: Allgather> Puts<A> {
    pub fn new(allgather: A, mesh: Result<Mesh>) -> Box<Self> {
        Box::new(Self { allgather, has_gathered: false, mesh, ledger: Ledger::default() })
    }

    /// Whether the other ranks cannot hear from us until we make more progress.
    pub fn is_starting(&self) -> bool {
        self.is_gathering() || self.mesh.as_ref().is_ok_and(Mesh::is_joining)
    }

    /// Whether libucc's allgather is running, and no rank is known to have deserted it.
    pub fn is_gathering(&self) -> bool {
        !self.has_gathered && !self.mesh.as_ref().is_ok_and(|mesh| mesh.failure().is_err())
    }

    /// Does what can be done without waiting. True if a request has ended.
    #[inline]
    pub fn advance(&mut self) -> bool {
        if !self.has_gathered && !self.allgather.is_running() {
            self.join();
        }
        let Ok(mesh) = &mut self.mesh else { return false };
        let Some(oldest) = self.ledger.oldest() else { return mesh.is_joining() && mesh.progress().is_err() };
        if oldest < mesh.finished() || mesh.progress().is_err() {
            return true;
        }
        if self.ledger.is_overdue(mesh.finished(), clock::now) {
            mesh.fail(Error::new(ErrorKind::Remote, "a collective timed out"));
            return true;
        }
        oldest < mesh.finished()
    }

    /// Fails the requests in flight, held or not, if there are any, and with them the mesh.
    pub fn fail(&mut self, error: Error) {
        if let (Ok(mesh), Some(_)) = (&mut self.mesh, self.ledger.oldest()) {
            mesh.fail(error);
            mesh.release(|_| true);
        }
    }

    /// The next collective's label, and whether it can run.
    #[inline]
    pub(super) fn take_label(&mut self) -> (u64, Result<()>) {
        let (label, declined) = self.ledger.take_label();
        (label, declined.map_or_else(|| self.failure(), Err))
    }

    /// Starts a request. Unless it ends at once, its end is reported by [`Self::next_ended`].
    ///
    /// # Safety
    /// Its buffers must stay valid until then.
    #[inline]
    pub(super) unsafe fn post(&mut self, request: &UccRequest, word: StatusWord) -> Result<()> {
        self.failure()?;
        let (plan, mesh) = (&request.plan, self.mesh.as_mut().map_err(|error| error.clone())?);
        // SAFETY: the caller keeps the buffers valid until the exchange has ended, and the plan has checked what can
        // be.
        let number = unsafe { mesh.start(&plan.exchange) };
        // A failure is kept by the mesh, and reported like any other end.
        if number < mesh.finished() && self.ledger.oldest().is_none() && plan.callback.function.is_none() {
            word.set(status::OK);
            return Ok(());
        }
        self.follow(number, request, word)
    }

    /// Posts a request that starts only at [`Self::release`], and returns its exchange's number.
    ///
    /// # Safety
    /// The buffers must stay valid until the exchange has ended.
    pub(super) unsafe fn post_held(&mut self, request: &UccRequest, word: StatusWord) -> Result<u64> {
        self.failure()?;
        let mesh = self.mesh.as_mut().map_err(|error| error.clone())?;
        // SAFETY: the caller has promised the buffers, and the plan has checked what can be.
        let number = unsafe { mesh.hold(request.plan.exchange) };
        self.follow(number, request, word).map(|()| number)
    }

    pub(super) fn release(&mut self, number: u64) {
        if let Ok(mesh) = &mut self.mesh {
            mesh.release(|held| held == number);
        }
    }

    /// Whether the post with this exchange has been reported by [`Self::next_ended`].
    pub(super) fn has_ended(&self, number: u64) -> bool {
        self.ledger.oldest().is_none_or(|oldest| oldest > number)
    }

    /// Enters a post in the ledger, and shows it as in progress.
    #[inline]
    fn follow(&mut self, number: u64, request: &UccRequest, word: StatusWord) -> Result<()> {
        let (plan, mesh) = (&request.plan, self.mesh.as_mut().map_err(|error| error.clone())?);
        let deadline = plan.timeout.map(|timeout| clock::now() + timeout);
        let posted = self.ledger.post(Flight {
            number,
            label: request.label,
            deadline,
            report: (word, plan.callback),
        });
        posted.map_err(|error| mesh.fail(error.into()))?;
        word.set(status::IN_PROGRESS);
        Ok(())
    }

    /// Sets the status of the oldest request in flight if it has ended, and returns that and its callback.
    #[inline]
    pub(super) fn next_ended(&mut self) -> Option<(Status, Callback)> {
        let mesh = self.mesh.as_ref().ok()?;
        // A program that has seen the end makes no more progress, so its stream would stop at the request for good.
        if mesh.is_held(self.ledger.oldest()?) {
            return None;
        }
        let failure = mesh.failure().err();
        let ((word, callback), ending) = self.ledger.take_ended(mesh.finished(), failure.is_some())?;
        let status = match failure.filter(|_| ending != Ending::Done).map(|error| self.explain(error)) {
            None => status::OK,
            Some(error) => {
                log::warn(format_args!("ucc_context_progress: {error}"));
                if ending == Ending::TimedOut { status::TIMED_OUT } else { status_of(error.kind) }
            }
        };
        word.set(status);
        Some((status, callback))
    }

    /// The next message from another rank.
    #[inline]
    pub(super) fn next_message(&mut self) -> Option<(usize, MeshMessage)> {
        self.mesh.as_mut().ok()?.next_note()
    }

    /// Another rank posts nothing with this label from exchange `posted` on, so waiting for it is a failure.
    pub(super) fn peer_declined(&mut self, label: u64, posted: u64, reason: &Error) {
        if let (Err(reason), Ok(mesh)) =
            (self.ledger.peer_declined(label, posted, reason.clone()), &mut self.mesh)
        {
            mesh.fail(reason);
        }
    }

    /// Tells the other ranks that we post nothing more with this label.
    pub(super) fn decline(&mut self, label: u64) {
        if let Ok(mesh) = &mut self.mesh {
            mesh.decline(label);
        }
    }

    pub(super) fn unmap(&mut self, mapping: u64) {
        if let Ok(mesh) = &mut self.mesh {
            mesh.unmap(mapping);
        }
    }

    #[cold]
    fn join(&mut self) {
        self.has_gathered = true;
        let listen_handles = self.listen_handles();
        if let Ok(mesh) = &mut self.mesh
            && let Err(error) = listen_handles.and_then(|listen_handles| mesh.join(&listen_handles))
        {
            mesh.fail(error);
        }
    }

    fn listen_handles(&self) -> Result<Vec<ListenHandle>> {
        let lost = |reason| Error::new(ErrorKind::Remote, reason);
        let failed = |status| lost(format!("libucc's allgather of addresses failed with {status}"));
        let listen_handle = |(rank, bytes)| {
            RankInfo::decode(bytes)
                .listen_handle
                .ok_or_else(|| lost(format!("rank {rank} could not start this putlane")))
        };
        self.allgather.outcome().map_err(failed)?.iter().enumerate().map(listen_handle).collect()
    }

    #[inline]
    pub(super) fn failure(&self) -> Result<()> {
        let mesh = self.mesh.as_ref().map_err(Error::clone)?;
        mesh.failure().map_err(|error| self.explain(error).during("the team's puts have ended"))
    }

    /// Adds the likely cause to a failure to connect. A rank that is out of descriptors cannot say so itself.
    #[cold]
    fn explain(&self, error: Error) -> Error {
        let has_worked = self.mesh.as_ref().is_ok_and(|mesh| mesh.finished() > 0);
        let everyone = self.allgather.outcome().unwrap_or_default().iter().map(RankInfo::decode);
        match short_of_descriptors(everyone).filter(|_| !has_worked && error.kind == ErrorKind::Remote) {
            Some((rank, spare)) => Error::new(
                error.kind,
                format_args!(
                    "{error} (`ulimit -n` left rank {rank} only {spare} descriptors to connect with)"
                ),
            ),
            None => error,
        }
    }
}
