//! A connection's registered memory, and offering it to the sender.

use std::sync::Arc;

use putlane_core::greeting::Notice;
use putlane_core::handle::Exported;
use putlane_core::lane::Lane;
use putlane_core::put::Target;
use putlane_core::region::{MemoryKind, Region, RegionTable, Span};
use putlane_core::table::{Key, Slot};

use super::copies::{Attachment, Buffer, PortIndex};
use super::{Link, Message};
use crate::cuda::{Access, Allocation, Export, Shared, SharedCopier};
use crate::host::{Side, shareable};
use crate::storage::Growing;
use crate::{Error, ErrorKind, Result, Runtime, log, ucx};

pub type Regions = RegionTable<Registration, Growing<Slot<Region<Registration>>>>;

/// How far the sender has been told of a region.
enum Offer {
    /// It must stage.
    Nothing,
    /// Kept until the first receive, since a sender that is not being called does not read its socket.
    Unsent(Export),
    Sent,
    /// It has confirmed that it writes the region directly.
    Imported,
}

struct GpuMemory {
    allocation: Allocation,
    port: PortIndex,
    /// `cudaMalloc` memory, as the helper process maps it.
    in_helper: Option<(PortIndex, Attachment)>,
}

/// What the lanes keep for a region.
pub struct Registration {
    gpu: Option<GpuMemory>,
    /// Held so that its addresses cannot pass to other memory while the sender maps it.
    shareable: Option<Arc<shareable::Allocation>>,
    offer: Offer,
    /// The latest send from it.
    pub last_send: Option<u32>,
    _ucx: Option<ucx::Memory>,
}

/// Does the slow part of registering, with no lock held.
pub struct Preparer {
    runtime: Arc<Runtime>,
    ucx: Option<Arc<ucx::Context>>,
    receives: bool,
}

/// A region that only lacks its ports.
pub struct Prepared {
    region: Region<Registration>,
    gpu: Option<(Allocation, SharedCopier)>,
    helper: Option<(SharedCopier, Attachment)>,
}

impl Preparer {
    pub fn prepare(&self, span: Span, kind: MemoryKind) -> Result<Prepared> {
        if span.base == 0 && span.len > 0 {
            return Err(Error::new(ErrorKind::Argument, "the memory to register is NULL"));
        }
        let state =
            Registration { gpu: None, shareable: None, offer: Offer::Nothing, last_send: None, _ucx: None };
        let mut prepared = Prepared { region: Region { span, kind, state }, gpu: None, helper: None };
        match (kind, &self.ucx) {
            _ if span.len == 0 => {}
            (MemoryKind::Gpu, _) => self.prepare_gpu(&mut prepared)?,
            (MemoryKind::Host, Some(context)) => {
                let (memory, state) = (context.register(span)?, &mut prepared.region.state);
                if self.receives && context.takes_puts {
                    state.offer = Offer::Unsent(Export { key: memory.key()?, descriptor: None });
                }
                state._ucx = Some(memory);
            }
            (MemoryKind::Host, None) => self.prepare_shareable(&mut prepared.region)?,
        }
        Ok(prepared)
    }

    fn prepare_shareable(&self, region: &mut Region<Registration>) -> Result<()> {
        let offers = self.receives && self.runtime.settings.lanes.has(Lane::Shm);
        if let Some(allocation) = shareable::around(region.span).filter(|_| offers) {
            let export = Export { key: Shared::HOST_KEY.into(), descriptor: Some(allocation.share()?) };
            (region.state.offer, region.state.shareable) = (Offer::Unsent(export), Some(allocation));
        }
        Ok(())
    }

    fn prepare_gpu(&self, prepared: &mut Prepared) -> Result<()> {
        // NCCL rounds a user's buffer out to whole pages, so its ends may lie outside the allocation.
        let span = prepared.region.span;
        let allocation = Allocation::around(span.base.saturating_add(span.len / 2))
            .or_else(|_| Allocation::around(span.base))?;
        let access = Access { device: allocation.device, through_helper: false };
        prepared.gpu = Some((allocation, self.runtime.copier(access)?));
        let offers = self.receives && self.ucx.is_none() && self.runtime.settings.lanes.has(Lane::Cuda);
        let export = if allocation.legacy && !self.runtime.borrows_context {
            let (export, helper) =
                (allocation.export()?, self.runtime.copier(Access { through_helper: true, ..access })?);
            let memory = export.shared(allocation.origin(self.runtime.instance), allocation.span.len);
            prepared.helper = Some((helper.clone(), Attachment::new(&helper, &memory)?));
            Some(export)
        } else {
            if allocation.context != 0 && !self.runtime.borrows_context {
                log::warn(
                    "copies of managed memory wait while the application is in a call such as cudaFree",
                );
            }
            let unexported = |error| log::info(format_args!("a GPU buffer will be staged: {error}"));
            offers.then(|| allocation.export().map_err(unexported).ok()).flatten()
        };
        prepared.region.state.offer = export.filter(|_| offers).map_or(Offer::Nothing, Offer::Unsent);
        Ok(())
    }
}

