//! Chooses the lane for each pair of source and destination, and makes the put.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::slice;

use putlane_core::Error as CoreError;
use putlane_core::channel::Wire;
use putlane_core::greeting::Notice;
use putlane_core::handle::Exported;
use putlane_core::import_cache::Origin;
use putlane_core::lane::Lane;
use putlane_core::put::{Destination, PutState, Route, SendLane, Target, Transport};
use putlane_core::region::{MemoryKind, Span};
use putlane_core::sync::AtomicU64;
use putlane_core::table::Key;

use super::Link;
use super::copies::{Attachment, BULK, Buffer, LocalCopy, PortIndex};
use crate::cuda::{Direction, Export, GpuCopy};
use crate::host::{HostCopy, Jobs, Mapping, Promise, copy_in_bulk};
use crate::stats::Counters;
use crate::{Error, Result, log, ucx};
use putlane_platform::os::socket::Frame;

/// A driver call costs as much as moving 250 KiB over PCIe, so DMA pieces are large.
const DMA_PIECE: u32 = 1 << 20;

/// A region that the receiver has exported.
struct Remote {
    origin: Origin,
    allocation: Span,
    export: Export,
    /// By port; `None` where the import was refused.
    imports: Vec<(PortIndex, Option<Attachment>)>,
    /// Shareable host memory, as this process maps it.
    mapping: Option<Mapping>,
    /// The bytes that were put straight into it.
    written: u64,
}

impl Drop for Remote {
    fn drop(&mut self) {
        let (written, base) = (self.written, self.allocation.base);
        if written > 0 {
            log::info(format_args!("wrote {written} bytes straight into the peer's buffer at {base:#x}"));
        }
    }
}

/// A buffer in the peer, ready for a direct put.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Host { address: u64 },
    Gpu { port: PortIndex, address: u64 },
    Ucx { region: Key, address: u64 },
}

pub enum Ticket {
    Local(LocalCopy),
    /// A copy into our own staging ring, to be sent on through UCX.
    Relayed {
        copy: LocalCopy,
        staged_at: u32,
        len: u64,
    },
    Put(ucx::Put),
}

impl Ticket {
    pub fn local_copy(self) -> Option<LocalCopy> {
        match self {
            Self::Local(copy) | Self::Relayed { copy, .. } => Some(copy),
            Self::Put(_) => None,
        }
    }
}

pub struct SendingLane {
    remotes: HashMap<Key, Remote>,
    /// Regions that are gone, but that a copy may still be writing.
    revoked: Vec<Key>,
    /// For puts into shareable memory.
    jobs: Jobs,
    /// Held while the receiver is allowed to pull.
    pub promise: Option<Promise>,
    /// The shortest message that it pulls, once it has said that it can.
    pull_from: Option<u64>,
    pub counters: Counters,
    pub link: Link,
}

impl SendingLane {
    pub fn new(link: Link) -> Self {
        Self {
            remotes: HashMap::new(),
            revoked: Vec::new(),
            jobs: Jobs::default(),
            promise: None,
            pull_from: None,
            counters: Counters::default(),
            link,
        }
    }

    pub fn has_remotes(&self) -> bool {
        !self.remotes.is_empty()
    }

    pub fn read_notices(&mut self) {
        while let Some(frame) = self.link.next_notice() {
            if let Err(cause) = self.take_notice(frame) {
                self.link.lose(cause);
            }
        }
    }

    /// No send may be open.
    pub fn forget_revoked(&mut self) {
        for region in self.revoked.drain(..) {
            self.remotes.remove(&region);
            self.link.ucx.iter_mut().for_each(|endpoint| endpoint.forget(region));
        }
    }

    fn take_notice(&mut self, frame: Frame) -> Result<()> {
        match Notice::decode(&frame.bytes)? {
            Notice::Export(bytes) => {
                let exported = Exported::decode(bytes)?;
                let Exported { owner, region, allocation, buffer_id, .. } = exported;
                let lane = match exported.kind {
                    _ if self.link.ucx.is_some() => Lane::Ucx,
                    MemoryKind::Host => Lane::Shm,
                    MemoryKind::Gpu => Lane::Cuda,
                };
                let key = exported.key(lane).filter(|_| !self.remotes.contains_key(&region));
                let key = key.ok_or(CoreError::Protocol("it exported a region twice, or without a key"))?;
                self.link.ucx.iter_mut().try_for_each(|endpoint| endpoint.import(region, key))?;
                let origin = Origin { owner, base: allocation.base, buffer_id };
                let mut export = Export { key: key.into(), descriptor: frame.descriptor };
                let mapping = export.descriptor.take_if(|_| lane == Lane::Shm).and_then(|file| {
                    let mapping = Mapping::new(file.as_fd(), allocation.len as usize);
                    mapping.map_err(|error| log_refusal(&self.link, &error)).ok()
                });
                self.remotes.insert(
                    region,
                    Remote { origin, allocation, export, imports: Vec::new(), mapping, written: 0 },
                );
            }
            Notice::Pulls(_) if self.promise.is_some() => {
                self.pull_from = self.link.runtime.settings.pull_from
            }
            Notice::Revoke(region) => self.revoked.push(region),
            _ => return Err(CoreError::Protocol("a notice that only a receiver takes").into()),
        }
        Ok(())
    }

