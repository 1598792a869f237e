//! The sending path on rings: routes each message as the core chooses, and hands its pieces to the lane.

use std::time::Duration;

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::LaneId;
use putlane_core::base::table::TableKey;
use putlane_core::link::control::ControlMessage;
use putlane_core::memory::region::{MemoryKind, RegionKey};
use putlane_core::put::ring::route::{Conditions, Refusal};
use putlane_core::put::ring::{Destination, PostedBuffer, PutState, Route, SendLane, Sender};
use putlane_core::put::stream::Matching;
use putlane_platform::cuda::Direction;
use putlane_platform::host::{PullGrant, Side};
use putlane_platform::log::{self, Topic};
use putlane_platform::{Error, Result};

use super::end::{Lane, PIECES, RingEnd};
use super::ticket::{PieceTicket, RemoteBuffer, Resolution};
use crate::link::Link;
use crate::link::control::Until;
use crate::link::path::{Path, SendPath};
use crate::memory::copies::LocalBuffer;
use crate::runtime::resources::Resources;
use crate::runtime::stats::Count;

/// Sends that may be waiting for their turn.
const SENDS: usize = 256;
/// In lines: far enough that the receiver's polling does not take the line back.
const CLAIM_AHEAD: u32 = 3;

pub struct RingSender {
    protocol: Sender<RingEnd, SENDS, PIECES>,
    pub end: RingEnd,
}

impl RingSender {
    pub fn new(end: RingEnd) -> Self {
        Self { protocol: Sender::new(end.terms()), end }
    }

    /// Sends a short message inside a record. False means that it has to be sent in the usual way.
    pub fn send_inline(&mut self, message: &[u8], tag: i32) -> Result<bool> {
        // On a network, a side that finished and closed before the receive was posted could lose the record.
        let is_sent = matches!(self.end.lane, Lane::Shm(_))
            && self.protocol.send_inline(&mut self.end, message, tag)?.is_some();
        if is_sent {
            self.end.link.count_message(LaneId::Shm, message.len() as u64, None);
            self.end.segment.claim(Side::Receiver, self.protocol.word_ahead(&self.end, CLAIM_AHEAD));
        }
        Ok(is_sent)
    }

    /// Lets a receiver on this machine try to copy out of our memory.
    pub fn allow_pulls(&mut self) -> Result<()> {
        if let Lane::Shm(shm) = &mut self.end.lane
            && shm.grant.is_none()
        {
            let (grant, probe) = PullGrant::new(self.end.segment.clone())?;
            shm.grant = Some(grant);
            self.end.link.control.tell(ControlMessage::Pulls(probe), None);
        }
        Ok(())
    }

    /// Takes the number of ranks on this machine that send at the same time.
    pub fn note_neighbours(&mut self, ranks: usize) {
        let Resources { pool, cores, .. } = &*self.end.link.resources;
        if let Lane::Shm(shm) = &mut self.end.lane {
            shm.has_spare_cores = pool.thread_count() > 0 && ranks * (1 + pool.thread_count()) <= *cores;
        }
    }

    fn forget_revoked(&mut self) {
        if self.protocol.is_idle() {
            self.end.link.imports.forget_revoked(|region| match &mut self.end.lane {
                Lane::Shm(shm) => shm.cuda.forget(region),
                Lane::Ucx(ucx) => ucx.forget(region),
            });
        }
    }

    fn abandon_copies(&mut self) {
        self.end.link.copies.drain(self.protocol.abandon().filter_map(PieceTicket::local_copy));
    }
}

impl Path for RingSender {
    fn link(&mut self) -> &mut Link {
        &mut self.end.link
    }

    fn begin_call(&mut self) {
        if self.end.begin_call() {
            self.read_control(Until::Drained);
        }
    }

    fn read_control(&mut self, until: Until) {
        self.end.hear_receiver(until);
        self.forget_revoked();
    }

    fn sever(&mut self) {
        self.abandon_copies();
        self.end.sever();
    }

