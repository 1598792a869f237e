//! Memory that is registered with a UCP context.

use std::sync::Arc;
use std::{ptr, slice};

use putlane_core::memory::region::{MemoryKind, Span};
use putlane_core::put::ring::rdma::keys;
use ucx_sys::*;

use super::blame::{self, WORKER_RINGS};
use super::config::GpuRoute;
use super::context::UcxContext;
use super::gpudirect;
use super::library::{check, library, version};
use crate::cuda::{self, GpuBuffer};
use crate::devices::Device;
use crate::{Error, ErrorKind, Result};

pub struct UcxMemory {
    context: Arc<UcxContext>,
    raw: handle,
    pub kind: MemoryKind,
    /// The key with which a peer puts into it.
    pub key: Vec<u8>,
}

// SAFETY: a registration belongs to its context, not to a thread, and UCX only reads its handle.
unsafe impl Send for UcxMemory {}
// SAFETY: UCX only reads a registration's handle.
unsafe impl Sync for UcxMemory {}

impl UcxContext {
    /// Registers memory. On a GPU that may wait for the application's CUDA context.
    pub fn register(self: &Arc<Self>, span: Span, kind: MemoryKind) -> Result<UcxMemory> {
        if kind == MemoryKind::Gpu {
            return self.register_on_gpu(span);
        }
        let map = || self.map(span, MemoryKind::Host);
        // UCX's CUDA module would also pin it for the current context, which needs that context's lock.
        let has_cuda_module = matches!(self.gpu_route, Ok(GpuRoute::DmaBuf));
        let mapped = if has_cuda_module { cuda::without_context(map) } else { map() };
        mapped.map_err(|error| if self.is_one_socket { error } else { blame::memlock(error) })
    }

    /// UCX retries for ever when a worker's rings cannot be locked, so we find out first.
    pub fn require_lockable_memory(self: &Arc<Self>) -> Result<()> {
        if !self.is_one_socket && blame::memlock_limit().is_some() {
            let trial = vec![0_u8; WORKER_RINGS];
            self.register(Span { base: trial.as_ptr() as u64, len: WORKER_RINGS as u64 }, MemoryKind::Host)?;
        }
        Ok(())
    }

    fn register_on_gpu(self: &Arc<Self>, span: Span) -> Result<UcxMemory> {
        self.gpu_route.clone()?;
        let memory = self.map(span, MemoryKind::Gpu)?;
        if !keys::reaches_adapter(&memory.key) {
            let reason = "the adapter does not take this GPU memory; check UCX_IB_GPU_DIRECT_RDMA, or load nvidia_peermem";
            return Err(Error::new(ErrorKind::System, reason));
        }
        Ok(memory)
    }

    fn map(self: &Arc<Self>, span: Span, kind: MemoryKind) -> Result<UcxMemory> {
        let params = ucp_mem_map_params_t {
            field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address: span.base as handle,
            length: span.len as usize,
            memory_type: if kind == MemoryKind::Gpu { UCS_MEMORY_TYPE_CUDA } else { UCS_MEMORY_TYPE_HOST },
            ..Default::default()
        };
        let (ucp, mut raw, mut packed, mut len) = (self.ucp(), ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the outputs are live locals, and registering does not touch the bytes. On success `packed` holds
        // `len` bytes until it is released.
        unsafe {
            check(ucp, "registering memory with UCX", (ucp.ucp_mem_map)(self.raw(), &params, &mut raw))?;
            let mut memory = UcxMemory { context: self.clone(), raw, kind, key: Vec::new() };
            check(ucp, "packing a UCX key", (ucp.ucp_rkey_pack)(self.raw(), raw, &mut packed, &mut len))?;
            memory.key = slice::from_raw_parts(packed.cast::<u8>(), len).to_vec();
            (ucp.ucp_rkey_buffer_release)(packed);
            Ok(memory)
        }
    }
}

/// Registers a little memory of this context's GPU with a port, and returns the route that this took.
pub fn try_gpudirect(device: &Device, gpu: &Arc<cuda::Context>) -> Result<GpuRoute> {
    let route = gpudirect::route(device, version(library()?))?;
    let context = UcxContext::for_rail(device, None)?;
    // Freeing any other kind of memory would wait for the application's kernels.
    let trial = GpuBuffer::shareable(gpu, 4096)?;
    context.register(Span { base: trial.address(), len: 4096 }, MemoryKind::Gpu).map(|_| route)
}

impl UcxMemory {
    /// UCX's handle, for a put that reads the memory.
    pub fn raw(&self) -> handle {
        self.raw
    }
}

impl Drop for UcxMemory {
    fn drop(&mut self) {
        // SAFETY: the handle is ours and is not used again.
        unsafe { (self.context.ucp().ucp_mem_unmap)(self.context.raw(), self.raw) };
    }
}
