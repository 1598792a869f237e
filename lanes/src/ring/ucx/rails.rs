//! The endpoints of one connection, one on each rail, as a single way to put.

use putlane_core::memory::region::Span;
use putlane_core::put::ring::PutState;
use putlane_core::put::ring::rdma::MAX_RAILS;
use putlane_core::put::ring::rdma::stripes::Striper;
use putlane_platform::{Error, Result};

use super::endpoint::Endpoint;
use super::registrations::Registration;
use crate::ring::ticket::{RailMarks, RemoteBuffer};

pub struct RailEndpoints {
    /// There is at least one.
    pub endpoints: Vec<Endpoint>,
    striper: Striper,
}

impl RailEndpoints {
    pub fn new(endpoints: Vec<Endpoint>, speeds: &[u32]) -> Self {
        Self { striper: Striper::new(speeds.iter().copied().take(endpoints.len())), endpoints }
    }

    /// The one that carries the packets.
    pub fn first(&mut self) -> &mut Endpoint {
        &mut self.endpoints[0]
    }

    pub fn fault(&self) -> Option<&Error> {
        self.endpoints.iter().find_map(Endpoint::fault)
    }

    /// Starts a put. `None` means "not yet".
    ///
    /// # Safety
    /// The source must lie in the registration, or else be host memory, and stay valid until the put is done or the
    /// endpoints are dropped. The destination must lie inside its region.
    pub unsafe fn put(
        &mut self,
        source: Span,
        registration: Option<&Registration>,
        to: RemoteBuffer,
    ) -> Result<Option<RailMarks>> {
        if !self.endpoints.iter().all(Endpoint::has_room) {
            return Ok(None);
        }
        for stripe in self.striper.split(source.len) {
            let part = Span { base: source.base + stripe.offset, len: stripe.len };
            let memory = registration.map(|registration| &registration.memory[stripe.rail]);
            // SAFETY: the stripe is a part of the put, whose source and destination the caller vouches for.
            unsafe { self.endpoints[stripe.rail].put(part, memory, to.region, to.address + stripe.offset) }?;
        }
        let mut marks = [0; MAX_RAILS];
        for (mark, endpoint) in marks.iter_mut().zip(&self.endpoints) {
            *mark = endpoint.mark();
        }
        Ok(Some(marks))
    }

    /// How far the slowest rail has come with a put, and with those before it.
    pub fn state(&mut self, marks: RailMarks) -> PutState {
        let states = self.endpoints.iter_mut().zip(marks).map(|(endpoint, mark)| endpoint.state(mark));
        states.fold(PutState::Done, |slowest, state| match (slowest, state) {
            (PutState::Pending, _) | (_, PutState::Done) => slowest,
            _ => state,
        })
    }
}