    fn tend(&mut self) -> Option<Duration> {
        self.end.pump(1);
        let link = &self.end.link;
        if !link.imports.is_empty() && !link.control.is_watched && link.is_idle() {
            self.end.hear_receiver(Until::Drained);
        }
        self.forget_revoked();
        self.end.next_visit()
    }

    /// Our copies into the peer's memory end before it hears of the failure.
    fn fail(&mut self, error: Error) -> Error {
        self.abandon_copies();
        let error = self.end.link.control.fail(error);
        self.sever();
        error
    }
}

impl SendPath for RingSender {
    fn send(&mut self, source: LocalBuffer, tag: i32, order: Matching) -> Result<Option<u32>> {
        let id = self.protocol.send(&mut self.end, source, source.len, tag)?;
        if id.is_none() {
            self.end.wait_for_peer()?;
            if order == Matching::Next && self.protocol.expects_other_than(tag) {
                return Err(CoreError::OutOfOrder.into());
            }
        }
        Ok(id)
    }

    fn test(&mut self, id: u32) -> Result<bool> {
        self.protocol.progress(&mut self.end)?;
        let is_done = self.protocol.is_done(id);
        if !is_done {
            self.end.wait_for_peer()?;
        }
        Ok(is_done)
    }

    fn uses(&self, _: RegionKey, last_send: u32) -> bool {
        !self.protocol.is_done(last_send)
    }

    fn linger(&mut self) {
        // The janitor has long since pushed out whatever an idle lane held.
        if let Lane::Ucx(ucx) = &mut self.end.lane
            && self.protocol.is_idle()
            && !self.end.link.is_idle()
        {
            ucx.linger();
        }
    }
}

/// Whether a message goes straight into its buffer.
enum Directness {
    Direct(LaneId, RemoteBuffer),
    Indirect(Refusal),
    /// The export, or its import, is still on its way.
    Unknown,
}

impl RingEnd {
    fn hear_receiver(&mut self, until: Until) {
        let Link { control, imports, .. } = &mut self.link;
        control.read(until, |message, descriptor| match (message, &mut self.lane) {
            (ControlMessage::Pulls(_), Lane::Shm(shm)) if shm.grant.is_some() => {
                shm.is_pulled = true;
                Ok(None)
            }
            (ControlMessage::Staging(address, keys), Lane::Ucx(ucx)) if ucx.awaits_staging() => {
                ucx.import_staging(address, keys).map(|()| None)
            }
            (_, Lane::Shm(_)) => imports.hear(message, descriptor, |_| Ok(())),
            (_, Lane::Ucx(ucx)) => imports.hear(message, descriptor, |handle| ucx.import(handle)),
        });
    }

    fn conditions(&self) -> Conditions {
        let Link { resources, fabric, copies, .. } = &self.link;
        let is_pulled = matches!(&self.lane, Lane::Shm(shm) if shm.is_pulled);
        Conditions {
            control: fabric.lane,
            enabled: resources.settings.lanes,
            polled_up_to: resources.profile.polled_up_to,
            pull_from: resources.settings.pull_from.filter(|_| is_pulled),
            has_spare_cores: matches!(&self.lane, Lane::Shm(shm) if shm.has_spare_cores),
            has_gpu: copies.home_queue().is_some(),
            has_rails: fabric.shares_workers,
        }
    }

