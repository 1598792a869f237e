//! One end's place on its workers: its mailbox, its address, and the endpoints that it makes from there.

use std::sync::Arc;

use putlane_core::put::ring::rdma::MAX_RAILS;
use putlane_core::put::ring::rdma::address::{RailAddress, RdmaAddress};
use putlane_platform::host::Side;
use putlane_platform::os::random;
use putlane_platform::os::socket::MAX_FRAME;
use putlane_platform::{Result, lock};

use super::endpoint::Endpoint;
use super::mailbox::{Mailbox, SOLE_MAILBOX};
use super::worker::Worker;

/// No packet lands once it has been dropped.
pub struct WorkerSlot {
    /// By rail.
    pub workers: Vec<Arc<Worker>>,
    pub mailbox: Arc<Mailbox>,
    /// [`SOLE_MAILBOX`] unless the workers are shared.
    id: u64,
    side: Side,
    /// By rail, the ordinal of a sender's endpoint.
    ordinals: [u32; MAX_RAILS],
}

impl WorkerSlot {
    pub fn new(workers: Vec<Arc<Worker>>, are_shared: bool, mailbox: Mailbox, side: Side) -> Result<Self> {
        // A random id keeps a worker's other peers from writing into this end.
        let id = if are_shared { u64::from_ne_bytes(random()?) | 1 } else { SOLE_MAILBOX };
        let mailbox = Arc::new(mailbox);
        lock(&workers[0].mailboxes).insert(id, mailbox.clone());
        Ok(Self { workers, mailbox, id, side, ordinals: [0; MAX_RAILS] })
    }

    /// What the peer connects to. A sender must have connected first.
    pub fn address(&self) -> Result<Vec<u8>> {
        if self.id == SOLE_MAILBOX {
            return Ok(self.workers[0].address.clone());
        }
        let rails =
            self.workers.iter().zip(self.ordinals).map(|(worker, ordinal)| address_of(worker, ordinal));
        Ok(RdmaAddress { mailbox: self.id, rails: rails.collect() }.encode(&mut vec![0; MAX_FRAME])?.to_vec())
    }

    /// Makes an endpoint on each rail that both sides have, and returns them with the id of the peer's mailbox.
    pub fn connect(&mut self, address: &[u8]) -> Result<(Vec<Endpoint>, Option<u64>)> {
        if self.id == SOLE_MAILBOX {
            let (raw, _) = self.workers[0].dial(RailAddress { worker: 0, ordinal: 0, packed: address })?;
            return Ok((vec![Endpoint::new(&self.workers[0], raw)], None));
        }
        let (RdmaAddress { mailbox, rails }, mut endpoints) = (RdmaAddress::decode(address)?, Vec::new());
        for ((worker, peer), ordinal) in self.workers.iter().zip(rails).zip(&mut self.ordinals) {
            let raw;
            (raw, *ordinal) = match self.side {
                Side::Sender => worker.dial(peer)?,
                Side::Receiver => (worker.answer(peer)?, 0),
            };
            endpoints.push(Endpoint::new(worker, raw));
        }
        self.workers.truncate(endpoints.len());
        Ok((endpoints, Some(mailbox)))
    }

    /// Makes an endpoint from each worker to itself.
    pub fn connect_to_self(&self) -> Result<Vec<Endpoint>> {
        let connect = |worker| Ok(Endpoint::new(worker, Worker::dial(worker, address_of(worker, 0))?.0));
        self.workers.iter().map(connect).collect()
    }

    /// True if anything happened.
    pub fn progress(&self) -> bool {
        self.workers.iter().fold(false, |has_advanced, worker| worker.progress() | has_advanced)
    }
}

impl Drop for WorkerSlot {
    fn drop(&mut self) {
        lock(&self.workers[0].mailboxes).remove(&self.id);
    }
}

fn address_of(worker: &Worker, ordinal: u32) -> RailAddress<'_> {
    RailAddress { worker: worker.id, ordinal, packed: &worker.address }
}
