//! Whether NCCL is offered GPU buffers.

use std::sync::{Arc, OnceLock};

use putlane_core::lanes::LaneId;
use putlane_core::nccl::buffers::{Wish, size};
use putlane_lanes::Runtime;
use putlane_platform::devices::{Device, Port};
use putlane_platform::log::{self, Topic};
use putlane_platform::settings::variable;
use putlane_platform::ucx::{GpuRoute, try_gpudirect};
use putlane_platform::{Error, ErrorKind, Result, cuda};

use crate::neighbourhood::job_may_span_machines;

/// The outcome of one trial, which stands for all adapters and GPUs. A buffer that is refused later is staged.
static GPUDIRECT: OnceLock<Result<GpuRoute>> = OnceLock::new();

/// Whether NCCL has been told to hand them to a device that does not lie close to the GPU.
pub fn are_asked_for() -> bool {
    !variable("NCCL_NET_GDR_LEVEL").is_empty()
}

/// Whether the settings want them for a communicator, even where they are copied. `has_neighbours` says that it needs
/// the plugin to reach a rank on this machine.
pub fn are_wanted(runtime: &Runtime, has_neighbours: bool) -> bool {
    let is_wished = match runtime.job.buffers {
        Wish::Auto => has_neighbours && !job_may_span_machines(),
        Wish::Gpu => true,
        Wish::Host => false,
    };
    is_wished && runtime.settings.lanes.has_gpu()
}

/// How a device would read and write them itself, if the settings allow that and it can.
pub fn gpudirect(runtime: &Runtime, device: &Device) -> Option<GpuRoute> {
    let lanes = runtime.settings.lanes;
    let is_allowed = runtime.job.buffers != Wish::Host && lanes.has_gpu() && lanes.has(LaneId::Ucx);
    if !is_allowed || !matches!(device.port, Port::Rdma { .. }) {
        return None;
    }
    if GPUDIRECT.get().is_none() {
        // SAFETY: it is entered only within this call of NCCL's.
        let gpu = Arc::new(unsafe { cuda::Context::current() }?);
        GPUDIRECT.get_or_init(|| try_gpudirect(device, &gpu));
    }
    GPUDIRECT.get()?.as_ref().ok().copied()
}

/// For a connection through an adapter. A job that makes none need not hear of it.
pub fn notice_missing_gpudirect() {
    if let Some(Err(error)) = GPUDIRECT.get() {
        log::notice(
            Topic::Trouble("gpudirect"),
            format_args!("there is no GPUDirect RDMA, which is slower: {error}"),
        );
    }
}

/// Whether a device is offered them. NCCL hands them over unasked if it has a PCI path close to the GPU.
pub fn are_offered(
    runtime: &Runtime,
    has_neighbours: bool,
    has_path: bool,
    gpudirect: Option<GpuRoute>,
) -> bool {
    // Between machines, copied ones are slower than host buffers, so they must not come unasked.
    let may_be_copied = are_asked_for() || !has_path || runtime.job.buffers == Wish::Auto;
    if gpudirect.is_none() && !(may_be_copied && are_wanted(runtime, has_neighbours)) {
        return false;
    }
    // A job on NVLink alone never registers a buffer, and must not pay for a context.
    let may_be_taken = are_asked_for() || has_path;
    let outcome =
        if has_neighbours && may_be_taken { prepare(runtime) } else { cuda::driver::get().map(drop) };
    if let Err(error) = &outcome
        && may_be_taken
    {
        log::notice(Topic::Trouble("buffers"), format_args!("using host buffers, which are slower: {error}"));
    }
    outcome.is_ok()
}

/// Makes the second context now, while a failure still leaves the job its host buffers.
fn prepare(runtime: &Runtime) -> Result<()> {
    let refusal = |reason| Err(Error::new(ErrorKind::Cuda, reason));
    let driver = cuda::driver::get()?;
    // SAFETY: it is never entered.
    let Some(device) = unsafe { cuda::Context::current() }.map(|context| context.device) else {
        return refusal("NCCL's thread has no CUDA context");
    };
    if !driver.has_gpudirect(device) {
        return refusal(
            "NCCL hands over GPU buffers only on a GPU with GPUDirect RDMA, which this one lacks",
        );
    }
    if runtime.job.buffers == Wish::Auto && size(&variable("NCCL_CUMEM_ENABLE")) == Some(0) {
        return refusal(
            "with NCCL_CUMEM_ENABLE=0, GPU buffers need a helper process and a third CUDA context; unset it, or \
             set PUTLANE_BUFFERS=gpu",
        );
    }
    runtime.start_copier(device)
}
