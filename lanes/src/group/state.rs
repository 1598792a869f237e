//! What a member's lock guards, and one step of progress over it.

use std::sync::Arc;

use putlane_core::base::time::{Duration, Instant};
use putlane_core::group::LinkFault;
use putlane_core::group::rma::Need;
use putlane_platform::cuda::ordered::KernelControl;
use putlane_platform::os::poller::Poller;
use putlane_platform::{Error, Result};

use super::relay::Relay;

/// How often the sockets are looked at while relays are being polled. A look is a system call.
const LISTEN_PERIOD: Duration = Duration::from_micros(50);

/// What a front keeps under the member's lock: the operations that it has taken, and not yet handed to the relay.
pub trait Front: Send + 'static {
    /// Hands the relay the operations that are ready. True if there were any. An error ends the group.
    fn progress(&mut self, relay: &mut Relay) -> Result<bool>;
    /// Whether an operation is left, whose readiness only polling shows.
    fn is_waiting(&self) -> bool;
    /// Ends the waits of the application's CUDA streams, if the front makes any wait. The group has failed.
    fn release_streams(&self) {}
    /// Waits for the copies that the front has started into mapped memory, if it starts any under the lock.
    fn drain_copies(&mut self) {}
}

pub struct MemberState<F> {
    pub relay: Relay,
    pub front: F,
    pub failure: Option<Error>,
    /// The kernels of collectives, which are told of a failure.
    pub kernels: Vec<Arc<KernelControl>>,
    /// What the thread expected when it began a long sleep, if it is in one.
    pub thread_expects: Option<Need>,
    /// Until then a caller makes progress, and the thread keeps out of its way.
    pub driven_until: Instant,
    /// Until then a put belongs to the same run as the last.
    pub run_lasts_until: Instant,
    /// The callers that sleep until something moves.
    pub sleepers: usize,
    next_listen: Instant,
}

impl<F: Front> MemberState<F> {
    pub fn new(relay: Relay, front: F) -> Self {
        let (kernels, driven_until, run_lasts_until, next_listen) = Default::default();
        Self {
            relay,
            front,
            failure: None,
            kernels,
            thread_expects: None,
            driven_until,
            run_lasts_until,
            sleepers: 0,
            next_listen,
        }
    }

    #[inline]
    pub fn failure(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Does what can be done without waiting. True if anything moved. An error must end the group.
    pub fn progress(&mut self, poller: &Poller, now: Instant) -> Result<bool> {
        let Self { relay, front, .. } = self;
        if relay.need > Need::Soon || now >= self.next_listen {
            self.next_listen = now + LISTEN_PERIOD;
            poller.take_arrivals(|token| relay.protocol.note_readable(relay.links.note_arrival(token)));
        }
        let move_links = |relay: &mut Relay, front: &mut F| {
            relay.protocol.progress(&mut relay.links, now, &mut || front.drain_copies()).map_err(blame)
        };
        let mut progress = move_links(relay, front)?;
        // The front comes second, so that a process which was stopped hears of revocations before it starts a copy.
        let has_relayed = front.is_waiting() && front.progress(relay)?;
        if has_relayed {
            progress = move_links(relay, front)?;
        }
        relay.need = if front.is_waiting() { Need::Now } else { progress.need };
        Ok(has_relayed || progress.has_moved)
    }

    /// Moves only the link to one member. True if anything moved. An error must end the group.
    pub fn progress_with(&mut self, rank: usize, now: Instant) -> Result<bool> {
        let Self { relay: Relay { protocol, links, .. }, front, .. } = self;
        protocol.progress_with(links, rank, now, &mut || front.drain_copies()).map_err(blame)
    }

    /// Has the next progress look at the sockets, after a sleep that something on them may have ended.
    pub fn listen_next(&mut self) {
        self.next_listen = Instant::default();
    }
}

#[cold]
fn blame(LinkFault { rank, cause }: LinkFault<Error>) -> Error {
    cause.during(format_args!("rank {rank}"))
}
