//! Whether NCCL is offered GPU buffers.

use putlane_core::nccl::buffers::{Wish, size};
use putlane_lanes::Runtime;
use putlane_platform::log::{self, Topic};
use putlane_platform::settings::variable;
use putlane_platform::{Error, ErrorKind, Result, cuda};

use crate::neighbourhood::job_may_span_machines;

/// Whether NCCL has been told to hand them to a device that does not lie close to the GPU.
pub fn are_asked_for() -> bool {
    !variable("NCCL_NET_GDR_LEVEL").is_empty()
}

/// Whether the settings want them for a communicator. `has_neighbours` says that it needs the plugin to reach a rank
/// on this machine.
pub fn are_wanted(runtime: &Runtime, has_neighbours: bool) -> bool {
    let is_wished = match runtime.job.buffers {
        Wish::Auto => has_neighbours && !job_may_span_machines(),
        Wish::Gpu => true,
        Wish::Host => false,
    };
    is_wished && runtime.settings.lanes.has_gpu()
}

/// Whether they are wanted and can be had.
pub fn are_offered(runtime: &Runtime, has_neighbours: bool) -> bool {
    if !are_wanted(runtime, has_neighbours) {
        return false;
    }
    // A job on NVLink alone never registers a buffer, and must not pay for a context.
    let will_be_used = has_neighbours && are_asked_for();
    let outcome = if will_be_used { prepare(runtime) } else { cuda::driver::get().map(drop) };
    if let Err(error) = &outcome
        && are_asked_for()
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
