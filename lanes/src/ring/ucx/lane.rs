//! One end of a connection on `ucx`.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::LaneId;
use putlane_core::link::control::ControlMessage;
use putlane_core::memory::export::MemoryHandle;
use putlane_core::memory::region::{MemoryKind, RegionKey, Span};
use putlane_core::put::ring::PutState;
use putlane_core::put::ring::packet::Entry;
use putlane_core::put::ring::rdma::keys;
use putlane_core::put::ring::route::NETWORK_PIECE;
use putlane_platform::cuda::Direction;
use putlane_platform::host::{Segment, Side};
use putlane_platform::{Error, Result};

use super::bounce::BounceBuffer;
use super::endpoint::{CLOSE_LIMIT, Endpoint};
use super::fabric::UcxFabric;
use super::mailbox::Mailbox;
use super::packet_sender::PacketSender;
use super::rails::RailEndpoints;
use super::registrations::Registration;
use super::slot::WorkerSlot;
use crate::link::control::Control;
use crate::memory::copies::{Copies, LocalBuffer, LocalCopy};
use crate::ring::ticket::{PieceTicket, RemoteBuffer};

const SEVERED: CoreError = CoreError::Stale("UCX endpoint");
/// Stands for the peer's staging ring among its regions.
const STAGING: RegionKey = RegionKey::NONE;

/// The fields are in the order in which they must be dropped.
pub struct UcxLane {
    /// `None` until it is connected, and once it is severed.
    rails: Option<RailEndpoints>,
    /// A receiver's endpoints to its own workers, from its first flush on.
    loopback: Vec<Endpoint>,
    /// `None` once it is severed.
    slot: Option<WorkerSlot>,
    packets: PacketSender,
    /// A sender's, from the first put that needs it.
    bounce: Option<BounceBuffer>,
    /// A receiver's staging ring, once the sender wants to put there.
    own_staging: Option<Registration>,
    /// On a sender: whether it has asked for that ring, and where it lies once the receiver has answered.
    wants_staging: bool,
    peer_staging: Option<u64>,
    segment: Arc<Segment>,
    fabric: Arc<UcxFabric>,
}

impl UcxLane {
    pub fn new(fabric: Arc<UcxFabric>, segment: Arc<Segment>, side: Side) -> Result<Self> {
        let mailbox = Mailbox::new(segment.clone(), side);
        let slot = WorkerSlot::new(fabric.workers(side)?, fabric.id.shares_workers, mailbox, side)?;
        Ok(Self {
            rails: None,
            loopback: Vec::new(),
            slot: Some(slot),
            packets: PacketSender::new(),
            bounce: None,
            own_staging: None,
            wants_staging: false,
            peer_staging: None,
            segment,
            fabric,
        })
    }

    fn staging_ring(&self) -> Result<Span> {
        let len = self.segment.staging_bytes().into();
        Ok(Span { base: self.segment.staging(0, len)? as u64, len })
    }

    fn import_keys(&mut self, region: RegionKey, list: &[u8]) -> Result<()> {
        let endpoints = self.rails.iter_mut().flat_map(|rails| &mut rails.endpoints);
        for (rail, endpoint) in endpoints.enumerate() {
            endpoint.import(
                region,
                if self.fabric.id.shares_workers { keys::of_rail(list, rail)? } else { list },
            )?;
        }
        Ok(())
    }

    /// Starts to put `len` bytes from `offset` in a source of any kind.
    ///
    /// # Safety
    /// The source must stay valid, and the place's import open, until the ticket is done or abandoned.
    pub unsafe fn put(
        &mut self,
        copies: &mut Copies,
        source: &LocalBuffer,
        (offset, len): (u64, u64),
        to: RemoteBuffer,
    ) -> Result<Option<PieceTicket>> {
        let (part, ring) = (Span { base: source.base + offset, len }, self.staging_ring()?);
        let (UcxFabric { id, contexts, registrations, .. }, rails) =
            (&*self.fabric, self.rails.as_mut().ok_or(SEVERED)?);
        // Without rails, UCX finds the registration in its own cache.
        let registration = if id.shares_workers { registrations.around(part, source.kind) } else { None };
        if registration.is_some() || source.kind == MemoryKind::Host {
            // SAFETY: the caller keeps the source valid and the import open, and the part is registered or in host
            // memory.
            return Ok(unsafe { rails.put(part, registration.as_deref(), to) }?.map(PieceTicket::OnRails));
        }
        let bounce = match &mut self.bounce {
            Some(bounce) => bounce,
            None => self
                .bounce
                .insert(BounceBuffer::new(ring, Registration::new(contexts, ring, MemoryKind::Host)?)),
        };
        // SAFETY: the caller keeps the source valid and the import open, and severing waits for the copies.
        let number = unsafe { bounce.begin(source, offset, len, to) };
        bounce.advance(rails, copies)?;
        Ok(number.map(PieceTicket::Numbered))
    }

