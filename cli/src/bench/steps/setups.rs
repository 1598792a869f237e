//! Where the ranks are, and how they are started.

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;

use crate::bench::cases::{Choices, GPU_BUFFERS, SOCKET, SOCKET_TUNED};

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

const MODES: [JobMode; 6] = [
    JobMode { name: "socket", options: None, settings: SOCKET },
    JobMode { name: "socket-tuned", options: None, settings: SOCKET_TUNED },
    JobMode { name: "default", options: Some(&[]), settings: &[] },
    JobMode { name: "host", options: Some(&["--host"]), settings: &[] },
    JobMode { name: "gpu-buffers", options: Some(&[]), settings: &[GPU_BUFFERS] },
    JobMode { name: "gpu", options: Some(&["--gpu"]), settings: &[] },
];

/// The modes that the user named, or all but `host`, whose steps are those of the default.
pub fn modes(names: &[String]) -> Result<Vec<&'static JobMode>> {
    let find = |name: &String| {
        let known = MODES.each_ref().map(|mode| mode.name).join(", ");
        let mode = MODES.iter().find(|mode| mode.name.eq_ignore_ascii_case(name.trim()));
        mode.with_context(|| format!("there is no case {name:?}; this benchmark has {known}"))
    };
    let usual = MODES.iter().filter(|mode| mode.name != "host");
    if names.is_empty() { Ok(usual.collect()) } else { names.iter().map(find).collect() }
}
