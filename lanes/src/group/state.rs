//! What a group's lock guards, and one step of progress over it.

use std::collections::HashMap;

use putlane_core::group::{self, Fault, Member};
use putlane_core::region::MemoryKind;
use putlane_core::rma::{Need, Payload, Put, Relay};
use putlane_core::table::Key;
use putlane_core::time::{Duration, Instant};
use putlane_platform::os::poller::Poller;
use putlane_platform::storage::GrowingTable;
use putlane_platform::{Error, Result};

use super::doorbell::Doorbell;
use super::gates::Gates;
use super::peer::{Links, Local, Peer};

/// How often the sockets are looked at while relays are being polled. A look is a system call.
const LISTEN_PERIOD: Duration = Duration::from_micros(50);

type Protocol = group::Group<Vec<Member<Box<Relay<Key>>>>>;

/// A put to relay.
#[derive(Clone, Copy)]
pub struct Order {
    pub rank: usize,
    pub region: Key,
    pub kind: MemoryKind,
    pub put: Put,
    /// Its entry among the sources. `None` if the data is copied into the batch, or there is none.
    pub source: Option<Key>,
}

pub struct State {
    pub protocol: Protocol,
    pub links: Links,
    /// `None` until the group uses a GPU.
    pub gates: Option<Gates<Order>>,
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
    pub fn new(rank: usize, peers: Vec<Option<Peer>>, doorbell: Doorbell) -> Self {
        let protocol = Protocol::new(rank, peers.iter().map(|_| Member::new(Box::default())).collect());
        let local = Local {
            regions: HashMap::new(),
            sources: GrowingTable::default(),
            unprepared: None,
            words: None,
            doorbell,
        };
        Self {
            protocol,
            links: Links { peers, local },
            gates: None,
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
        queue(&mut self.protocol, &mut self.links, order, copied)
    }

    /// Does what can be done without waiting. True if anything moved. An error must end the group.
    pub fn progress(&mut self, poller: &Poller, now: Instant) -> Result<bool> {
        let Self { protocol, links, gates, .. } = self;
        let mut has_moved = false;
        if let Some(gates) = gates {
            has_moved = gates.progress(|gate, order| {
                let is_queued = queue(protocol, links, order, &[])?;
                let Local { sources, words, .. } = &mut links.local;
                match (order.source.and_then(|key| sources.get_mut(key)), words) {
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
        let progress = protocol.progress(links, now).map_err(blame)?;
        self.need = if gates.as_ref().is_some_and(Gates::is_waiting) { Need::Now } else { progress.need };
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

fn queue(protocol: &mut Protocol, links: &mut Links, order: &Order, copied: &[u8]) -> Result<bool> {
    let payload = order.source.map_or(Payload::Copied(copied), Payload::Lent);
    protocol.put(links, order.rank, (order.region.to_bits(), order.kind), order.put, payload)
}

#[cold]
fn blame(Fault { rank, cause }: Fault<Error>) -> Error {
    cause.during(format_args!("rank {rank}"))
}