    /// True if anything happened.
    fn progress(&mut self) -> bool {
        let Some(slot) = &self.slot else { return false };
        let has_advanced = slot.progress();
        if let Some(rails) = &mut self.rails
            && slot.mailbox.is_asked.load(Relaxed)
            && self.packets.signal(rails.first(), Entry::Answer)
        {
            slot.mailbox.is_asked.store(false, Relaxed);
        }
        has_advanced
    }

    fn fault(&self) -> Option<&Error> {
        self.slot.as_ref()?.mailbox.fault.get().or(self.rails.as_ref()?.fault())
    }

    /// What the peer needs for [`Self::connect`]. A sender asks only after it has connected.
    pub fn address(&mut self) -> Result<Vec<u8>> {
        self.slot.as_ref().ok_or(SEVERED)?.address()
    }

    /// Makes the endpoints to a peer, which must have been admitted.
    pub fn connect(&mut self, address: &[u8]) -> Result<()> {
        let (endpoints, mailbox) = self.slot.as_mut().ok_or(SEVERED)?.connect(address)?;
        if let Some(mailbox) = mailbox {
            self.packets.address_to(mailbox);
        }
        self.rails = Some(RailEndpoints::new(endpoints, &self.fabric.speeds));
        Ok(())
    }

    pub fn write_record(&mut self, at: usize, record: &[u64]) -> bool {
        self.rails.is_some() && self.packets.add_record(at, record)
    }

    /// Pushes out what was held back to go together. True once no record waits on this side.
    pub fn flush(&mut self) -> bool {
        self.rails.as_mut().is_none_or(|rails| self.packets.flush(rails.first()))
    }

    /// Sends and receives, for at most so many rounds. It returns why the peer can no longer be reached, if it cannot.
    pub fn pump(&mut self, rounds: usize) -> Option<&Error> {
        for _ in 0..rounds {
            if !self.progress() {
                break;
            }
        }
        self.fault()
    }

    /// Whether UCX carries it on one TCP socket, which takes a core to read.
    pub fn is_one_socket(&self) -> bool {
        self.slot.is_some() && self.fabric.contexts[0].is_one_socket
    }

    /// Takes in the key of a region that the peer has exported.
    pub fn import(&mut self, handle: &MemoryHandle) -> Result<()> {
        handle.key(LaneId::Ucx).map_or(Ok(()), |list| self.import_keys(handle.region, list))
    }

    /// Lets go of an imported region, which no put may still be using.
    pub fn forget(&mut self, region: RegionKey) {
        for endpoint in self.rails.iter_mut().flat_map(|rails| &mut rails.endpoints) {
            endpoint.forget(region);
        }
    }

    /// Lets the sender put into the staging ring, and returns that ring's address and keys.
    pub fn export_staging(&mut self, copies: &Copies) -> Result<(u64, Vec<u8>)> {
        let ring = self.staging_ring()?;
        // The adapter would go on writing the old pages of a ring that has been trimmed.
        copies.keep_warm();
        let registration = Registration::new(&self.fabric.contexts, ring, MemoryKind::Host)?;
        Ok((ring.base, self.own_staging.insert(registration).keys()))
    }

    /// Whether pieces can be put into the receiver's staging ring yet. The first call asks for its keys.
    pub fn want_staging(&mut self, control: &mut Control) -> bool {
        if !std::mem::replace(&mut self.wants_staging, true) {
            control.tell(ControlMessage::StagingWanted, None);
        }
        self.peer_staging.is_some()
    }

    /// Whether the receiver owes the keys of its staging ring.
    pub fn awaits_staging(&self) -> bool {
        self.wants_staging && self.peer_staging.is_none()
    }

    /// Takes in the address and the keys of the receiver's staging ring.
    pub fn import_staging(&mut self, address: u64, keys: &[u8]) -> Result<()> {
        self.import_keys(STAGING, keys)?;
        self.peer_staging = Some(address);
        Ok(())
    }

