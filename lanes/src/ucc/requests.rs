//! Our requests. `ucc_collective_test` is inline, so to the application each is the address of a status word.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use putlane_core::ucc::schedule::Exchange;
use putlane_core::ucc::status::{self, Status};
use putlane_platform::{Error, Result};

use super::handles::{Address, AddressMap};

/// `ucc_coll_callback_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Callback {
    pub function: Option<unsafe extern "C" fn(Address, Status)>,
    pub data: Address,
}

/// All that a request needs of its arguments.
#[derive(Clone, Copy, Default)]
pub struct Plan {
    pub exchange: Exchange,
    /// The ordinals of the GPUs that hold its source and its target.
    pub gpus: [Option<i32>; 2],
    pub is_persistent: bool,
    pub timeout: Option<Duration>,
    pub callback: Callback,
}

/// A request's status word. It is never freed, so a finalized request is still known for ours.
#[derive(Clone, Copy)]
pub struct StatusWord(&'static AtomicI32);

impl StatusWord {
    #[inline]
    pub fn get(self) -> Status {
        self.0.load(Ordering::Relaxed)
    }

    /// Publishes the received data to a thread that polls the word.
    #[inline]
    pub fn set(self, status: Status) {
        self.0.store(status, Ordering::Release);
    }
}

/// A collective between init and finalize.
#[derive(Default)]
pub struct UccRequest {
    pub team: Address,
    /// Its number among the team's collectives that we run. That is the same on every rank.
    pub label: u64,
    pub plan: Plan,
    /// Why it can never be posted again.
    pub poison: Option<Error>,
}

/// Slots are used again, so that a steady stream of collectives allocates nothing.
pub struct RequestSlot {
    pub status: StatusWord,
    /// The ids of the request's target mappings.
    targets: Vec<u64>,
    /// It is filled in place, since moving it would cost a short collective more than its checks do.
    request: UccRequest,
    is_live: bool,
}

impl RequestSlot {
    /// The request, if UCC's rules let it be posted.
    #[inline]
    pub fn postable(&self) -> Result<&UccRequest> {
        let request = self.is_live.then_some(&self.request).ok_or_else(finalized)?;
        status::check_post(self.status.get(), request.plan.is_persistent)?;
        request.poison.as_ref().map_or(Ok(request), |poison| Err(poison.clone()))
    }
}

#[derive(Default)]
pub struct Requests {
    slots: AddressMap<RequestSlot>,
    vacant: VecDeque<Address>,
}

impl Requests {
    /// Has `make` fill in every field of a request and list its target mappings, and keeps it if `make` says so.
    #[inline]
    pub fn insert(
        &mut self,
        make: impl FnOnce(&mut UccRequest, &mut Vec<u64>) -> Result<bool>,
    ) -> Result<Option<Address>> {
        let address = match self.vacant.front() {
            Some(&address) => address,
            None => self.add_slot(),
        };
        let slot = self.slots.get_mut(&address).ok_or_else(finalized)?;
        slot.targets.clear();
        slot.is_live = make(&mut slot.request, &mut slot.targets)?;
        if !slot.is_live {
            return Ok(None);
        }
        slot.status.set(status::INITIALIZED);
        Ok(self.vacant.pop_front())
    }

    /// `None` if the request is libucc's.
    #[inline]
    pub fn get(&self, request: Address) -> Option<&RequestSlot> {
        self.slots.get(&request)
    }

    /// False if the request is libucc's.
    #[inline]
    pub fn finalize(&mut self, request: Address) -> Result<bool> {
        let Some(slot) = self.slots.get_mut(&request) else { return Ok(false) };
        status::check_finalize(slot.status.get())?;
        if !slot.is_live {
            return Err(finalized());
        }
        slot.is_live = false;
        self.vacant.push_back(request);
        Ok(true)
    }

    /// Every request, with the ids of its target mappings.
    pub fn live(&mut self) -> impl Iterator<Item = (&mut UccRequest, &[u64])> {
        self.slots.values_mut().filter(|slot| slot.is_live).map(|slot| (&mut slot.request, &slot.targets[..]))
    }

    #[cold]
    fn add_slot(&mut self) -> Address {
        let word = Box::leak(Box::new(AtomicI32::new(status::INVALID_PARAM)));
        let address = word.as_ptr() as Address;
        let slot = RequestSlot {
            status: StatusWord(word),
            targets: Vec::new(),
            request: UccRequest::default(),
            is_live: false,
        };
        self.slots.insert(address, slot);
        self.vacant.push_back(address);
        address
    }
}

#[cold]
fn finalized() -> Error {
    Error::argument("the request has already been finalized")
}
