//! Where the ranks are, and how they are started.

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use crate::bench::cases::{
    Choices, GPU_BUFFERS, NO_KERNELS, NO_P2P, ON_LINK, ON_ONE_MACHINE, SOCKET, SOCKET_TUNED, WrittenCase,
};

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
    /// Each rank has a machine of a capped link.
    #[value(skip)]
    CappedLink,
}

/// The options of `putlane run`, or `None` for a peer to compare with.
type RunOptions = Option<&'static [&'static str]>;
type Builtin = (&'static str, RunOptions, Choices);

/// One way to start the job.
pub struct JobMode {
    pub name: String,
    pub options: RunOptions,
    /// Whether it is NCCL's own SHM, for which the ranks are on one machine to it.
    pub is_nccl_shm: bool,
    /// Where a name occurs twice, the later value wins.
    pub settings: Vec<(String, String)>,
}

const NCCL_SHM: &str = "nccl-shm";

const SOCKETS: [Builtin; 2] = [("socket", None, SOCKET), ("socket-tuned", None, SOCKET_TUNED)];
const MODES: [Builtin; 9] = [
    SOCKETS[0],
    SOCKETS[1],
    (NCCL_SHM, None, &[NO_P2P]),
    ("plugin", Some(&[]), &[NO_KERNELS]),
    ("gpu-plugin", Some(&["--gpu"]), &[NO_KERNELS]),
    ("default", Some(&[]), &[]),
    ("host", Some(&["--host"]), &[]),
    ("gpu-buffers", Some(&[]), &[GPU_BUFFERS]),
    ("gpu", Some(&["--gpu"]), &[]),
];

/// The modes that the user wrote, or all but two: `host`, whose steps are those of the default, and NCCL's SHM, which
/// needs a GPU for each rank.
pub fn modes(written: &[String]) -> Result<Vec<JobMode>> {
    modes_among(&MODES, written)
}

/// The modes for a capped link that the user wrote, or all.
pub fn modes_on_link(written: &[String]) -> Result<Vec<JobMode>> {
    let ours = ON_LINK.map(|(name, choices)| (name, Some(&[][..]), choices));
    modes_among(&[&SOCKETS[..], &ours].concat(), written)
}

fn modes_among(builtins: &[Builtin], written: &[String]) -> Result<Vec<JobMode>> {
    let names = || builtins.iter().map(|&(name, ..)| name);
    let mode = |text: &str| {
        let written = WrittenCase::read(text, names())?;
        let (name, options, choices) = builtins[written.position];
        let is_nccl_shm = name == NCCL_SHM;
        let shared = if is_nccl_shm { ON_ONE_MACHINE } else { &[] };
        let all = shared.iter().chain(choices).chain(&written.settings);
        let settings = all.map(|&(name, value)| (name.into(), value.into())).collect();
        Ok(JobMode { name: written.title, options, is_nccl_shm, settings })
    };
    if written.is_empty() {
        return names().filter(|name| !["host", NCCL_SHM].contains(name)).map(mode).collect();
    }
    written.iter().map(|text| mode(text)).collect()
}