    fn directness(&mut self, source: &LocalBuffer, target: &PostedBuffer, len: u64) -> Result<Directness> {
        let lane = match self.conditions().direct(source.kind, target, len) {
            Ok(lane) => lane,
            Err(refusal) => return Ok(Directness::Indirect(refusal)),
        };
        let region = RegionKey::from_bits(target.region);
        if self.link.imports.get_mut(region).is_none() && !self.link.control.is_watched {
            self.hear_receiver(Until::Drained);
        }
        let Link { imports, copies, control, .. } = &mut self.link;
        let Some(imported) = imports.get_mut(region) else { return Ok(Directness::Unknown) };
        let import = &imported.import;
        if import.kind != target.kind || !import.allocation.contains(target.span) {
            return Err(CoreError::Protocol("it posted a buffer outside its region").into());
        }
        let resolution = match &mut self.lane {
            Lane::Shm(shm) => shm.resolve(copies, import, source, target.span),
            Lane::Ucx(_) => {
                Resolution::Ready(RemoteBuffer { region, address: target.span.base, queue: None })
            }
        };
        match resolution {
            Resolution::Ready(place) => {
                imported.written += len;
                // Only the home queue can write it from any source, which a receiver that skips its wait relies on.
                if place.queue.is_some() && place.queue == copies.home_queue() && !imported.is_confirmed {
                    imported.is_confirmed = true;
                    control.tell(ControlMessage::Imported(region), None);
                }
                Ok(Directness::Direct(lane, place))
            }
            Resolution::Pending => Ok(Directness::Unknown),
            Resolution::Refused(error) => {
                if !std::mem::replace(&mut imported.was_refused, true) {
                    log::info(format_args!("cannot import from {}: {error}", control.peer));
                    if import.kind == MemoryKind::Gpu {
                        let line = format_args!(
                            "GPU buffers are staged through host memory, which is slower: {error}"
                        );
                        log::notice(Topic::Trouble("import"), line);
                    }
                }
                Ok(Directness::Indirect("the import was refused"))
            }
        }
    }
}

impl SendLane for RingEnd {
    type Source = LocalBuffer;
    type Place = RemoteBuffer;

    fn route(
        &mut self,
        source: &LocalBuffer,
        target: &PostedBuffer,
        len: u64,
    ) -> Result<Option<Route<RemoteBuffer>>> {
        let ((lane, route), refusal) = match self.directness(source, target, len)? {
            Directness::Unknown => return Ok(None),
            Directness::Direct(lane, place) => ((lane, Route::Direct(place)), None),
            Directness::Indirect(refusal) => {
                let conditions = self.conditions();
                if let Lane::Ucx(ucx) = &mut self.lane
                    && conditions.stages_by_put(source.kind, target.kind, len)
                    && !ucx.want_staging(&mut self.link.control)
                {
                    return Ok(None);
                }
                (conditions.indirect(source.kind, source.address, target.kind, len), Some(refusal))
            }
        };
        self.link.count_message(lane, len, refusal);
        let tally = &mut self.link.tally;
        match route {
            Route::Direct(place) if lane.is_local() && place.queue.is_none() => {
                tally.add(lane, Count::Direct, len)
            }
            Route::Pulled(_) => tally.add(lane, Count::Pulled, len),
            _ => {}
        }
        Ok(Some(route))
    }

    fn start(
        &mut self,
        source: &LocalBuffer,
        offset: u64,
        len: u64,
        to: Destination<RemoteBuffer>,
    ) -> Result<Option<PieceTicket>> {
        // The send then stays open until the loss is reported.
        if matches!(to, Destination::Direct(_)) && self.has_lost_receiver() {
            return Ok(None);
        }
        let copies = &mut self.link.copies;
        // SAFETY: `SendPath::send` is promised that the source stays valid until the send is done or severed. A direct
        // put is a whole message, whose destination was checked against its import, and that stays open while a send
        // is.
        unsafe {
            match (&mut self.lane, to) {
                (Lane::Shm(shm), Destination::Direct(place)) => shm.put(copies, source, len, place),
                (Lane::Shm(_), Destination::Staging(at)) => {
                    Ok(copies.stage(Direction::Out, source, offset, at, len)?.map(PieceTicket::Local))
                }
                (Lane::Ucx(ucx), Destination::Direct(place)) => ucx.put(copies, source, (0, len), place),
                (Lane::Ucx(ucx), Destination::Staging(at)) => ucx.stage(copies, source, offset, len, at),
            }
        }
    }

    fn poll(&mut self, ticket: &mut PieceTicket) -> Result<PutState> {
        match &mut self.lane {
            // SAFETY: the core's sender polls only the tickets that `start` gave it, and each only until it is done.
            Lane::Shm(shm) => unsafe { shm.poll(&self.link.copies, ticket) },
            Lane::Ucx(ucx) => ucx.poll(&mut self.link.copies, ticket),
        }
    }

    fn end_pulls(&mut self) {
        if let Lane::Shm(shm) = &mut self.lane {
            shm.is_pulled = false;
        }
    }
}