    /// Where a direct put would go, or why there can be none. `None` while the export is still on its way.
    fn place(
        &mut self,
        source: &Buffer,
        target: &Target,
        len: u64,
    ) -> Result<Option<std::result::Result<Place, &'static str>>> {
        let port = match self.direct_port(source, target, len) {
            Ok(port) => port,
            Err(reason) => return Ok(Some(Err(reason))),
        };
        let region = Key::from_bits(target.region);
        if !self.remotes.contains_key(&region) {
            self.read_notices();
        }
        let Some(remote) = self.remotes.get_mut(&region) else { return Ok(None) };
        let offset = remote.allocation.offset_of(target.span);
        let offset = offset.map_err(|_| CoreError::Protocol("it posted a buffer outside its region"))?;
        let place = match port {
            Some(port) => remote
                .import(&mut self.link, region, port)
                .map(|base| Place::Gpu { port, address: base + offset }),
            None if self.link.ucx.is_some() => Some(Place::Ucx { region, address: target.span.base }),
            None => {
                remote.mapping.as_ref().map(|mapping| Place::Host { address: mapping.base() as u64 + offset })
            }
        };
        remote.written += place.map_or(0, |_| len);
        Ok(Some(place.ok_or("the import was refused")))
    }

    /// The GPU port of a direct put (`None` between host buffers), or why this pair must be staged.
    fn direct_port(
        &self,
        source: &Buffer,
        target: &Target,
        len: u64,
    ) -> std::result::Result<Option<PortIndex>, &'static str> {
        let runtime = &self.link.runtime;
        if self.link.ucx.is_some() {
            // UCX writes a put in no promised order, and answers each with a packet of its own.
            let is_worthwhile = target.span.len > runtime.polled_limit && len > ucx::MAX_PAYLOAD.into();
            let is_direct = source.port.is_none() && target.region != 0 && is_worthwhile;
            return if is_direct { Ok(None) } else { Err("the peer does not share PUTLANE_DIR") };
        }
        match target.kind {
            MemoryKind::Host if target.region != 0 && source.port.is_none() => Ok(None),
            MemoryKind::Host => Err("the destination is host memory"),
            _ if !runtime.settings.lanes.has(Lane::Cuda) => Err("PUTLANE_LANES lacks cuda"),
            _ if target.region == 0 => Err("the peer does not export the destination"),
            _ => source.port.or(self.link.copies.home_port()).map(Some).ok_or("this side has no GPU buffers"),
        }
    }

    pub fn count(&mut self, lane: Lane, len: u64, reason: Option<&str>) {
        let traffic = &mut self.counters[lane as usize];
        if traffic.messages == 0 {
            let reason = reason.filter(|_| lane != Lane::Ucx).map(|reason| format!(", since {reason}"));
            log::info(format_args!(
                "sending to {} on lane {}{}",
                self.link.peer,
                lane.name(),
                reason.unwrap_or_default()
            ));
        }
        traffic.messages += 1;
        traffic.bytes += len;
    }
}

impl Remote {
    /// Its address for one port's copier, mapped at first use.
    fn import(&mut self, link: &mut Link, region: Key, port: PortIndex) -> Option<u64> {
        if let Some((_, attachment)) = self.imports.iter().find(|(known, _)| *known == port) {
            return attachment.as_ref().map(|attachment| attachment.address);
        }
        let attachment = link.copies.attach(port, &self.export.shared(self.origin, self.allocation.len));
        let attachment = attachment.map_err(|error| log_refusal(link, &error));
        let address = attachment.as_ref().ok().map(|attachment| attachment.address);
        self.imports.push((port, attachment.ok()));
        if address.is_some() && Some(port) == link.copies.home_port() {
            link.tell(Notice::Imported(region), None);
        }
        address
    }
}

fn log_refusal(link: &Link, error: &Error) {
    log::info(format_args!("cannot import from {}: {error}", link.peer));
}

impl Wire for SendingLane {
    fn inbox(&self) -> &[AtomicU64] {
        self.link.inbox()
    }

