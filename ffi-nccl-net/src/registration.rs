//! The memory of a connection.
//!
//! NCCL is never given a handle for a buffer of the program's, so all data passes through its own, as on Socket. Each
//! side of a send decides alone whether to use a registered buffer, and then cuts the message otherwise: if only one
//! does, most of the bytes never arrive. That also keeps a peer from ever mapping the program's memory.

use std::ffi::c_int;

use nccl_sys::Status;
use nccl_sys::net::{Opaque, PTR_CUDA, PTR_HOST};
use putlane_core::memory::region::{MemoryKind, RegistrationKey, Span};
use putlane_core::nccl::buffers::Owner;
use putlane_platform::{Error, Result, lock};

use crate::comm::Comm;
use crate::{cleared, entry, to_key, to_pointer};

pub unsafe extern "C" fn reg_mr(
    comm: Opaque,
    data: Opaque,
    size: usize,
    kind: c_int,
    memory: *mut Opaque,
) -> Status {
    entry("regMr", || {
        // SAFETY: NCCL passes a writable output and an open comm.
        let (out, comm) = unsafe { (cleared(memory, "mhandle")?, Comm::from(comm)?) };
        let kind = match kind {
            PTR_HOST => MemoryKind::Host,
            PTR_CUDA => MemoryKind::Gpu,
            _ => return Err(Error::argument(format_args!("{kind} is not a pointer type"))),
        };
        let span = Span { base: data as u64, len: size as u64 };
        // SAFETY: NCCL keeps its own memory valid until deregMr, and never names the program's in a request without a
        // handle for it.
        let register = || unsafe { comm.end.register(span, kind) };
        match comm.guard.owner_of(span, kind) {
            Owner::Nccl => *out = to_pointer(admit(comm, span, kind, register()?)?),
            Owner::Program => {}
            // NCCL takes a NULL handle for a refusal of the program's buffer, but passes it back with one of its own.
            Owner::Unknown => keep_unnamed(comm, span, register()?)?,
        }
        Ok(())
    })
}

fn admit(comm: &Comm, span: Span, kind: MemoryKind, region: RegistrationKey) -> Result<RegistrationKey> {
    if let Err(error) = comm.guard.admit_registration(span, region) {
        comm.end.abort(&error);
        comm.end.deregister(region)?;
        return Err(error);
    }
    // NCCL pins more than twice a staging ring for such a connection, so keeping the ring adds little.
    if kind == MemoryKind::Host && comm.guard.serves_collectives() {
        comm.end.keep_warm();
    }
    Ok(region)
}

/// NCCL offers the program's buffer again at each use, so a region replaces those that it overlaps.
fn keep_unnamed(comm: &Comm, span: Span, region: RegistrationKey) -> Result<()> {
    release_unnamed(comm, |old| old.overlaps(span))?;
    lock(&comm.unnamed).push((span, region));
    Ok(())
}

fn release_unnamed(comm: &Comm, is_over: impl Fn(Span) -> bool) -> Result<()> {
    let over: Vec<_> = lock(&comm.unnamed).extract_if(.., |(span, _)| is_over(*span)).collect();
    over.into_iter().try_for_each(|(_, region)| comm.end.deregister(region))
}

/// UCX takes no descriptor from its caller. It makes its own for the same addresses.
pub unsafe extern "C" fn reg_mr_dma_buf(
    comm: Opaque,
    data: Opaque,
    size: usize,
    kind: c_int,
    _offset: u64,
    _descriptor: c_int,
    memory: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's contract is the same for both calls.
    unsafe { reg_mr(comm, data, size, kind, memory) }
}

pub unsafe extern "C" fn dereg_mr(comm: Opaque, memory: Opaque) -> Status {
    entry("deregMr", || {
        // Teardown passes NULL after a failed connect.
        if comm.is_null() {
            return Ok(());
        }
        // SAFETY: NCCL passes an open comm.
        let comm = unsafe { Comm::from(comm) }?;
        // NCCL passes a NULL handle only at teardown, when no request is driven any more.
        if memory.is_null() { release_unnamed(comm, |_| true) } else { comm.end.deregister(to_key(memory)) }
    })
}