    /// Starts to copy `len` bytes from `offset` in the source to `staged_at` in the peer's staging ring.
    ///
    /// # Safety
    /// The source must stay valid until the ticket is done or abandoned.
    pub unsafe fn stage(
        &mut self,
        copies: &mut Copies,
        source: &LocalBuffer,
        offset: u64,
        len: u64,
        staged_at: u32,
    ) -> Result<Option<PieceTicket>> {
        let is_on_gpu = source.kind == MemoryKind::Gpu;
        if let Some(ring) = self.peer_staging.filter(|_| is_on_gpu || len > NETWORK_PIECE.into()) {
            let to =
                RemoteBuffer { region: STAGING, address: ring.wrapping_add(staged_at.into()), queue: None };
            // SAFETY: the caller keeps the source valid, and the peer's adapter checks the address against the key.
            return unsafe { self.put(copies, source, (offset, len), to) };
        }
        if is_on_gpu {
            // SAFETY: the caller keeps the source valid until the ticket, which holds this copy, has ended.
            let copy = unsafe { copies.stage(Direction::Out, source, offset, staged_at, len) }?;
            return Ok(copy.map(|copy| PieceTicket::Bounced { copy, staged_at, len }));
        }
        // SAFETY: the caller keeps the source valid, and it is host memory.
        let payload = unsafe { slice::from_raw_parts((source.address + offset) as *const u8, len as usize) };
        let endpoint = self.rails.as_mut().ok_or(SEVERED)?.first();
        Ok(self
            .packets
            .add_payload(endpoint, staged_at, payload)
            .then_some(PieceTicket::Local(LocalCopy::Finished)))
    }

    /// Advances a put or a staged piece.
    pub fn poll(&mut self, copies: &mut Copies, ticket: &PieceTicket) -> Result<PutState> {
        let rails = self.rails.as_mut().ok_or(SEVERED)?;
        let is_done = match *ticket {
            PieceTicket::OnRails(marks) => return Ok(rails.state(marks)),
            PieceTicket::Numbered(number) => {
                let bounce = self.bounce.as_mut().ok_or(CoreError::Stale("ticket"))?;
                bounce.advance(rails, copies)?;
                bounce.is_done(number)
            }
            PieceTicket::Bounced { copy, staged_at, len } => {
                let staged = self.segment.staging(staged_at, len)?;
                // SAFETY: the range was checked, and once the copy is done nothing writes it until its credit returns.
                let payload = || unsafe { slice::from_raw_parts(staged, len as usize) };
                copies.is_done(copy)? && self.packets.add_payload(rails.first(), staged_at, payload())
            }
            PieceTicket::Local(_) | PieceTicket::Stepwise(_) | PieceTicket::Flush(_) => true,
        };
        Ok(if is_done { PutState::Done } else { PutState::Pending })
    }

    /// Starts a flush of a GPU buffer, unless no adapter can have written it.
    /// An adapter's read of GPU memory returns only after its earlier writes there have landed.
    pub fn start_gpu_flush(&mut self, buffer: Span) -> Result<Option<u32>> {
        let Some(registration) = self.fabric.registrations.around(buffer, MemoryKind::Gpu) else {
            return Ok(None);
        };
        if self.loopback.is_empty() {
            self.loopback = self.slot.as_ref().ok_or(SEVERED)?.connect_to_self()?;
        }
        if !self.loopback.iter().all(Endpoint::has_room) {
            return Err(CoreError::Full("queue of flushes").into());
        }
        for (endpoint, memory) in self.loopback.iter_mut().zip(&registration.memory) {
            endpoint.read_back(memory, buffer.base)?;
        }
        // Every flush takes one operation on each rail, so their marks agree.
        Ok(Some(self.loopback[0].mark()))
    }

    pub fn is_gpu_flushed(&mut self, flush: u32) -> Result<bool> {
        self.slot.as_ref().ok_or(SEVERED)?;
        if let Some(fault) = self.loopback.iter().find_map(Endpoint::fault) {
            return Err(fault.clone().during("flushing GPU memory"));
        }
        Ok(self.loopback.iter_mut().all(|endpoint| endpoint.state(flush) == PutState::Done))
    }

    /// Gives back the memory that an idle connection does not need.
    pub fn trim(&mut self) {
        if let Some(rails) = &mut self.rails {
            self.packets.trim(rails.first());
        }
    }

    /// Waits briefly until the peer has had every packet. UCX's own flush would log an error if the peer closed first.
    pub fn linger(&mut self) {
        let (deadline, mut has_asked) = (Instant::now() + CLOSE_LIMIT, false);
        // Until a packet has come, the sender knows of no receive, so no data is on its way.
        while self.fault().is_none()
            && Instant::now() < deadline
            && let (Some(WorkerSlot { mailbox, .. }), Some(rails)) = (&self.slot, &mut self.rails)
            && mailbox.has_heard()
            && !mailbox.is_answered.load(Relaxed)
        {
            has_asked = has_asked || self.packets.signal(rails.first(), Entry::Question);
            self.packets.flush(rails.first());
            if !self.progress() {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
    }

    /// Cuts the lane without the peer's help. It reads no source afterwards, and lands none of the peer's puts.
    pub fn sever(&mut self, copies: &mut Copies) {
        self.rails = None;
        self.loopback.clear();
        self.slot = None;
        if let Some(bounce) = self.bounce.take() {
            copies.drain(bounce.open_copies());
        }
    }
}
