//! Whether, and how, UCX can register GPU memory with an adapter (GPUDirect RDMA).

use std::path::Path;

use putlane_core::base::values::nccl_number;

use super::config::{self, GpuRoute, Version};
use super::library::has_module;
use crate::devices::Device;
use crate::settings::{Settings, variable};
use crate::{Error, ErrorKind, Result, cuda};

/// The files by which UCX knows that a kernel module lets adapters pin GPU memory.
const PEER_MEMORY: [&str; 3] = [
    "/sys/module/nvidia_peermem/version",
    "/sys/module/nv_peer_mem/version",
    "/sys/kernel/mm/memory_peers/nv_mem/version",
];

fn refusal(reason: &str) -> Error {
    Error::new(ErrorKind::System, reason)
}

/// The route that may work on a port, or why none can.
pub(super) fn route(device: &Device, version: Version) -> Result<GpuRoute> {
    if !Settings::from_env()?.gpudirect {
        return Err(refusal("PUTLANE_GPUDIRECT is off"));
    }
    // A flush is a read, and older releases offload none on an endpoint that survives errors.
    if version < (1, 19) {
        return Err(refusal("UCX is older than 1.19"));
    }
    if !config::is_allowed(device) {
        return Err(refusal("UCX_NET_DEVICES leaves out the adapter that was chosen"));
    }
    if PEER_MEMORY.iter().any(|file| Path::new(file).exists()) {
        return Ok(GpuRoute::PeerMemory);
    }
    let obstacle = if nccl_number(&variable("NCCL_DMABUF_ENABLE")) == Some(0) {
        "NCCL_DMABUF_ENABLE is 0"
    } else if !has_module(c"libuct_cuda.so.0") {
        "DMA-BUF needs a UCX that is built with CUDA"
    } else if !cuda::driver::if_loaded().is_some_and(|driver| driver.has_dma_buf(0)) {
        "the GPU or its driver has no DMA-BUF"
    } else {
        return Ok(GpuRoute::DmaBuf);
    };
    Err(refusal(&format!("the kernel module nvidia_peermem is not loaded, and {obstacle}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::devices::Port;

    #[test]
    fn a_ucx_that_cannot_flush_has_no_route() {
        let port = Port::Rdma { pci_path: None, guid: 0, number: 1 };
        let device = Device { name: "mlx5_0:1".into(), port, speed: None, address: None };
        let is_too_old =
            |version| route(&device, version).is_err_and(|why| why.to_string().contains("older"));
        assert_eq!([(1, 18), (1, 19)].map(is_too_old), [true, false]);
    }
}
