//! What can be measured, and the settings that select each case.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use putlane_core::lanes::LaneId;

use super::messages::{Carrier, Operation};
use super::remote::Address;
use crate::run::{GPU_PRESET, plugin_variables};

type Choices = &'static [(&'static str, &'static str)];
/// A name, the lane that must carry its data (none for a peer to compare with), and its settings.
type Builtin = (&'static str, Option<LaneId>, Choices);

const GPU_POINTERS: (&str, &str) = ("NCCL_NET_GDR_LEVEL", "SYS");
const SOCKET: (&str, &str) = ("NCCL_NET", "Socket");
const NO_PLUGIN: (&str, &str) = ("NCCL_NET_PLUGIN", "none");
const LOOPBACK: Choices =
    &[("NCCL_SOCKET_IFNAME", "lo"), ("UCX_NET_DEVICES", "lo"), ("NCCL_IB_DISABLE", "1")];

/// The peers of the benchmark without NCCL: plain sockets.
const ONE_SOCKET: &str = "tcp";
const FOUR_SOCKETS: &str = "tcp-4";

const SHM: Builtin = ("shm", Some(LaneId::Shm), &[]);
const UCX: Builtin = ("ucx", Some(LaneId::Ucx), &[("PUTLANE_LANES", "ucx")]);
const TCP_ALONE: (&str, &str) = ("PUTLANE_LANES", "tcp");
/// NCCL is offered GPU pointers only with a GPU lane in the list, and no socket can be made in this directory.
const TCP_WITH_GPU: Choices = &[GPU_POINTERS, ("PUTLANE_LANES", "cuda,tcp"), ("PUTLANE_DIR", "/proc")];
const CUDA: Builtin = ("cuda", Some(LaneId::Cuda), &[GPU_POINTERS]);
const STAGED: Builtin =
    ("cuda-staged", Some(LaneId::CudaStaged), &[GPU_POINTERS, ("PUTLANE_LANES", "cuda-staged,shm")]);
const NCCL_CASES: &[Builtin] = &[
    ("socket", None, &[SOCKET, NO_PLUGIN]),
    (
        "socket-tuned",
        None,
        &[SOCKET, NO_PLUGIN, ("NCCL_SOCKET_NTHREADS", "2"), ("NCCL_NSOCKS_PERTHREAD", "2")],
    ),
    SHM,
    CUDA,
    ("cuda-run", Some(LaneId::Cuda), GPU_PRESET),
    STAGED,
    ("tcp", Some(LaneId::Tcp), &[TCP_ALONE]),
    ("tcp-gpu", Some(LaneId::Tcp), TCP_WITH_GPU),
    UCX,
];

#[derive(PartialEq)]
pub enum Suite {
    HostMemory,
    GpuMemory,
    /// Real NCCL, loaded from this file.
    Nccl(PathBuf),
}

pub struct Case {
    pub name: String,
    pub carrier: Carrier,
    /// Whether it is a peer to compare with.
    pub is_baseline: bool,
    /// The lane that must carry its data, if not any.
    pub lane: Option<LaneId>,
    /// The workers' environment. Where a name occurs twice, the later value wins.
    pub variables: Vec<(String, OsString)>,
}

impl Suite {
    pub fn operations(&self) -> [Operation; 2] {
        match self {
            Self::HostMemory => [Operation::PingPong, Operation::Stream],
            Self::GpuMemory => [Operation::IntoIdleGpu, Operation::IntoBusyGpu],
            Self::Nccl(_) => [Operation::AllReduce, Operation::SendRecv],
        }
    }

    pub fn sizes(&self) -> Vec<u64> {
        match self {
            Self::HostMemory => vec![8, 4 << 10, 64 << 10, 512 << 10, 4 << 20],
            Self::GpuMemory => vec![8, 1 << 10, 16 << 10, 64 << 10, 1 << 20],
            Self::Nccl(_) => vec![8, 64 << 10, 1 << 20, 16 << 20, 256 << 20],
        }
    }

    fn builtins(&self) -> &'static [Builtin] {
        match self {
            Self::HostMemory => &[
                (ONE_SOCKET, None, &[]),
                (FOUR_SOCKETS, None, &[]),
                SHM,
                ("tcp-lane", Some(LaneId::Tcp), &[TCP_ALONE]),
                UCX,
            ],
            Self::GpuMemory => &[CUDA, STAGED],
            Self::Nccl(_) => NCCL_CASES,
        }
    }

    /// The cases that the user wrote, or all.
    pub fn cases(&self, written: &[String]) -> Result<Vec<Case>> {
        if written.is_empty() {
            return self.builtins().iter().map(|(name, ..)| self.case(name)).collect();
        }
        written.iter().map(|text| self.case(text)).collect()
    }

    /// The first case whose data goes on this lane.
    pub fn case_on(&self, lane: LaneId) -> Result<Case> {
        let builtin = self.builtins().iter().find(|(_, carrier, _)| *carrier == Some(lane));
        self.case(builtin.map_or(lane.name(), |(name, ..)| name))
    }

    pub fn case(&self, text: &str) -> Result<Case> {
        let words: Vec<&str> = text.split_whitespace().collect();
        let (first, settings) = words.split_first().unwrap_or((&"", &[]));
        let known = || self.builtins().iter().map(|(name, ..)| *name).collect::<Vec<_>>().join(", ");
        let builtin = self.builtins().iter().find(|(name, ..)| name.eq_ignore_ascii_case(first));
        let &(name, lane, choices) =
            builtin.with_context(|| format!("there is no case {first:?}; this benchmark has {}", known()))?;
        let mut variables: Vec<(String, OsString)> = Vec::new();
        if lane.is_some() {
            variables.extend(plugin_variables()?.into_iter().map(|(name, value)| (name.into(), value)));
        }
        variables.extend(LOOPBACK.iter().chain(choices).map(|&(name, value)| (name.into(), value.into())));
        for setting in settings {
            let (name, value) =
                setting.split_once('=').with_context(|| format!("{setting:?} is not NAME=VALUE"))?;
            variables.push((name.into(), value.into()));
        }
        let carrier = match self {
            Self::Nccl(library) => Carrier::Nccl(library.clone()),
            _ if name == ONE_SOCKET => Carrier::Tcp,
            _ if name == FOUR_SOCKETS => Carrier::TcpSockets(4),
            _ => Carrier::Plugin { gpu: *self == Self::GpuMemory },
        };
        Ok(Case { name: words.join(" "), carrier, is_baseline: lane.is_none(), lane, variables })
    }

    /// Between two hosts the plugin finds its own way, under each side's own settings.
    pub fn cases_between_hosts(&self, address: &Address, sockets: Option<u8>) -> Vec<Case> {
        let case = |name: &str, carrier: Carrier| {
            let is_baseline = !matches!(carrier, Carrier::Plugin { .. });
            Case { name: name.into(), carrier, is_baseline, lane: None, variables: Vec::new() }
        };
        let gpu = *self == Self::GpuMemory;
        let mut cases = Vec::new();
        if matches!(address, Address::Tcp(_)) && !gpu {
            cases.push(case(ONE_SOCKET, Carrier::Tcp));
            // These run only on request, because the first release's listener does not know them.
            cases.extend(sockets.map(|count| case(&format!("tcp-{count}"), Carrier::TcpSockets(count))));
        }
        cases.push(case("putlane", Carrier::Plugin { gpu }));
        cases
    }
}

impl Case {
    /// Why this machine cannot run it.
    pub fn unavailable(&self) -> Option<String> {
        if self.lane != Some(LaneId::Ucx) {
            return None;
        }
        putlane_platform::ucx::installed_version().err().map(|error| error.to_string())
    }
}
