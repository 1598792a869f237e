//! The one device that NCCL may be offered. It stands for all lanes and interfaces.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nccl_sys::Status;
use nccl_sys::net::{Name, Opaque, PTR_CUDA, PTR_HOST, PropertiesV12};
use nccl_sys::rma::{DEVICE_GIN_PROXY, PTR_DMABUF, RmaProperties};
use putlane_core::base::values;
use putlane_core::base::values::BufferPlace;
use putlane_core::nccl::rma::Situation;
use putlane_core::nccl::tuning::NEWEST_RELEASE;
use putlane_platform::boundary::required;
use putlane_platform::devices::has_rdma;
use putlane_platform::loaded::is_loaded;
use putlane_platform::settings::variable;
use putlane_platform::{cuda, log};

use crate::properties::{Narrowed, hand_out, plain_device};
use crate::{context, entry, environment, logger};

/// NCCL sizes each queue by it.
const MAX_RECVS: usize = 4;
/// The operations that NCCL keeps open on one queue to one peer, at most.
pub const QUEUE_DEPTH: usize = 32 * MAX_RECVS;

/// Where launchers state a job's number of ranks, innermost first. NCCL does not tell a plugin in time.
const JOB_SIZE_SETTINGS: [&str; 4] =
    ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

/// NCCL asks again when it connects, and by then it has built on the first answer.
static WAS_OFFERED: AtomicBool = AtomicBool::new(false);

fn refusal(is_after_v11: bool) -> Option<&'static str> {
    let (runtime, logger) = (context::runtime_if_chosen(), logger::installed());
    // SAFETY: it is never entered.
    let gpu = unsafe { cuda::Context::current() };
    Situation {
        setting: runtime.as_ref().and_then(|runtime| runtime.settings.rma),
        is_our_network: runtime.is_some(),
        // A caller without a logger is not NCCL, and follows the contract as we know it.
        release: logger.map_or(Some(NEWEST_RELEASE), |_| environment::stated_release(logger)),
        is_in_pytorch: is_loaded(c"libtorch_cuda.so"),
        nccl_has_its_own: is_after_v11 && runtime.as_ref().is_some_and(|runtime| has_rdma(&runtime.devices)),
        would_reroute: is_after_v11 && variable("NCCL_SYM_GIN_KERNELS_ENABLE").is_empty(),
        wants_host_buffers: runtime.is_some_and(|runtime| runtime.settings.buffers == BufferPlace::Host),
        allows_second_context: gpu.is_none_or(|gpu| gpu.driver.allows_second_context(gpu.device)),
        job_size: JOB_SIZE_SETTINGS.iter().find_map(|name| values::number(&variable(name))),
    }
    .refusal()
}

/// A release that knows only version 11 takes GIN from its net plugin alone, and has no collective that uses it.
pub unsafe extern "C" fn devices<const IS_AFTER_V11: bool>(count: *mut c_int) -> Status {
    entry("devices", || {
        // SAFETY: NCCL passes NULL or a writable output.
        let count = unsafe { required(count, "ndev") }?;
        match refusal(IS_AFTER_V11) {
            None => WAS_OFFERED.store(true, Relaxed),
            Some(reason) => log::info(format_args!("offering no GIN or RMA device: {reason}")),
        }
        *count = WAS_OFFERED.load(Relaxed).into();
        Ok(())
    })
}

/// Any number will do, since NCCL 2.28 passes that of a net device.
pub unsafe extern "C" fn get_properties<P: Narrowed>(_device: c_int, out: *mut P) -> Status {
    let properties = PropertiesV12 {
        // Only with DMA-BUF does NCCL register a window that is made of several allocations.
        ptr_support: PTR_HOST | PTR_CUDA | PTR_DMABUF,
        max_recvs: MAX_RECVS as c_int,
        net_device_type: DEVICE_GIN_PROXY,
        ..plain_device(0, Name(c"putlane-rma".as_ptr()))
    };
    // SAFETY: NCCL passes NULL or a writable output.
    entry("getProperties", || unsafe { hand_out(properties, out) })
}

pub unsafe extern "C" fn get_rma_properties(_coll: Opaque, out: *mut RmaProperties) -> Status {
    entry("getRmaProperties", || {
        // SAFETY: NCCL passes NULL or a writable output.
        unsafe { required(out, "props") }?.flushes_all_puts_on_any_signal = false;
        Ok(())
    })
}
