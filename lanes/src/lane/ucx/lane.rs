//! UCX behind the traits of a lane.

use std::slice;
use std::sync::{Arc, Mutex};

use putlane_core::Error as CoreError;
use putlane_core::export::MemoryHandle;
use putlane_core::lanes::LaneId;
use putlane_core::put::PutState;
use putlane_core::region::Span;
use putlane_core::table::Key;
use putlane_platform::cuda::Direction;
use putlane_platform::devices::Device;
use putlane_platform::host::{Segment, Side};
use putlane_platform::settings::Settings;
use putlane_platform::ucx::Context;
use putlane_platform::{Error, Result};

use super::endpoint::{Endpoint, Put};
use crate::copies::{Copies, LocalBuffer, LocalCopy};
use crate::lane::interface::{Fabric, Lane, Place, Resolution, Ticket};
use crate::memory::{Exporter, FabricId, Import, LaneKey, LocalMemory, Role};

/// As many as a sender can have in flight.
const PUTS: usize = 64;
const SEVERED: CoreError = CoreError::Stale("UCX endpoint");

pub struct UcxFabric {
    id: FabricId,
    context: Arc<Context>,
}

impl UcxFabric {
    pub fn new(id: FabricId, device: &Device, settings: &Settings) -> Result<Self> {
        Ok(Self { id, context: Context::new(device, settings)? })
    }
}

impl Exporter for UcxFabric {
    fn id(&self) -> FabricId {
        self.id
    }

    /// A source is registered too, so that UCX finds it in its cache at each put.
    fn extent(&self, memory: &LocalMemory, _: Role) -> Option<Span> {
        memory.gpu.is_none().then_some(memory.span)
    }

    fn make_key(&self, memory: &LocalMemory) -> Result<Option<LaneKey>> {
        let registration = self.context.register(memory.span)?;
        let bytes = if self.context.takes_puts { registration.key()? } else { Vec::new() };
        let _registration = Some(Box::new(Mutex::new(registration)) as Box<dyn Send + Sync>);
        Ok(Some(LaneKey { lane: LaneId::Ucx, bytes, descriptor: None, _registration }))
    }
}

impl Fabric for UcxFabric {
    fn open(&self, segment: Arc<Segment>, side: Side) -> Result<Box<dyn Lane>> {
        let endpoint = Some(Endpoint::new(self.context.clone(), segment.clone(), side)?);
        Ok(Box::new(UcxLane { puts: [const { None }; PUTS], endpoint, segment }))
    }
}

struct UcxLane {
    /// They must be dropped before the endpoint.
    puts: [Option<Put>; PUTS],
    /// `None` once severed.
    endpoint: Option<Endpoint>,
    segment: Arc<Segment>,
}

impl UcxLane {
    fn endpoint(&mut self) -> Result<&mut Endpoint> {
        Ok(self.endpoint.as_mut().ok_or(SEVERED)?)
    }
}

impl Lane for UcxLane {
    fn address(&mut self) -> Result<Vec<u8>> {
        self.endpoint()?.address()
    }

    fn connect(&mut self, address: &[u8]) -> Result<()> {
        self.endpoint()?.connect(address)
    }

    fn write_record(&mut self, at: usize, record: &[u64]) -> bool {
        self.endpoint.as_mut().is_some_and(|endpoint| endpoint.add_record(at, record))
    }

    fn flush(&mut self) -> bool {
        self.endpoint.as_mut().is_none_or(Endpoint::flush)
    }

    fn holds_output(&self) -> bool {
        self.endpoint.is_some()
    }

    fn pump(&mut self, rounds: usize) -> Option<&Error> {
        let endpoint = self.endpoint.as_mut()?;
        for _ in 0..rounds {
            if !endpoint.progress() {
                break;
            }
        }
        endpoint.fault()
    }

    fn gains_from_offload(&self) -> bool {
        self.endpoint.as_ref().is_some_and(|endpoint| endpoint.context().is_one_socket)
    }

    fn import(&mut self, handle: &MemoryHandle) -> Result<()> {
        match (handle.key(LaneId::Ucx), &mut self.endpoint) {
            (Some(rkey), Some(endpoint)) => endpoint.import(handle.region, rkey),
            _ => Ok(()),
        }
    }

    fn forget(&mut self, region: Key) {
        if let Some(endpoint) = &mut self.endpoint {
            endpoint.forget(region);
        }
    }

    fn resolve<'a>(
        &'a mut self,
        _: &Copies,
        import: &'a Import,
        _: &LocalBuffer,
        target: Span,
    ) -> Resolution<'a> {
        Resolution::Ready(Place { region: import.region, address: target.base, queue: None })
    }

    unsafe fn put(
        &mut self,
        _: &mut Copies,
        source: &LocalBuffer,
        len: u64,
        to: Place,
    ) -> Result<Option<Ticket>> {
        let Some(number) = self.puts.iter().position(Option::is_none) else { return Ok(None) };
        // SAFETY: the caller's promise.
        let put = unsafe {
            self.endpoint()?.put(source.address as *const u8, len as usize, to.region, to.address)
        }?;
        self.puts[number] = Some(put);
        Ok(Some(Ticket::Numbered(number)))
    }

    unsafe fn stage(
        &mut self,
        copies: &mut Copies,
        source: &LocalBuffer,
        offset: u64,
        len: u64,
        staged_at: u32,
    ) -> Result<Option<Ticket>> {
        if source.queue.is_some() {
            // SAFETY: the caller's promise.
            let copy = unsafe { copies.stage(Direction::Out, source, offset, staged_at, len) }?;
            return Ok(copy.map(|copy| Ticket::Bounced { copy, staged_at, len }));
        }
        // SAFETY: the caller's promise, and the source is host memory.
        let payload = unsafe { slice::from_raw_parts((source.address + offset) as *const u8, len as usize) };
        Ok(self.endpoint()?.add_payload(staged_at, payload).then_some(Ticket::Local(LocalCopy::Finished)))
    }

    unsafe fn poll(&mut self, copies: &Copies, ticket: &mut Ticket) -> Result<PutState> {
        let endpoint = self.endpoint.as_mut().ok_or(SEVERED)?;
        match *ticket {
            Ticket::Numbered(number) => {
                let state = endpoint.poll(self.puts[number].as_mut().ok_or(CoreError::Stale("ticket"))?);
                if state == PutState::Done {
                    self.puts[number] = None;
                }
                Ok(state)
            }
            Ticket::Bounced { copy, staged_at, len } => {
                let staged = self.segment.staging(staged_at, len)?;
                // SAFETY: the range was checked, and once the copy is done nothing writes it until its credit returns.
                let is_done = copies.is_done(copy)?
                    && endpoint
                        .add_payload(staged_at, unsafe { slice::from_raw_parts(staged, len as usize) });
                Ok(if is_done { PutState::Done } else { PutState::Pending })
            }
            Ticket::Local(_) | Ticket::Stepwise(_) => Ok(PutState::Done),
        }
    }

    fn trim(&mut self) {
        if let Some(endpoint) = &mut self.endpoint {
            endpoint.trim();
        }
    }

    fn linger(&mut self) {
        if let Some(endpoint) = &mut self.endpoint {
            endpoint.drain();
        }
    }

    fn sever(&mut self) {
        self.puts.fill_with(|| None);
        self.endpoint = None;
    }
}
