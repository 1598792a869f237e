//! Our requests. `ucc_collective_test` is inline, so to the application each is the address of a status word.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicI32, Ordering};

use putlane_platform::{Error, Result};

use crate::abi::{self, Address, Status};
use crate::invalid;
use crate::plan::Plan;

/// A request's status word. It is never freed, so a finalized request is still known for ours.
#[derive(Clone, Copy)]
pub struct StatusWord(&'static AtomicI32);

impl StatusWord {
    pub fn get(self) -> Status {
        self.0.load(Ordering::Relaxed)
    }

    /// Publishes the received data to a thread that polls the word.
    pub fn set(self, status: Status) {
        self.0.store(status, Ordering::Release);
    }
}

/// A collective between init and finalize.
pub struct Request {
    pub team: Address,
    /// Its number among the team's collectives that we run. That is the same on every rank.
    pub label: u64,
    pub plan: Plan,
    /// Why it can never be posted again.
    pub doom: Option<Error>,
}

/// Slots are used again, so that a steady stream of collectives allocates nothing.
pub struct Slot {
    pub status: StatusWord,
    /// The ids of the request's target mappings.
    pub targets: Vec<u64>,
    pub request: Option<Request>,
}

impl Slot {
    /// The request, if UCC's rules let it be posted.
    pub fn postable(&self) -> Result<&Request> {
        let request = self.request.as_ref().ok_or_else(finalized)?;
        match (self.status.get(), &request.doom) {
            (abi::IN_PROGRESS, _) => Err(invalid("the request is still in flight")),
            (..abi::OK, _) => Err(invalid("the request has failed")),
            (abi::OK, _) if !request.plan.is_persistent => Err(invalid("the request is not persistent")),
            (_, Some(doom)) => Err(doom.clone()),
            (_, None) => Ok(request),
        }
    }
}

pub struct Requests {
    slots: BTreeMap<Address, Slot>,
    vacant: VecDeque<Address>,
}

impl Requests {
    pub const fn new() -> Self {
        Self { slots: BTreeMap::new(), vacant: VecDeque::new() }
    }

    /// Keeps the request that `make` returns, if any. `make` also lists its target mappings.
    pub fn insert(
        &mut self,
        make: impl FnOnce(&mut Vec<u64>) -> Result<Option<Request>>,
    ) -> Result<Option<Address>> {
        if self.vacant.is_empty() {
            let word = Box::leak(Box::new(AtomicI32::new(abi::INVALID_PARAM)));
            self.vacant.push_back(word.as_ptr() as Address);
            self.slots.insert(
                self.vacant[0],
                Slot { status: StatusWord(word), targets: Vec::new(), request: None },
            );
        }
        let Some(slot) = self.slots.get_mut(&self.vacant[0]) else { return Err(finalized()) };
        slot.targets.clear();
        slot.request = make(&mut slot.targets)?;
        if slot.request.is_none() {
            return Ok(None);
        }
        slot.status.set(abi::INITIALIZED);
        Ok(self.vacant.pop_front())
    }

    /// `None` if the request is libucc's.
    pub fn get(&self, request: Address) -> Option<&Slot> {
        self.slots.get(&request)
    }

    /// False if the request is libucc's.
    pub fn finalize(&mut self, request: Address) -> Result<bool> {
        let Some(slot) = self.slots.get_mut(&request) else { return Ok(false) };
        if slot.status.get() == abi::IN_PROGRESS {
            return Err(invalid("the request is still in flight"));
        }
        slot.request.take().ok_or_else(finalized)?;
        self.vacant.push_back(request);
        Ok(true)
    }

    /// Every request, with the ids of its target mappings.
    pub fn live(&mut self) -> impl Iterator<Item = (&mut Request, &[u64])> {
        self.slots.values_mut().filter_map(|slot| Some((slot.request.as_mut()?, &slot.targets[..])))
    }
}

fn finalized() -> Error {
    invalid("the request has already been finalized")
}
