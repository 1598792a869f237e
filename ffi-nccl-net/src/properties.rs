//! What NCCL is told about each device.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int};
use std::ptr;
use std::sync::Mutex;

use nccl_sys::Status;
use nccl_sys::net::*;
use nccl_sys::rma::PTR_DMABUF;
use putlane_core::nccl::protocols;
use putlane_core::put::ring::MAX_GROUP;
use putlane_platform::boundary::{null, required};
use putlane_platform::devices::{Device, Port};
use putlane_platform::log::{self, Topic};
use putlane_platform::settings::{names_our_network, variable};
use putlane_platform::ucx::GpuRoute;
use putlane_platform::{Result, lock};

use crate::context::{self, runtime};
use crate::environment::Environment;
use crate::{MAX_MESSAGE, entry, fused, gpu_buffers};

/// The speed in Mb/s that is reported for a device without a speed of its own, such as loopback.
const ASSUMED_SPEED: u32 = 400_000;

fn describe(index: c_int) -> Result<PropertiesV12> {
    let runtime = runtime()?;
    let rails = fused::rails(&runtime, index)?;
    let parts = rails.devices().iter().map(|&part| runtime.device(part)).collect::<Result<Vec<_>>>()?;
    let (pci_path, guid, port) = match &parts[0].port {
        Port::Rdma { pci_path, guid, number } => (pci_path.as_deref(), *guid, *number as c_int),
        Port::Ip | Port::Local => (None, index as u64, 0),
    };
    let environment = context::environment()?;
    let pci_path = pci_path.filter(|_| may_lie_close(environment));
    let gpudirect = gpu_buffers::gpudirect(&runtime, parts[0]);
    let offers_gpu = gpu_buffers::are_offered(&runtime, environment.is_some(), pci_path.is_some(), gpudirect);
    let ptr_support = match (offers_gpu, gpudirect) {
        (true, Some(GpuRoute::DmaBuf)) => PTR_HOST | PTR_CUDA | PTR_DMABUF,
        (true, _) => PTR_HOST | PTR_CUDA,
        (false, _) => PTR_HOST,
    };
    // GPU buffers are for ranks on one machine, which an interface's speed does not bound. But several devices keep
    // their own speeds, by which NCCL ranks them.
    let is_local = offers_gpu && parts[0].port == Port::Ip && runtime.devices.len() == 1;
    let speed_of =
        |part: &&Device| runtime.settings.speed.or(part.speed.filter(|_| !is_local)).unwrap_or(ASSUMED_SPEED);
    Ok(PropertiesV12 {
        pci_path: pci_path.map_or(Name(ptr::null()), |path| intern(&path.to_string_lossy())),
        guid,
        ptr_support,
        speed: parts.iter().map(speed_of).sum::<u32>() as c_int,
        port,
        ndevs: parts.len() as c_int,
        devs: std::array::from_fn(|part| rails.devices().get(part).map_or(0, |&device| device as c_int)),
        ..plain_device(index, intern(&name(&parts)))
    })
}

fn name(parts: &[&Device]) -> String {
    // NCCL matches that variable against whole names, and its own have no port.
    let omits_port = !variable("NCCL_NET_FORCE_MERGE").is_empty();
    let names = parts.iter().map(|part| match part.name.split_once(':') {
        Some((adapter, _)) if omits_port && part.port != Port::Ip => adapter,
        _ => &part.name,
    });
    names.collect::<Vec<_>>().join("+")
}

/// Whether NCCL may learn that a device lies close to a GPU, which makes it use LL128 unless something keeps that off.
fn may_lie_close(environment: Option<Environment>) -> bool {
    // A caller that is not NCCL has no protocols.
    let Some(Environment { terms, release, .. }) = environment else { return true };
    let is_named = names_our_network() == Some(true);
    let Some(risk) = protocols::risk_of_ll128(&variable("NCCL_PROTO"), terms.steering, release, is_named)
    else {
        return true;
    };
    let line = format_args!(
        "NCCL is not told where the RDMA adapters lie, and cannot pair them with GPUs, since {risk}; set NCCL_PROTO=^LL128"
    );
    log::notice(Topic::Trouble("topology"), line);
    false
}

