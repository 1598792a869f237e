//! What the connections of one library instance share.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once};

use once_cell::sync::OnceCell;
use putlane_core::base::lanes::{LaneId, Reach};
use putlane_core::put::ring::rdma::Rails;
use putlane_platform::cuda::Allocation;
use putlane_platform::devices::{Device, Network, Port};
use putlane_platform::log::{self, Topic};
use putlane_platform::os::directory;
use putlane_platform::settings::{self, Settings};
use putlane_platform::{Error, ErrorKind, Result, lock, ucx};

use crate::link::acceptor::Acceptors;
use crate::memory::{Exporter, FabricId, GpuAccess, Registry};
use crate::ring::{ShmFabric, UcxFabric};
use crate::runtime::janitor::Janitor;
use crate::runtime::resources::{Process, Profile, Resources};
use crate::runtime::stats::Stats;
use crate::tcp::TcpResources;

/// Why an encrypted connection has no lane.
pub(crate) const ONLY_TCP_ENCRYPTS: &str = "the connection is to be encrypted, which only lane tcp can do: PUTLANE_LANES must list \
    tcp on both sides, or PUTLANE_ENCRYPT be off on both";

/// A fabric that is started by its first user, with no lock held.
type LazyFabric = Arc<OnceCell<Arc<UcxFabric>>>;

/// Settings, devices, threads and contexts. Threads, CUDA and UCX start only when a connection needs them.
pub struct Runtime {
    /// The settings in force.
    pub settings: Settings,
    /// The network devices.
    pub devices: Vec<Device>,
    /// The threads that share long host copies.
    pub copy_threads: usize,
    /// The device for a program that does not choose.
    pub(crate) best_device: usize,
    pub(crate) tcp: Arc<TcpResources>,
    /// This process, for peers' log lines.
    pub(crate) name: String,
    /// Every listener meets the same fault in `PUTLANE_DIR`, and only the first reports it.
    pub(crate) directory_warning: Once,
    encrypts: AtomicBool,
    pub(crate) janitor: Arc<Janitor>,
    pub(crate) stats: Arc<Stats>,
    pub(crate) registry: Arc<Registry>,
    fabrics: Mutex<HashMap<FabricId, LazyFabric>>,
    /// What came of each attempt to start a fabric on rails, so that one which fails is not repeated.
    reaches: Mutex<HashMap<FabricId, Reach>>,
    pub(crate) resources: Arc<Resources>,
}

impl Runtime {
    /// Reads the settings and finds the devices.
    pub fn start(profile: Profile) -> Result<Arc<Self>> {
        if settings::is_disabled() {
            return Err(Error::new(ErrorKind::Usage, "PUTLANE_DISABLE is on"));
        }
        let mut settings = Settings::from_env()?;
        if profile.stays_local {
            settings.lanes = settings.lanes.local();
        }
        log::set_verbose(settings.verbose);
        if settings.lanes.has_local() {
            directory::sweep(&settings.directory);
        } else if !settings.lanes.has(LaneId::Tcp) {
            ucx::library()?;
        }
        let resources = Arc::new(Resources::new(settings.clone(), profile));
        let (registry, janitor) = (Arc::new(Registry::new(resources.clone())?), Arc::new(Janitor::default()));
        janitor.adopt(registry.clone())?;
        let acceptors =
            Arc::new(Acceptors::new(Network::discover()?, settings.clone(), !profile.stands_in_for_socket));
        janitor.adopt(acceptors.clone())?;
        let stats = Stats::new(&settings)?;
        let name = stats.name.to_string();
        janitor.adopt(stats.clone())?;
        Ok(Arc::new(Self {
            encrypts: AtomicBool::new(settings.encrypt == Some(true)),
            settings,
            devices: acceptors.network.devices.clone(),
            best_device: acceptors.network.best_device(),
            tcp: Arc::new(TcpResources::new(acceptors)),
            copy_threads: resources.pool.thread_count(),
            name,
            directory_warning: Once::new(),
            janitor,
            stats,
            registry,
            fabrics: Mutex::default(),
            reaches: Mutex::default(),
            resources,
        }))
    }

    /// The device with this number.
    pub fn device(&self, index: usize) -> Result<&Device> {
        let count = self.devices.len();
        let missing = || Error::argument(format_args!("there is no device {index}, only {count}"));
        self.devices.get(index).ok_or_else(missing)
    }

