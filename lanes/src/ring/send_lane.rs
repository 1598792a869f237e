//! The core's sender over a link: routes each message as the core chooses, and counts it.

use putlane_core::Error as CoreError;
use putlane_core::base::lanes::LaneId;
use putlane_core::base::sync::AtomicU64;
use putlane_core::base::table::Key;
use putlane_core::link::control::ControlMessage;
use putlane_core::memory::region::MemoryKind;
use putlane_core::put::ring::channel::Wire;
use putlane_core::put::ring::route::{Conditions, Refusal};
use putlane_core::put::ring::{Destination, PutState, Route, SendLane, Target, Transport};
use putlane_platform::log::{self, Topic};
use putlane_platform::{Error, Result};

use super::link::RingLink;
use crate::link::Link;
use crate::link::control::Until;
use crate::link::imports::Imports;
use crate::memory::copies::LocalBuffer;
use crate::ring::{Place, Resolution, Ticket};
use crate::runtime::stats::Count;

/// Whether a message goes straight into its buffer.
enum Directness {
    Direct(LaneId, Place),
    Indirect(Refusal),
    /// The export, or its import, is still on its way.
    Unknown,
}

/// How far the sender is with the key to the receiver's staging ring.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StagingKey {
    NotNeeded,
    Wanted,
    Imported,
}

pub struct SendingLane {
    pub imports: Imports,
    /// Whether we have let the receiver pull, and whether it has said that it can.
    pub has_granted_pulls: bool,
    is_pulled: bool,
    staging_key: StagingKey,
    pub rings: RingLink,
}

impl SendingLane {
    pub fn new(rings: RingLink) -> Self {
        Self {
            imports: Imports::default(),
            has_granted_pulls: false,
            is_pulled: false,
            staging_key: StagingKey::NotNeeded,
            rings,
        }
    }

    pub fn read_control(&mut self, until: Until) {
        let RingLink { link: Link { control, registry, .. }, lane, .. } = &mut self.rings;
        control.read(until, |message, descriptor| match message {
            ControlMessage::Pulls(_) if self.has_granted_pulls => {
                self.is_pulled = true;
                Ok(None)
            }
            ControlMessage::Staging(address, keys) if self.staging_key == StagingKey::Wanted => {
                lane.import_staging(address, keys)?;
                self.staging_key = StagingKey::Imported;
                Ok(None)
            }
            _ => self.imports.hear(registry, message, descriptor, |handle| lane.import(handle)),
        });
    }

    #[inline]
    pub fn count(&mut self, lane: LaneId, len: u64, refusal: Option<Refusal>) {
        if self.rings.link.tally.count_message(lane, len) {
            self.log_choice(lane, refusal);
        }
    }

    #[cold]
    fn log_choice(&self, lane: LaneId, refusal: Option<Refusal>) {
        // Why the peer is reached through a network was logged when the connection was made.
        let reason =
            refusal.filter(|_| lane.is_local()).map(|reason| format!(", since {reason}")).unwrap_or_default();
        log::info(format_args!(
            "sending to {} on lane {}{reason}",
            self.rings.link.control.peer,
            lane.name()
        ));
    }

    fn conditions(&self) -> Conditions {
        let resources = &self.rings.link.resources;
        Conditions {
            control: self.rings.link.control.lane,
            enabled: resources.settings.lanes,
            polled_up_to: resources.profile.polled_up_to,
            pull_from: resources.settings.pull_from.filter(|_| self.is_pulled),
            has_gpu: self.rings.link.copies.home_queue().is_some(),
            has_rails: self.rings.link.fabric.id().shares_workers,
        }
    }

    /// Whether pieces can be put into the receiver's staging ring yet.
    fn has_staging_key(&mut self) -> bool {
        if self.staging_key == StagingKey::NotNeeded {
            self.staging_key = StagingKey::Wanted;
            self.rings.link.control.tell(ControlMessage::StagingWanted, None);
        }
        self.staging_key == StagingKey::Imported
    }

