//! The machine and the settings of a run, for a report that someone else is to read.

use std::collections::BTreeMap;
use std::path::PathBuf;

use putlane_platform::devices::{self, Device, Port};
use serde::Serialize;

/// What `run` and `doctor` say beside an RDMA port.
pub const UNMEASURED: &str =
    "the ucx lane has never been measured on a real RDMA adapter, and NCCL's own IB transport may be faster";
pub const COMPARE: &str = "compare the two with `srun --nodes 2 --ntasks-per-node 1 --gpus-per-node 1 --cpus-per-task 8 \
                           putlane bench cluster --nccl --json rdma.json`, or the same under `mpirun --bind-to none`";

#[derive(Serialize)]
struct Adapter {
    name: String,
    megabits_per_second: Option<u32>,
    pci_path: Option<PathBuf>,
}

#[derive(Serialize)]
pub struct Site {
    system: String,
    environment: BTreeMap<String, String>,
    /// The RDMA ports that can be used.
    adapters: Vec<Adapter>,
}

impl Site {
    pub fn describe() -> Self {
        let is_relevant = |name: &str| {
            ["PUTLANE_", "NCCL_", "UCX_", "UCC_", "OMPI_MCA_", "CUDA_", "LD_"]
                .iter()
                .any(|start| name.starts_with(start))
        };
        let variables = std::env::vars_os()
            .map(|(name, value)| (name.display().to_string(), value.display().to_string()));
        let adapter = |Device { name, port, speed, .. }| match port {
            Port::Rdma { pci_path, .. } => Some(Adapter { name, megabits_per_second: speed, pci_path }),
            Port::Ip | Port::Local => None,
        };
        let system = rustix::system::uname();
        Self {
            system: [system.sysname(), system.release(), system.machine()]
                .map(|part| part.to_string_lossy())
                .join(" "),
            environment: variables.filter(|(name, _)| is_relevant(name)).collect(),
            adapters: devices::discover().into_iter().flatten().filter_map(adapter).collect(),
        }
    }
}
