//! The installation, the settings and the hardware.

use std::path::PathBuf;

use anyhow::{Context, Result};
use libloading::Library;
use putlane_core::nccl::protocols;
use putlane_lanes::{Profile, Runtime};
use putlane_platform::cuda;
use putlane_platform::devices::{Device, Port, has_rdma, rdma};
use putlane_platform::settings::{self, Settings, variable};
use putlane_platform::ucx::{GpuRoute, try_gpudirect};
use rustix::process::{Resource, getrlimit};

use super::finding::Finding;
use super::finding::State::{Failed, Missing, Slow};
use crate::bench::worker::describe_gpu;
use crate::run::plugin_variables;
use crate::site::{COMPARE, UNMEASURED};
use crate::step_aside::Reason;
use crate::tree;

/// The subject of the finding without which nothing else helps.
pub const LOADING: &str = "plugin";
/// NCCL makes some hundreds of connections in a large job, and each holds several descriptors.
const AMPLE_DESCRIPTORS: u64 = 4096;

/// `reason` is why `putlane run` would step aside, if it would.
pub fn findings(reason: &Result<Option<Reason>>) -> Vec<Finding> {
    let mut findings = vec![installation(), configuration(), loading(reason), descriptors()];
    if let Ok(runtime) = Runtime::start(Profile::default()) {
        findings.extend([cores(&runtime), network(&runtime.devices)]);
        if has_rdma(&runtime.devices) {
            findings.push(Finding::bad("RDMA", Slow, UNMEASURED, COMPARE));
            findings.extend(gpudirect(&runtime.devices[0]));
        }
    }
    findings.extend(gpus());
    findings
}

fn installation() -> Finding {
    match tree::library("../libexec/putlane-helper").and(tree::plugin()) {
        Ok(plugin) => {
            Finding::ok("putlane", format_args!("{}, {}", env!("CARGO_PKG_VERSION"), plugin.display()))
        }
        Err(cause) => Finding::bad("putlane", Failed, cause, "keep bin, lib and libexec together"),
    }
}

fn configuration() -> Finding {
    let mut faults = settings::misspellings();
    if let Err(error) = Settings::from_env() {
        faults.push(error.to_string());
    }
    if protocols::needs_ll128(&variable("NCCL_PROTO")) {
        faults.push("NCCL_PROTO leaves a collective no protocol but LL128, which no lane can carry".into());
    }
    if faults.is_empty() {
        return Finding::ok("settings", "all understood");
    }
    Finding::bad(
        "settings",
        Failed,
        faults.join("\n"),
        "correct or unset it; docs/settings.md lists them all",
    )
}

/// Whether NCCL would load the plugin under `putlane run`.
fn loading(reason: &Result<Option<Reason>>) -> Finding {
    let failed = |cause: String, fix| Finding::bad(LOADING, Failed, cause, fix);
    let kept_off = |setting: &str| {
        failed(format!("{setting} keeps NCCL from using the plugin"), "unset it, in nccl.conf too")
    };
    let verdict = match reason {
        Ok(None) => "loads under `putlane run`".into(),
        Ok(Some(Reason::Named(setting))) => return kept_off(setting),
        Ok(Some(Reason::Disabled)) => return kept_off("PUTLANE_DISABLE"),
        Ok(Some(reason)) => format!("loads, but under plain `putlane run` {reason}"),
        Err(cause) => return failed(format!("{cause:#}"), "check `ulimit -u` and `ulimit -n`"),
    };
    if let Err(cause) = plugin_variables() {
        return failed(format!("{cause:#}"), "install putlane whole, in a folder with a plain name");
    }
    // NCCL takes a name with a slash for a path. Any other it finds in our folder.
    let named = variable("NCCL_NET_PLUGIN");
    let path = match named.split(',').find(|name| name.contains("putlane")) {
        Some(path) if path.contains('/') => Ok(path.into()),
        Some("putlane" | "libnccl-net-putlane.so") | None => tree::plugin(),
        Some(name) => tree::library(&format!("putlane/libnccl-net-{name}.so")),
    };
    // SAFETY: it is the plugin, which does nothing when it is loaded.
    let open = |path: PathBuf| unsafe { Library::new(&path) }.context(format!("opening {}", path.display()));
    match path.and_then(open) {
        Ok(_) => Finding::ok(LOADING, verdict),
        Err(cause) => {
            failed(format!("{cause:#}"), "unset NCCL_NET_PLUGIN, or install a build for this system")
        }
    }
}

