//! What a group's lock guards, and one step of progress over it.

use putlane_core::base::table::Slot;
use putlane_core::base::time::{Duration, Instant};
use putlane_core::group::rma::Need;
use putlane_core::group::rma::queues::{Entry, QUEUES, Queue, Queues};
use putlane_core::group::{Fault, Member};
use putlane_platform::os::poller::Poller;
use putlane_platform::storage::Growing;
use putlane_platform::{Error, Result};

use super::carrier::{Steps, Work};
use super::doorbell::Doorbell;
use super::gates::Gates;
use super::local::Local;
use super::peer::{Links, Peer};
use super::protocol::{self, Order, Protocol};
use super::streams::{Copying, Streams};
use crate::runtime::stats::Tally;

/// How often the sockets are looked at while relays are being polled. A look is a system call.
const LISTEN_PERIOD: Duration = Duration::from_micros(50);

type WorkQueues = Queues<Work, Copying, Growing<Slot<Entry<Work, Copying>>>, Vec<Queue>>;

pub struct State {
    pub protocol: Protocol,
    pub links: Links,
    /// `None` until the group uses a GPU.
    pub gates: Option<Gates<Order>>,
    /// Only a [`QueuedGroup`](super::QueuedGroup) has any, and a tally for each rank.
    pub queues: WorkQueues,
    tallies: Vec<Tally>,
    pub failure: Option<Error>,
    /// When progress is next due.
    pub need: Need,
    /// What the thread expected when it began a long sleep, if it is in one.
    pub thread_expects: Option<Need>,
    /// Until then a caller makes progress, and the thread keeps out of its way.
    pub driven_until: Instant,
    /// The callers that sleep until something moves.
    pub sleepers: usize,
    next_listen: Instant,
}

impl State {
    pub fn new(rank: usize, peers: Vec<Option<Peer>>, doorbell: Doorbell, tallies: Vec<Tally>) -> Self {
        let protocol = Protocol::new(rank, peers.iter().map(|_| Member::new(Box::default())).collect());
        Self {
            protocol,
            links: Links { peers, local: Local::new(doorbell), streams: Streams::default() },
            gates: None,
            queues: Queues::new(vec![Queue::default(); tallies.len() * QUEUES]),
            tallies,
            failure: None,
            need: Need::Now,
            thread_expects: None,
            driven_until: Instant::default(),
            sleepers: 0,
            next_listen: Instant::default(),
        }
    }

    #[inline]
    pub fn failure(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Queues a put, which leaves at the next progress. False means "not yet".
    pub fn queue(&mut self, order: &Order, copied: &[u8]) -> Result<bool> {
        self.failure()?;
        self.need = Need::Now;
        protocol::put(&mut self.protocol, &mut self.links, order, copied)
    }

    /// Does what can be done without waiting. True if anything moved. An error must end the group.
    pub fn progress(&mut self, poller: &Poller, now: Instant) -> Result<bool> {
        let Self { protocol, links, gates, queues, tallies, .. } = self;
        let mut has_moved = false;
        if let Some(gates) = gates {
            has_moved = gates.progress(|gate, order| {
                let is_queued = protocol::put(protocol, links, order, &[])?;
                let Local { loans, words, .. } = &mut links.local;
                match (order.source.and_then(|key| loans.get_mut(key)), words) {
                    (Some(source), _) => source.gate = Some(gate),
                    (None, Some(words)) if is_queued => gate.open(words),
                    (None, _) => {}
                }
                Ok(is_queued)
            })?;
        }
        if self.need > Need::Soon || now >= self.next_listen {
            self.next_listen = now + LISTEN_PERIOD;
            poller.take_arrivals(|token| protocol.note_readable(links.note_arrival(token)));
        }
        let mut progress = protocol.progress(links, now).map_err(blame)?;
        // The queues come second, so that a process which was stopped hears of revocations before it starts a copy.
        if queues.is_busy() && queues.progress(&mut Steps { protocol, links, tallies })? {
            (has_moved, progress) = (true, protocol.progress(links, now).map_err(blame)?);
        }
        let is_waiting = queues.is_busy() || gates.as_ref().is_some_and(Gates::is_waiting);
        self.need = if is_waiting { Need::Now } else { progress.need };
        Ok(has_moved || progress.has_moved)
    }

    /// The same with one member.
    pub fn progress_with(&mut self, rank: usize, now: Instant) -> Result<bool> {
        self.protocol.progress_with(&mut self.links, rank, now).map_err(blame)
    }

    /// Has the next progress look at the sockets, after a sleep that something on them may have ended.
    pub fn listen_next(&mut self) {
        self.next_listen = Instant::default();
    }
}

#[cold]
fn blame(Fault { rank, cause }: Fault<Error>) -> Error {
    cause.during(format_args!("rank {rank}"))
}