    /// Encrypts every later connection between machines, for this reason.
    pub fn encrypt(&self, reason: &str) {
        if !self.encrypts.swap(true, Relaxed) {
            log::info(format_args!("connections between machines are encrypted, because {reason}"));
        }
    }

    /// Whether this side asks for that.
    pub fn encrypts(&self) -> bool {
        self.encrypts.load(Relaxed)
    }

    /// Ends the thread that looks after idle connections, for a process that is about to exit.
    pub fn stop_janitor(&self) {
        self.janitor.stop();
    }

    /// Starts the copier for a GPU ahead of its first use. That may make a context, so the caller must hold no lock.
    pub fn start_copier(&self, device: i32) -> Result<()> {
        self.resources.copier(device, Process::This).map(drop)
    }

    /// Starts the helper process for a GPU ahead of its first use. It is an error unless that has made its context and
    /// answered.
    pub fn start_helper(&self, device: i32) -> Result<()> {
        self.resources.copier(device, Process::Helper).map(drop)
    }

    /// The lanes by which these devices reach other machines. On RDMA, the first call starts UCX to find out.
    /// UCX encrypts nothing, whether on RDMA or on its own TCP.
    pub(crate) fn reach(&self, rails: Rails, traffic_class: Option<u8>, is_encrypted: bool) -> Result<Reach> {
        let (ucx, tcp) =
            (self.settings.lanes.has(LaneId::Ucx) && !is_encrypted, self.settings.lanes.has(LaneId::Tcp));
        let mut reach = Reach { ucx, tcp, coding_threads: self.tcp.coding_threads(), ..Reach::default() };
        if !ucx || !matches!(self.device(rails.first())?.port, Port::Rdma { .. }) {
            if ucx && tcp && self.tcp.acceptors.network.lacks_its_adapters {
                say_rdma_is_not_used(
                    "no adapter is active, selected by NCCL_IB_HCA, InfiniBand or RoCE, and in /dev/infiniband",
                );
            }
            return Ok(reach);
        }
        let id = FabricId::on_rails(rails, traffic_class);
        if let Some(&known) = lock(&self.reaches).get(&id) {
            return Ok(known);
        }
        match self.start_rdma(id) {
            Ok(shares_workers) => reach = Reach { rdma: true, shares_workers, traffic_class, ..reach },
            // Without `tcp`, the connection itself fails for the same cause.
            Err(_) if !tcp => {}
            Err(error) => say_rdma_is_not_used(error),
        }
        lock(&self.reaches).insert(id, reach);
        Ok(reach)
    }

    /// Starts a fabric on rails, or else one with a worker for each connection. True if it is the first.
    fn start_rdma(&self, id: FabricId) -> Result<bool> {
        let Err(refusal) = self.ucx(id) else { return Ok(true) };
        self.ucx(FabricId::plain(LaneId::Ucx, id.rails.first()))?.require_rdma()?;
        let line =
            format!("each RDMA connection has its own UCX worker, one adapter and no GPUDirect: {refusal}");
        log::info(&line);
        log::notice(Topic::Trouble("workers"), line);
        Ok(false)
    }

    /// What makes the keys of regions for peers on a fabric. On `tcp` there are none, since no address crosses the
    /// wire.
    pub(crate) fn exporter(&self, id: FabricId) -> Result<Option<Arc<dyn Exporter>>> {
        Ok(match id.lane {
            LaneId::Tcp => None,
            LaneId::Ucx => Some(self.ucx(id)?),
            _ => Some(Arc::new(ShmFabric(self.resources.clone()))),
        })
    }

    pub(crate) fn ucx(&self, id: FabricId) -> Result<Arc<UcxFabric>> {
        let lazy = lock(&self.fabrics).entry(id).or_default().clone();
        let devices =
            id.rails.devices().iter().map(|&index| self.device(index)).collect::<Result<Vec<_>>>()?;
        lazy.get_or_try_init(|| UcxFabric::new(id, &devices, &self.settings).map(Arc::new)).cloned()
    }

    /// Readies GPU memory to be sent from. The first call for an allocation is slow.
    pub(crate) fn gpu_source(&self, allocation: Allocation) -> Result<Arc<GpuAccess>> {
        self.registry.gpu_source(allocation, &self.janitor)
    }
}

fn say_rdma_is_not_used(reason: impl Display) {
    static SAID: Once = Once::new();
    let line = format!("this machine's RDMA is not used, but tcp: {reason}");
    log::remember(&line);
    SAID.call_once(|| log::to_stderr(line));
}