impl Link {
    pub(super) fn preparer(&self) -> Preparer {
        let ucx = self.ucx.as_ref().map(|endpoint| endpoint.context().clone());
        Preparer { runtime: self.runtime.clone(), ucx, receives: self.side == Side::Receiver }
    }

    pub(super) fn register(&mut self, prepared: Prepared) -> Result<Key> {
        let Prepared { mut region, gpu, helper } = prepared;
        if let Some((allocation, copier)) = gpu {
            let access = Access { device: allocation.device, through_helper: false };
            let mut memory =
                GpuMemory { allocation, port: self.copies.open_port(access, copier)?, in_helper: None };
            if let Some((helper, attachment)) = helper {
                let port = self.copies.open_port(Access { through_helper: true, ..access }, helper)?;
                memory.in_helper = Some((port, attachment));
            }
            region.state.gpu = Some(memory);
        }
        Ok(self.regions.register(region)?)
    }

    pub(super) fn deregister(&mut self, key: Key) -> Result<Registration> {
        let registration = self.regions.deregister(key)?.state;
        if matches!(registration.offer, Offer::Sent | Offer::Imported) && self.failure().is_ok() {
            self.tell(Notice::Revoke(key), None);
        }
        Ok(registration)
    }

    /// Checks a message against its region.
    pub(super) fn resolve(&mut self, message: &Message) -> Result<Buffer> {
        let Message { span, region, .. } = *message;
        let mut buffer = Buffer { region, address: span.base, len: span.len, port: None };
        if span.len > 0
            && let Some(gpu) = &self.regions.access(region, span)?.state.gpu
        {
            (buffer.port, buffer.address) = match (&gpu.in_helper, gpu.allocation.span.offset_of(span)) {
                (Some((port, attachment)), Ok(offset)) => (Some(*port), attachment.address + offset),
                _ => (Some(gpu.port), span.base),
            };
        }
        Ok(buffer)
    }

    /// Describes a resolved receive buffer to the sender, and says whether it is sure to be written directly.
    pub(super) fn offer(&mut self, message: &Message, buffer: &Buffer) -> Result<(Target, bool)> {
        let mut target = Target { tag: message.tag, span: message.span, kind: buffer.kind(), region: 0 };
        if buffer.len == 0 {
            return Ok((target, false));
        }
        let Region { span, kind, state } = self.regions.get_mut(message.region)?;
        let (lane, allocation, buffer_id) = match (&state.gpu, &state.shareable) {
            (Some(gpu), _) => (Lane::Cuda, gpu.allocation.span, gpu.allocation.buffer_id),
            (None, Some(allocation)) => (Lane::Shm, allocation.span(), 0),
            (None, None) => (Lane::Ucx, *span, 0),
        };
        if matches!(state.offer, Offer::Nothing) || !allocation.contains(message.span) {
            return Ok((target, false));
        }
        target.region = message.region.to_bits();
        match std::mem::replace(&mut state.offer, Offer::Sent) {
            Offer::Unsent(Export { key, descriptor }) => {
                let (owner, region, mut keys) =
                    (self.runtime.instance, message.region, [&[][..]; Lane::COUNT]);
                keys[lane as usize] = &key;
                let exported =
                    Exported { owner, region, kind: *kind, span: *span, allocation, buffer_id, keys };
                self.tell(Notice::Export(exported.encode(&mut [0; 8192])?), descriptor);
            }
            Offer::Imported => {
                state.offer = Offer::Imported;
                return Ok((target, true));
            }
            Offer::Nothing | Offer::Sent => {}
        }
        Ok((target, false))
    }

    pub(super) fn note_imported(&mut self, key: Key) {
        if let Ok(Region { state: Registration { offer: offer @ Offer::Sent, .. }, .. }) =
            self.regions.get_mut(key)
        {
            *offer = Offer::Imported;
        }
    }
}
