//! Where the ranks are, and how they are started.

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;

use crate::bench::cases::{Choices, GPU_BUFFERS, NO_KERNELS, NO_P2P, SOCKET, SOCKET_TUNED};

/// How the ranks are placed. Each is a machine of its own to NCCL, as a container is.
#[derive(Clone, Copy, Default, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum RankLayout {
    /// Two ranks that see each other's GPU
    #[default]
    OneMachine,
    /// Two ranks that may not import each other's GPU memory, as with one GPU a container
    Staged,
    /// Two pairs of ranks that share no directory, and so meet on TCP
    TwoNodes,
}

/// One way to start the job.
pub struct JobMode {
    pub name: &'static str,
    /// The options of `putlane run`, or `None` for a peer to compare with.
    pub options: Option<&'static [&'static str]>,
    pub settings: Choices,
}

/// NCCL's own SHM, for which the ranks are on one machine to it.
pub const NCCL_SHM: &str = "nccl-shm";

const MODES: [JobMode; 9] = [
    JobMode { name: "socket", options: None, settings: SOCKET },
    JobMode { name: "socket-tuned", options: None, settings: SOCKET_TUNED },
    JobMode { name: NCCL_SHM, options: None, settings: &[NO_P2P] },
    JobMode { name: "plugin", options: Some(&[]), settings: &[NO_KERNELS] },
    JobMode { name: "gpu-plugin", options: Some(&["--gpu"]), settings: &[NO_KERNELS] },
    JobMode { name: "default", options: Some(&[]), settings: &[] },
    JobMode { name: "host", options: Some(&["--host"]), settings: &[] },
    JobMode { name: "gpu-buffers", options: Some(&[]), settings: &[GPU_BUFFERS] },
    JobMode { name: "gpu", options: Some(&["--gpu"]), settings: &[] },
];

/// The modes that the user named, or all but two: `host`, whose steps are those of the default, and NCCL's SHM, which
/// needs a GPU for each rank.
pub fn modes(names: &[String]) -> Result<Vec<&'static JobMode>> {
    let find = |name: &String| {
        let known = MODES.each_ref().map(|mode| mode.name).join(", ");
        let mode = MODES.iter().find(|mode| mode.name.eq_ignore_ascii_case(name.trim()));
        mode.with_context(|| format!("there is no case {name:?}; this benchmark has {known}"))
    };
    let usual = MODES.iter().filter(|mode| !["host", NCCL_SHM].contains(&mode.name));
    if names.is_empty() { Ok(usual.collect()) } else { names.iter().map(find).collect() }
}
