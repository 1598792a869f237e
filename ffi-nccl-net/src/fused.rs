//! The devices that NCCL fuses from several RDMA ports. Their numbers follow those of the ports.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, Weak};

use nccl_sys::net::VDeviceProps;
use nccl_sys::{INVALID_USAGE, SUCCESS, Status};
use putlane_core::base::values::nccl_number;
use putlane_core::put::ring::rdma::Rails;
use putlane_lanes::Runtime;
use putlane_platform::boundary::required;
use putlane_platform::devices::{Port, rdma};
use putlane_platform::settings::variable;
use putlane_platform::{Error, ErrorKind, Result, lock, log};

use crate::context::runtime;
use crate::{device_index, entry};

/// NCCL fuses devices once each time that it loads the plugin, but may finalise it in between. So the devices outlive
/// the runtime, and only their count starts again with it.
struct Fused {
    devices: Vec<Rails>,
    /// How many of them were fused under this runtime.
    count: (Weak<Runtime>, usize),
}

impl Fused {
    fn count(&self, runtime: &Arc<Runtime>) -> usize {
        if self.count.0.as_ptr() == Arc::as_ptr(runtime) { self.count.1 } else { 0 }
    }
}

static FUSED: Mutex<Fused> = Mutex::new(Fused { devices: Vec::new(), count: (Weak::new(), 0) });

/// How many devices there are, fused or not.
pub fn device_count(runtime: &Arc<Runtime>) -> usize {
    runtime.devices.len() + lock(&FUSED).count(runtime)
}

/// What the device with this number of NCCL's is made of.
pub fn rails(runtime: &Runtime, device: c_int) -> Result<Rails> {
    let index = device_index(device)?;
    let fused = index.checked_sub(runtime.devices.len()).and_then(|at| lock(&FUSED).devices.get(at).copied());
    let rails = fused.unwrap_or(Rails::single(index));
    rails.devices().iter().try_for_each(|&part| runtime.device(part).map(drop))?;
    Ok(rails)
}

/// NCCL tries to fuse whatever hangs off one place, IP interfaces too, and takes a refusal for an answer.
pub unsafe extern "C" fn make_v_device<const MOST: usize>(
    device: *mut c_int,
    parts: *mut VDeviceProps<MOST>,
) -> Status {
    let mut is_refused = false;
    let status = entry("makeVDevice", || {
        // SAFETY: NCCL passes a writable output and a live list of parts, or NULL.
        let (out, parts) = unsafe { (required(device, "d")?, required(parts, "props")?) };
        let listed = usize::try_from(parts.ndevs).ok().and_then(|count| parts.devs.get(..count));
        let listed =
            listed.ok_or_else(|| Error::argument(format_args!("{} devices cannot be fused", parts.ndevs)))?;
        let listed = listed.iter().map(|&part| device_index(part)).collect::<Result<Vec<_>>>()?;
        let (runtime, rails) = (runtime()?, Rails::fuse(&listed)?);
        match admit(&runtime, rails) {
            Ok(()) => *out = add(&runtime, rails) as c_int,
            Err(refusal) if refusal.kind == ErrorKind::Usage => {
                log::info(format_args!("not fusing devices {listed:?}: {refusal}"));
                is_refused = true;
            }
            Err(error) => return Err(error),
        }
        Ok(())
    });
    if status == SUCCESS && is_refused { INVALID_USAGE } else { status }
}

fn admit(runtime: &Runtime, rails: Rails) -> Result<()> {
    let refuse = |reason| Err(Error::new(ErrorKind::Usage, reason));
    let first = runtime.device(rails.first())?;
    for &part in rails.devices() {
        let part = runtime.device(part)?;
        if !matches!(part.port, Port::Rdma { .. }) {
            return refuse("only RDMA ports are fused");
        }
        if rdma::link_layer(part)? != rdma::link_layer(first)? {
            return refuse("their link layers differ");
        }
    }
    if nccl_number(&variable("NCCL_IB_MERGE_NICS")) == Some(0) {
        refuse("NCCL_IB_MERGE_NICS is 0")
    } else {
        Ok(())
    }
}

/// Returns the new device's number.
fn add(runtime: &Arc<Runtime>, rails: Rails) -> usize {
    let mut fused = lock(&FUSED);
    let place = fused.count(runtime);
    fused.devices.truncate(place);
    fused.devices.push(rails);
    fused.count = (Arc::downgrade(runtime), place + 1);
    runtime.devices.len() + place
}
