//! What can be measured, and the settings that select each case.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use putlane_core::base::lanes::LaneId;
use putlane_core::collective::MAX_RANKS;
use putlane_core::nccl::collectives::Refusal;

use super::messages::{BenchOperation, Carrier};
use super::remote::BenchAddress;
use crate::run::{COLLECTIVES_SHIM, GPU_PRESET, plugin_variables, preloading};

pub type Choices = &'static [(&'static str, &'static str)];
/// A name, the lane that must carry its data (none for a peer to compare with), and its settings.
type Builtin = (&'static str, Option<LaneId>, Choices);

/// The plugin offers GPU buffers under the first, and NCCL takes them under the second.
pub const GPU_BUFFERS: (&str, &str) = ("PUTLANE_BUFFERS", "gpu");
const GPU_POINTERS: (&str, &str) = ("NCCL_NET_GDR_LEVEL", "SYS");
/// Without `cuda-staged` in the list, `cuda` is used even where it waits for a time slice.
const ALWAYS_IMPORTS: (&str, &str) = ("PUTLANE_LANES", "cuda,shm");
pub const NEVER_IMPORTS: (&str, &str) = ("PUTLANE_LANES", "cuda-staged,shm");
const BY_SOCKET: (&str, &str) = ("NCCL_NET", "Socket");
const NO_PLUGIN: (&str, &str) = ("NCCL_NET_PLUGIN", "none");
pub const SOCKET: Choices = &[BY_SOCKET, NO_PLUGIN];
pub const SOCKET_TUNED: Choices =
    &[BY_SOCKET, NO_PLUGIN, ("NCCL_SOCKET_NTHREADS", "2"), ("NCCL_NSOCKS_PERTHREAD", "2")];
pub const LOOPBACK: Choices =
    &[("NCCL_SOCKET_IFNAME", "lo"), ("UCX_NET_DEVICES", "lo"), ("NCCL_IB_DISABLE", "1")];

/// The peers of the benchmark without NCCL: plain sockets.
const ONE_SOCKET: &str = "tcp";
const FOUR_SOCKETS: &str = "tcp-4";

const PLAIN_SOCKETS: [Builtin; 2] = [(ONE_SOCKET, None, &[]), (FOUR_SOCKETS, None, &[])];
const NCCL_SOCKETS: [Builtin; 2] = [("socket", None, SOCKET), ("socket-tuned", None, SOCKET_TUNED)];

const NO_COMPRESSION: (&str, &str) = ("PUTLANE_COMPRESS", "off");
const ENCRYPTION: (&str, &str) = ("PUTLANE_ENCRYPT", "on");
/// Our cases on a capped link, where the plugin must find its own way to `tcp`.
pub const ON_LINK: [(&str, Choices); 3] =
    [("default", &[]), ("uncompressed", &[NO_COMPRESSION]), ("encrypted", &[ENCRYPTION])];
/// They show what compression and encryption cost where there is no wire to wait for, and run only on request.
const TCP_VARIANTS: [Builtin; 2] = [
    ("tcp-lane-uncompressed", Some(LaneId::Tcp), &[TCP_ALONE, NO_COMPRESSION]),
    ("tcp-lane-encrypted", Some(LaneId::Tcp), &[TCP_ALONE, ENCRYPTION]),
];

const SHM: Builtin = ("shm", Some(LaneId::Shm), &[]);
const UCX: Builtin = ("ucx", Some(LaneId::Ucx), &[("PUTLANE_LANES", "ucx")]);
const TCP_ALONE: (&str, &str) = ("PUTLANE_LANES", "tcp");
/// NCCL is offered GPU pointers only with a GPU lane in the list, and no socket can be made in this directory.
const TCP_WITH_GPU: Choices =
    &[GPU_BUFFERS, GPU_POINTERS, ("PUTLANE_LANES", "cuda,tcp"), ("PUTLANE_DIR", "/proc")];
const CUDA: Builtin = ("cuda", Some(LaneId::Cuda), &[GPU_BUFFERS, GPU_POINTERS, ALWAYS_IMPORTS]);
const STAGED: Builtin =
    ("cuda-staged", Some(LaneId::CudaStaged), &[GPU_BUFFERS, GPU_POINTERS, NEVER_IMPORTS]);
/// The case with the settings of `putlane run --gpu`.
const CUDA_RUN: &str = "cuda-run";
/// NCCL's own transports, by their case and by their name in its log. They need a GPU for each rank or else a recent
/// release, and so run only on request.
const TRANSPORTS: [(&str, &str); 2] = [("nccl-shm", "SHM"), ("nccl-p2p", "P2P")];
/// The cases with libputlane-nccl.so, whose kernels must run over their lane. The plugin carries the rest.
const KERNELS: [Builtin; 2] =
    [("kernels", Some(LaneId::Shm), &[]), ("kernels-gpu", Some(LaneId::Cuda), &[GPU_BUFFERS, GPU_POINTERS])];
pub const NO_KERNELS: (&str, &str) = ("PUTLANE_COLLECTIVES", "off");
pub const NO_P2P: (&str, &str) = ("NCCL_P2P_DISABLE", "1");
pub const ON_ONE_MACHINE: Choices = &[
    BY_SOCKET,
    NO_PLUGIN,
    ("NCCL_HOSTID", "putlane-bench"),
    ("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
    ("NCCL_DEBUG", "INFO"),
];
const NCCL_CASES: &[Builtin] = &[
    NCCL_SOCKETS[0],
    NCCL_SOCKETS[1],
    (TRANSPORTS[0].0, None, &[NO_P2P]),
    (TRANSPORTS[1].0, None, &[]),
    KERNELS[0],
    KERNELS[1],
    SHM,
    CUDA,
    (CUDA_RUN, Some(LaneId::Cuda), &[GPU_BUFFERS, GPU_POINTERS, ALWAYS_IMPORTS]),
    STAGED,
    ("tcp", Some(LaneId::Tcp), &[TCP_ALONE]),
    ("tcp-gpu", Some(LaneId::Tcp), TCP_WITH_GPU),
    UCX,
];

/// These need the site's adapters, and so run only between the tasks of a job. The second has the settings of
/// `putlane run --rdma`.
const ON_RDMA: [Builtin; 2] = [
    ("nccl-ib", None, &[("NCCL_NET", "IB"), NO_PLUGIN]),
    ("rdma", Some(LaneId::Ucx), &[("NCCL_LL128_C2C", "0")]),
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
    /// Whether that is the lane of our kernels, and not the plugin's.
    pub has_kernels: bool,
    /// The transport of NCCL's own that must carry it.
    pub transport: Option<&'static str>,
    /// The workers' environment. Where a name occurs twice, the later value wins.
    pub variables: Vec<(String, OsString)>,
}

/// What follows `--case`: a name, and then any settings.
pub struct WrittenCase<'a> {
    pub title: String,
    /// Which of the known names it has.
    pub position: usize,
    pub settings: Vec<(&'a str, &'a str)>,
}

impl<'a> WrittenCase<'a> {
    pub fn read(text: &'a str, known: impl Iterator<Item = &'static str>) -> Result<Self> {
        let (words, known): (Vec<&str>, Vec<&str>) = (text.split_whitespace().collect(), known.collect());
        let (first, settings) = words.split_first().unwrap_or((&"", &[]));
        let position = known.iter().position(|name| name.eq_ignore_ascii_case(first)).with_context(|| {
            format!("there is no case {first:?}; this benchmark has {}", known.join(", "))
        })?;
        let split =
            |word: &&'a str| word.split_once('=').with_context(|| format!("{word:?} is not NAME=VALUE"));
        Ok(Self {
            title: words.join(" "),
            position,
            settings: settings.iter().map(split).collect::<Result<_>>()?,
        })
    }
}

impl Suite {
    pub fn operations(&self) -> [BenchOperation; 2] {
        match self {
            Self::HostMemory => [BenchOperation::PingPong, BenchOperation::Stream],
            Self::GpuMemory => [BenchOperation::IntoIdleGpu, BenchOperation::IntoBusyGpu],
            Self::Nccl(_) => [BenchOperation::AllReduce, BenchOperation::SendRecv],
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
                PLAIN_SOCKETS[0],
                PLAIN_SOCKETS[1],
                SHM,
                ("tcp-lane", Some(LaneId::Tcp), &[TCP_ALONE]),
                UCX,
                TCP_VARIANTS[0],
                TCP_VARIANTS[1],
            ],
            Self::GpuMemory => &[CUDA, STAGED],
            Self::Nccl(_) => NCCL_CASES,
        }
    }

    /// The cases that the user wrote, or all.
    pub fn cases(&self, written: &[String]) -> Result<Vec<Case>> {
        if written.is_empty() {
            let names = self.builtins().iter().map(|&(name, ..)| name);
            return names.filter(|name| !runs_on_request(name)).map(|name| self.case(name)).collect();
        }
        written.iter().map(|text| self.case(text)).collect()
    }

    /// The cases for a capped link that the user wrote, or all. The link brings the settings of its network.
    pub fn cases_on_link(&self, written: &[String]) -> Result<Vec<Case>> {
        let peers = if let Self::Nccl(_) = self { NCCL_SOCKETS } else { PLAIN_SOCKETS };
        let ours = ON_LINK.map(|(name, choices)| (name, Some(LaneId::Tcp), choices));
        let builtins = [&peers[..], &ours].concat();
        let all = Vec::from_iter(builtins.iter().map(|&(name, ..)| name.into()));
        let texts = if written.is_empty() { &all } else { written };
        texts.iter().map(|text| self.case_among(&builtins, &[], text)).collect()
    }

    /// The first case whose data goes on this lane.
    pub fn case_on(&self, lane: LaneId) -> Result<Case> {
        let builtin = self.builtins().iter().find(|(_, carrier, _)| *carrier == Some(lane));
        self.case(builtin.map_or(lane.name(), |(name, ..)| name))
    }

    /// The cases of a job, which keep the site's own settings for its network.
    pub fn cases_of_job(&self, written: &[String]) -> Result<Vec<Case>> {
        let (peer, on_rdma) = match self {
            Self::Nccl(_) => (ON_RDMA[0].0, &ON_RDMA[..]),
            _ => (ONE_SOCKET, &ON_RDMA[1..]),
        };
        let (usual, builtins) = ([peer.into(), ON_RDMA[1].0.into()], [on_rdma, self.builtins()].concat());
        let texts = if written.is_empty() { &usual } else { written };
        texts.iter().map(|text| self.case_among(&builtins, &[], text)).collect()
    }

    pub fn case(&self, text: &str) -> Result<Case> {
        self.case_among(self.builtins(), LOOPBACK, text)
    }

    fn case_among(&self, builtins: &[Builtin], network: Choices, text: &str) -> Result<Case> {
        let written = WrittenCase::read(text, builtins.iter().map(|&(name, ..)| name))?;
        let (name, lane, choices) = builtins[written.position];
        let mut variables: Vec<(String, OsString)> = Vec::new();
        if lane.is_some() {
            variables.extend(plugin_variables()?.into_iter().map(|(name, value)| (name.into(), value)));
        }
        let has_kernels = KERNELS.iter().any(|kernels| kernels.0 == name);
        let (setting, value) =
            if has_kernels { preloading(&[COLLECTIVES_SHIM])? } else { (NO_KERNELS.0, NO_KERNELS.1.into()) };
        variables.push((setting.into(), value));
        let (transport, mut library) = (transport_of(name), None);
        let shared = match transport {
            Some(_) => ON_ONE_MACHINE,
            None if name == CUDA_RUN => GPU_PRESET,
            None => &[],
        };
        let all = network.iter().chain(shared).chain(choices);
        variables.extend(all.map(|&(name, value)| (name.into(), value.into())));
        for setting in written.settings {
            match setting {
                ("library", path) => library = Some(path.into()),
                (name, value) => variables.push((name.into(), value.into())),
            }
        }
        let carrier = match self {
            Self::Nccl(usual) => Carrier::Nccl(library.unwrap_or_else(|| usual.clone())),
            _ if name == ONE_SOCKET => Carrier::Tcp,
            _ if name == FOUR_SOCKETS => Carrier::TcpSockets(4),
            _ => Carrier::Plugin { gpu: *self == Self::GpuMemory },
        };
        Ok(Case {
            name: written.title,
            carrier,
            is_baseline: lane.is_none(),
            lane,
            has_kernels,
            transport,
            variables,
        })
    }

    /// Between two hosts the plugin finds its own way, under each side's own settings.
    pub fn cases_between_hosts(&self, address: &BenchAddress, sockets: Option<u8>) -> Vec<Case> {
        let case = |name: &str, carrier: Carrier| {
            let is_baseline = !matches!(carrier, Carrier::Plugin { .. });
            Case {
                name: name.into(),
                carrier,
                is_baseline,
                lane: None,
                has_kernels: false,
                transport: None,
                variables: Vec::new(),
            }
        };
        let gpu = *self == Self::GpuMemory;
        let mut cases = Vec::new();
        if matches!(address, BenchAddress::Tcp(_)) && !gpu {
            cases.push(case(ONE_SOCKET, Carrier::Tcp));
            cases.extend(sockets.map(|count| case(&format!("tcp-{count}"), Carrier::TcpSockets(count))));
        }
        cases.push(case("putlane", Carrier::Plugin { gpu }));
        cases
    }
}

fn runs_on_request(case: &str) -> bool {
    transport_of(case).is_some() || TCP_VARIANTS.iter().any(|&(name, ..)| name == case)
}

fn transport_of(case: &str) -> Option<&'static str> {
    TRANSPORTS.into_iter().find(|&(name, _)| name == case).map(|(_, transport)| transport)
}

impl Case {
    /// Why this machine cannot run it with so many ranks, of which some may `take_turns` on a GPU.
    pub fn unavailable(&self, ranks: usize, take_turns: bool) -> Option<String> {
        if self.has_kernels {
            let refusals = [(ranks > MAX_RANKS, Refusal::TooManyRanks), (take_turns, Refusal::TakeTurns)];
            return refusals.into_iter().find(|&(holds, _)| holds).map(|(_, refusal)| refusal.to_string());
        }
        if self.lane != Some(LaneId::Ucx) {
            return None;
        }
        putlane_platform::ucx::installed_version().err().map(|error| error.to_string())
    }
}