fn descriptors() -> Finding {
    // NCCL raises the soft limit to the hard one.
    match getrlimit(Resource::Nofile).maximum {
        Some(limit) if limit < AMPLE_DESCRIPTORS => Finding::bad(
            "descriptors",
            Missing,
            format_args!("only {limit} may be open, and a large job needs more"),
            "raise `ulimit -Hn`",
        ),
        limit => {
            Finding::ok("descriptors", limit.map_or("no limit".into(), |limit| format!("up to {limit}")))
        }
    }
}

fn cores(runtime: &Runtime) -> Finding {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let detail = format!("{cores}, with {} copy threads a process", runtime.copy_threads);
    if runtime.copy_threads > 0 {
        return Finding::ok("cores", detail);
    }
    Finding::bad("cores", Slow, detail, "large host messages go faster with 4 or more cores a process")
}

fn network(devices: &[Device]) -> Finding {
    let names = devices.iter().map(|device| device.name.as_str()).collect::<Vec<_>>().join(", ");
    let memlock = getrlimit(Resource::Memlock).current.filter(|_| !rustix::process::geteuid().is_root());
    match (devices.first().map(|device| &device.port), memlock) {
        (Some(Port::Rdma { .. }), None) => Finding::ok("network", format_args!("RDMA on {names}")),
        (Some(Port::Rdma { .. }), Some(limit)) => Finding::bad(
            "network",
            Missing,
            format_args!("RDMA on {names}, but only {} KiB may be locked", limit >> 10),
            "set `ulimit -l unlimited`",
        ),
        (Some(Port::Ip), _) if rdma::has_adapters() => Finding::bad(
            "network",
            Slow,
            format_args!("no RDMA port can be used, so other machines are reached by TCP on {names}"),
            "nothing for one machine; else pass /dev/infiniband in, and check NCCL_IB_HCA and NCCL_IB_DISABLE",
        ),
        (Some(Port::Ip), _) => Finding::ok("network", format_args!("TCP on {names}")),
        _ => Finding::bad(
            "network",
            Missing,
            "no interface, so only this machine is reached",
            "check NCCL_SOCKET_IFNAME",
        ),
    }
}

/// `None` without a GPU.
fn gpudirect(port: &Device) -> Option<Finding> {
    const SUBJECT: &str = "GPUDirect";
    Some(match try_gpudirect(port, &cuda::Context::primary(0).ok()?) {
        Ok(GpuRoute::PeerMemory) => {
            Finding::ok(SUBJECT, format_args!("{} takes GPU memory by the peer-memory module", port.name))
        }
        Ok(GpuRoute::DmaBuf) => {
            Finding::ok(SUBJECT, format_args!("{} takes GPU memory by DMA-BUF", port.name))
        }
        Err(cause) => Finding::bad(
            SUBJECT,
            Slow,
            cause,
            "use UCX 1.19 or later with verbs, and load nvidia_peermem or have UCX built with CUDA",
        ),
    })
}

fn gpus() -> Vec<Finding> {
    let driver = match cuda::driver::get() {
        Ok(driver) => driver,
        Err(cause) => {
            let fix =
                "install a driver for CUDA 12 or later; check CUDA_VISIBLE_DEVICES and the container's GPUs";
            return vec![Finding::bad("CUDA driver", Missing, cause, fix)];
        }
    };
    let (mut version, count) = (0, driver.count_gpus().unwrap_or(0));
    // SAFETY: the output is a live local.
    unsafe { (driver.cuDriverGetVersion)(&mut version) };
    let gpu = |device| match (format!("GPU {device}"), describe_gpu(driver, device)) {
        (subject, name) if driver.runs_under_mps(device) => Finding::ok(&subject, name),
        (subject, name) => Finding::bad(
            &subject,
            Slow,
            format_args!("{name}, so short copies start slowly, and those within this GPU are staged"),
            "start `nvidia-cuda-mps-control -d`",
        ),
    };
    let driver =
        Finding::ok("CUDA driver", format_args!("for CUDA {}.{}", version / 1000, version / 10 % 100));
    [driver].into_iter().chain((0..count).map(gpu)).collect()
}