    fn directness(&mut self, source: &LocalBuffer, target: &Target, len: u64) -> Result<Directness> {
        let lane = match self.conditions().direct(source.kind, target, len) {
            Ok(lane) => lane,
            Err(refusal) => return Ok(Directness::Indirect(refusal)),
        };
        let region = Key::from_bits(target.region);
        if self.imports.get_mut(region).is_none() && !self.rings.link.control.is_watched {
            self.read_control(Until::Drained);
        }
        let Some(imported) = self.imports.get_mut(region) else { return Ok(Directness::Unknown) };
        let (import, RingLink { lane: carrier, link, .. }) = (&imported.import, &mut self.rings);
        if import.kind != target.kind || !import.allocation.contains(target.span) {
            return Err(CoreError::Protocol("it posted a buffer outside its region").into());
        }
        match carrier.resolve(&link.copies, import, source, target.span) {
            Resolution::Ready(place) => {
                imported.written += len;
                // Only the home queue can write it from any source, which a receiver that skips its wait relies on.
                if place.queue.is_some() && place.queue == link.copies.home_queue() && !imported.is_confirmed
                {
                    imported.is_confirmed = true;
                    link.control.tell(ControlMessage::Imported(region), None);
                }
                Ok(Directness::Direct(lane, place))
            }
            Resolution::Pending => Ok(Directness::Unknown),
            Resolution::Refused(error) => {
                if !std::mem::replace(&mut imported.was_refused, true) {
                    log::info(format_args!("cannot import from {}: {error}", link.control.peer));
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

impl Wire for SendingLane {
    #[inline]
    fn inbox(&self) -> &[AtomicU64] {
        self.rings.inbox()
    }

    #[inline]
    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        self.rings.write(at, record)
    }
}

impl Transport for SendingLane {
    type Error = Error;
    type Ticket = Ticket;

    #[inline]
    fn flush(&mut self) -> Result<bool> {
        Ok(self.rings.flush())
    }
}

impl SendLane for SendingLane {
    type Source = LocalBuffer;
    type Place = Place;

    fn route(&mut self, source: &LocalBuffer, target: &Target, len: u64) -> Result<Option<Route<Place>>> {
        let ((lane, route), refusal) = match self.directness(source, target, len)? {
            Directness::Unknown => return Ok(None),
            Directness::Direct(lane, place) => ((lane, Route::Direct(place)), None),
            Directness::Indirect(refusal) => {
                let conditions = self.conditions();
                if conditions.stages_by_put(source.kind, target.kind, len) && !self.has_staging_key() {
                    return Ok(None);
                }
                (conditions.indirect(source.kind, source.address, target.kind, len), Some(refusal))
            }
        };
        self.count(lane, len, refusal);
        let tally = &mut self.rings.link.tally;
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
        to: Destination<Place>,
    ) -> Result<Option<Ticket>> {
        // The send then stays open until the loss is reported.
        if matches!(to, Destination::Direct(_)) && self.rings.has_lost_receiver() {
            return Ok(None);
        }
        let RingLink { lane, link: Link { copies, .. }, .. } = &mut self.rings;
        // SAFETY: the source's owner ends these copies before it lets go of the memory. A direct put is a whole message,
        // whose destination was checked against its import, and that stays open while a send is.
        unsafe {
            match to {
                Destination::Direct(place) => lane.put(copies, source, len, place),
                Destination::Staging(staged_at) => lane.stage(copies, source, offset, len, staged_at),
            }
        }
    }

    fn poll(&mut self, ticket: &mut Ticket) -> Result<PutState> {
        // SAFETY: the sender polls only this lane's tickets, and each until it is done.
        unsafe { self.rings.lane.poll(&mut self.rings.link.copies, ticket) }
    }

    fn end_pulls(&mut self) {
        self.is_pulled = false;
    }
}