    fn write(&mut self, at: usize, record: &[u64]) -> bool {
        self.link.write(at, record)
    }
}

impl Transport for SendingLane {
    type Error = Error;
    type Ticket = Ticket;

    fn flush(&mut self) -> Result<bool> {
        self.link.flush()
    }
}

impl SendLane for SendingLane {
    type Source = Buffer;
    type Place = Place;

    fn route(&mut self, source: &Buffer, target: &Target, len: u64) -> Result<Option<Route<Place>>> {
        let Some(place) = self.place(source, target, len)? else { return Ok(None) };
        let lane = match place {
            _ if self.link.ucx.is_some() => Lane::Ucx,
            Ok(Place::Host { .. }) => Lane::Shm,
            Ok(_) => Lane::Cuda,
            Err(_) => Lane::staged(source.kind(), target.kind),
        };
        self.count(lane, len, place.err());
        if matches!(place, Ok(Place::Host { .. })) {
            self.counters[lane as usize].shareable += len;
        }
        if self.pull_from.is_some_and(|least| len >= least) && lane == Lane::Shm && place.is_err() {
            self.counters[lane as usize].pulled += len;
            return Ok(Some(Route::Pulled(source.address)));
        }
        let piece = match lane {
            Lane::Ucx => ucx::MAX_PAYLOAD,
            // Small enough that both sides copy at once and from cache.
            Lane::Shm if len < BULK.into() => BULK / 2,
            Lane::Shm if len <= 256 << 10 => BULK,
            Lane::Shm => 2 * BULK,
            Lane::Cuda | Lane::CudaStaged => DMA_PIECE,
        };
        Ok(Some(place.map_or(Route::Staged { piece }, Route::Direct)))
    }

    fn start(
        &mut self,
        source: &Buffer,
        offset: u64,
        len: u64,
        to: Destination<Place>,
    ) -> Result<Option<Ticket>> {
        let (from, link) = (source.address + offset, &mut self.link);
        // SAFETY: the source was checked against its region, whose deregistration ends these copies first. A
        // direct destination was checked against its allocation, which stays mapped while a send is open.
        unsafe {
            Ok(match (to, &mut link.ucx) {
                (Destination::Direct(Place::Host { address }), _) => {
                    let stores = link.runtime.stores_into(len, false);
                    let copy = HostCopy {
                        to: address as *mut u8,
                        from: from as *const u8,
                        len: len as usize,
                        stores,
                    };
                    copy_in_bulk(link.runtime.copy_pool(), &mut self.jobs, copy);
                    Some(Ticket::Local(LocalCopy::Finished))
                }
                (Destination::Direct(Place::Gpu { port, address }), _) => {
                    let direction = if source.port.is_some() { Direction::Across } else { Direction::In };
                    link.copies
                        .start_on_gpu(port, GpuCopy { to: address, from, len, direction })?
                        .map(Ticket::Local)
                }
                (Destination::Direct(Place::Ucx { region, address }), endpoint) => {
                    let put = endpoint
                        .as_mut()
                        .map(|ucx| ucx.put(from as *const u8, len as usize, region, address));
                    put.transpose()?.map(Ticket::Put)
                }
                (Destination::Staging(staged_at), Some(endpoint)) if source.port.is_none() => {
                    let payload = slice::from_raw_parts(from as *const u8, len as usize);
                    endpoint.add_payload(staged_at, payload).then_some(Ticket::Local(LocalCopy::Finished))
                }
                (Destination::Staging(staged_at), endpoint) => {
                    let relayed = endpoint.is_some();
                    let copy = link.copies.stage(Direction::Out, source, offset, staged_at, len)?;
                    copy.map(|copy| {
                        if relayed { Ticket::Relayed { copy, staged_at, len } } else { Ticket::Local(copy) }
                    })
                }
            })
        }
    }

    fn poll(&mut self, ticket: &mut Ticket) -> Result<PutState> {
        let link = &mut self.link;
        let is_done = match (ticket, &mut link.ucx) {
            (Ticket::Local(copy), _) => link.copies.is_done(*copy)?,
            (Ticket::Put(put), Some(endpoint)) => return Ok(endpoint.poll(put)),
            (&mut Ticket::Relayed { copy, staged_at, len }, Some(endpoint)) => {
                let staged = link.segment.staging(staged_at, len)?;
                // SAFETY: the range was checked, and once the copy is done nothing writes it until its credit returns.
                link.copies.is_done(copy)?
                    && endpoint.add_payload(staged_at, unsafe { slice::from_raw_parts(staged, len as usize) })
            }
            (_, None) => false,
        };
        Ok(if is_done { PutState::Done } else { PutState::Pending })
    }
}