/// A device that is no card, and takes host memory.
pub fn plain_device(index: c_int, name: Name) -> PropertiesV12 {
    PropertiesV12 {
        name,
        pci_path: Name(ptr::null()),
        guid: index as u64,
        ptr_support: PTR_HOST,
        reg_is_global: 0,
        force_flush: 0,
        speed: ASSUMED_SPEED as c_int,
        port: 0,
        latency: 0.0,
        max_comms: 65536,
        max_recvs: MAX_GROUP as c_int,
        net_device_type: 0,
        net_device_version: 0,
        ndevs: 1,
        devs: [index, 0, 0, 0, 0, 0, 0, 0],
        max_p2p_bytes: MAX_MESSAGE,
        max_coll_bytes: MAX_MESSAGE,
        max_multi_request_size: 1,
        rail_id: -1,
        plane_id: -1,
    }
}

/// NCCL keeps these strings past `finalize`.
fn intern(text: &str) -> Name {
    static NAMES: Mutex<BTreeSet<&'static CStr>> = Mutex::new(BTreeSet::new());
    let (text, mut names) = (CString::new(text).unwrap_or_default(), lock(&NAMES));
    let name = names.get(text.as_c_str()).copied().unwrap_or_else(|| Box::leak(text.into_boxed_c_str()));
    names.insert(name);
    Name(name.as_ptr())
}

/// A version's properties, cut from the newest.
pub trait Narrowed {
    fn narrow(newest: PropertiesV12) -> Self;
}

macro_rules! narrowed {
    ($version:ty: $($field:ident)* $(, $devs:ident)?) => {
        impl Narrowed for $version {
            fn narrow(newest: PropertiesV12) -> Self {
                let PropertiesV12 { name, pci_path, guid, ptr_support, speed, port, latency, max_comms, max_recvs, .. } =
                    newest;
                Self {
                    name, pci_path, guid, ptr_support, speed, port, latency, max_comms, max_recvs,
                    $($field: newest.$field,)*
                    $($devs: std::array::from_fn(|index| newest.$devs[index]),)?
                }
            }
        }
    };
}

narrowed!(PropertiesV6:);
narrowed!(PropertiesV7: net_device_type net_device_version);
narrowed!(PropertiesV8: net_device_type net_device_version reg_is_global);
narrowed!(PropertiesV9: net_device_type net_device_version reg_is_global force_flush ndevs max_p2p_bytes
    max_coll_bytes, devs);
narrowed!(PropertiesV11: net_device_type net_device_version reg_is_global force_flush ndevs max_p2p_bytes
    max_coll_bytes max_multi_request_size, devs);

impl Narrowed for PropertiesV12 {
    fn narrow(newest: Self) -> Self {
        newest
    }
}

pub unsafe extern "C" fn devices(count: *mut c_int) -> Status {
    entry("devices", || {
        // SAFETY: NCCL passes NULL or a writable output.
        *unsafe { required(count, "ndev") }? = fused::device_count(&runtime()?) as c_int;
        Ok(())
    })
}

pub unsafe extern "C" fn get_properties<P: Narrowed>(device: c_int, out: *mut P) -> Status {
    // SAFETY: NCCL passes NULL or a writable output.
    entry("getProperties", || unsafe { hand_out(describe(device)?, out) })
}

/// # Safety
/// `out` must be NULL or writable.
pub unsafe fn hand_out<P: Narrowed>(properties: PropertiesV12, out: *mut P) -> Result<()> {
    let out = ptr::NonNull::new(out).ok_or_else(|| null("props"))?;
    // SAFETY: the caller has promised NULL or a writable output.
    unsafe { out.write(P::narrow(properties)) };
    Ok(())
}
