//! Whether NCCL is offered GPU buffers.
//!
//! They cost a second CUDA context and more of NCCL's own GPU memory, so a job that fits its GPU on Socket may not fit
//! with them. They are therefore offered only on request, or where an RDMA adapter needs no copy of them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use putlane_core::base::lanes::LaneId;
use putlane_core::base::values::{BufferPlace, nccl_number};
use putlane_core::memory::region::MemoryKind;
use putlane_lanes::Runtime;
use putlane_platform::devices::{Device, Port};
use putlane_platform::log::{self, Topic};
use putlane_platform::settings::variable;
use putlane_platform::ucx::{GpuRoute, try_gpudirect};
use putlane_platform::{Error, ErrorKind, Result, cuda};

/// The outcome of one trial, which stands for all adapters and GPUs. A buffer that is refused later is staged.
static GPUDIRECT: OnceLock<Result<GpuRoute>> = OnceLock::new();

/// Whether GPU buffers have turned out not to work. NCCL asks again from its proxy thread, while kernels may spin, and
/// no further context should be tried then.
static HAVE_FAILED: AtomicBool = AtomicBool::new(false);

/// Whether the user wants them even where they are copied.
fn are_wanted(runtime: &Runtime) -> bool {
    runtime.settings.buffers == BufferPlace::Gpu
        && runtime.settings.lanes.has_gpu()
        && !HAVE_FAILED.load(Relaxed)
}

/// The kind of buffer that a connection which is made now is likely to stage.
pub fn expected(runtime: &Runtime) -> MemoryKind {
    if are_wanted(runtime) { MemoryKind::Gpu } else { MemoryKind::Host }
}

/// How a device would read and write them itself, if the settings allow that and it can.
pub fn gpudirect(runtime: &Runtime, device: &Device) -> Option<GpuRoute> {
    let lanes = runtime.settings.lanes;
    let is_allowed = runtime.settings.buffers != BufferPlace::Host
        && lanes.has_gpu()
        && lanes.has(LaneId::Ucx)
        && !runtime.encrypts();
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

/// Says why GPUDirect is off, once a connection goes through an adapter. A job that makes none need not hear of it.
pub fn notice_missing_gpudirect() {
    if let Some(Err(error)) = GPUDIRECT.get() {
        log::notice(
            Topic::Trouble("gpudirect"),
            format_args!("there is no GPUDirect RDMA, which is slower: {error}"),
        );
    }
}

/// Whether a device is offered them. A caller that is not NCCL need have no CUDA context yet, so nothing is prepared
/// for it.
pub fn are_offered(runtime: &Runtime, is_nccl: bool, has_path: bool, gpudirect: Option<GpuRoute>) -> bool {
    if runtime.settings.buffers != BufferPlace::Gpu {
        return gpudirect.is_some();
    }
    // NCCL takes them unasked from a device with a PCI path close to the GPU. Between machines, copied ones are slower
    // than host buffers.
    let would_slow_a_card = has_path && gpudirect.is_none() && variable("NCCL_NET_GDR_LEVEL").is_empty();
    if would_slow_a_card || !are_wanted(runtime) {
        return false;
    }
    let outcome = if is_nccl { prepare(runtime) } else { cuda::driver::get().map(drop) };
    if let Err(error) = &outcome {
        HAVE_FAILED.store(is_nccl, Relaxed);
        log::notice(Topic::Trouble("buffers"), format_args!("using host buffers, which are slower: {error}"));
    }
    outcome.is_ok()
}

/// Makes the second context now, and the helper if NCCL's buffers will need it, while a failure still leaves the job its
/// host buffers.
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
    if nccl_number(&variable("NCCL_CUMEM_ENABLE")) == Some(0) {
        runtime.start_helper(device).map_err(|error| error.during("with NCCL_CUMEM_ENABLE=0"))?;
    }
    runtime.start_copier(device)
}
