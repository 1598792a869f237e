//! Memory of this process that the other members may put into.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use putlane_core::handle::Exported;
use putlane_core::lane::Lane;
use putlane_core::region::{MemoryKind, Span};
use putlane_core::table::Key;

use super::{Group, invalid, memory};
use crate::cuda::{Allocation, Export, GpuBuffer, Shared};
use crate::storage::GrowingTable;
use crate::{Result, log, shareable};

pub type Locals = GrowingTable<Local>;

/// What a peer on this machine needs to map a region.
struct Loan {
    lane: Lane,
    allocation: Span,
    buffer_id: u64,
    export: Export,
}

pub struct Local {
    pub span: Span,
    pub kind: MemoryKind,
    /// For our own imports of it.
    pub is_gone: Arc<AtomicBool>,
    loan: Option<Loan>,
    /// Our own allocations stay while they are registered, even if the caller frees them.
    _shareable: Option<Arc<shareable::Allocation>>,
    _on_gpu: Option<Arc<GpuBuffer>>,
}

impl Local {
    /// Finds out what kind of memory this is. It may call into the caller's CUDA context.
    pub fn new(group: &Group, span: Span) -> Result<Self> {
        if span.base == 0 || span.len == 0 || span.base.checked_add(span.len).is_none() {
            return Err(invalid(format_args!("{} bytes at {:#x} cannot be registered", span.len, span.base)));
        }
        let (lanes, kind) = (group.runtime.settings.lanes, MemoryKind::Host);
        let mut local =
            Self { span, kind, is_gone: Arc::default(), loan: None, _shareable: None, _on_gpu: None };
        if memory::is_host(span) {
            local._shareable = shareable::around(span);
            if let Some(allocation) = local._shareable.as_ref().filter(|_| lanes.has(Lane::Shm)) {
                let export = Export { key: Shared::HOST_KEY.into(), descriptor: Some(allocation.share()?) };
                local.loan =
                    Some(Loan { lane: Lane::Shm, allocation: allocation.span(), buffer_id: 0, export });
            }
            return Ok(local);
        }
        let allocation = gpu_allocation(span).map_err(|error| {
            let Span { base, len } = span;
            invalid(format_args!(
                "{len} bytes at {base:#x} are not writable host memory, nor GPU memory: {error}"
            ))
        })?;
        group.start_gpu(&allocation)?;
        (local.kind, local._on_gpu) = (MemoryKind::Gpu, memory::gpu_buffer_at(allocation.span.base));
        if lanes.has(Lane::Cuda) && allocation.span.contains(span) {
            let export =
                allocation.export().map_err(|error| log::info(format_args!("not exported: {error}")));
            let Allocation { span: allocation, buffer_id, .. } = allocation;
            local.loan = export.ok().map(|export| Loan { lane: Lane::Cuda, allocation, buffer_id, export });
        }
        Ok(local)
    }

    /// Its handle. Only with `lends` does that have a key, and perhaps a descriptor to go with it.
    pub fn export(&self, owner: u64, region: Key, lends: bool) -> (Exported<'_>, Option<OwnedFd>) {
        let Self { span, kind, .. } = *self;
        let mut handle =
            Exported { owner, region, kind, span, allocation: span, buffer_id: 0, keys: Default::default() };
        let Some(loan) = self.loan.as_ref().filter(|_| lends) else { return (handle, None) };
        (handle.allocation, handle.buffer_id) = (loan.allocation, loan.buffer_id);
        handle.keys[loan.lane as usize] = &loan.export.key;
        // Without its descriptor the import is refused, and the puts are relayed.
        (handle, loan.export.descriptor.as_ref().and_then(|descriptor| descriptor.try_clone().ok()))
    }

    /// The addresses of these offsets.
    pub fn place(&self, offsets: Span) -> Result<Span> {
        Span { base: 0, len: self.span.len }.offset_of(offsets)?;
        Ok(Span { base: self.span.base + offsets.base, len: offsets.len })
    }
}

/// The allocation at the start of a range of GPU memory. Only VMM memory may run on into others.
pub fn gpu_allocation(span: Span) -> Result<Allocation> {
    let first = Allocation::around(span.base)?;
    if !first.span.contains(span) {
        let last = Allocation::around(span.base.saturating_add(span.len - 1));
        if first.legacy || !last.is_ok_and(|last| !last.legacy) {
            first.span.offset_of(span)?;
        }
    }
    Ok(first)
}
