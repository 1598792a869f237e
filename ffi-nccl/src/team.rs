//! The ranks of a new communicator agree on what they take, and ready their kernels.

use std::ffi::c_int;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use putlane_api::{Collectives, MemoryKind};
use putlane_core::base::codec::digest;
use putlane_core::base::lanes::LaneId;
use putlane_core::base::values::{BufferPlace, is_on_for_nccl, nccl_number};
use putlane_core::collective::{Call, Collective, MAX_BLOCKS, MAX_RANKS};
use putlane_core::gpu::gpu_pair::Distance;
use putlane_core::nccl::collectives::{Refusal, STANDING, Standing, may_use_p2p, verdict};
use putlane_lanes::Meeting;
use putlane_lanes::group::blocking::{self as engine, Wishes};
use putlane_platform::cuda::ordered::OnFailure;
use putlane_platform::cuda::{Context, pair};
use putlane_platform::log::{self, Topic};
use putlane_platform::settings::{Settings, names_our_network, variable};
use putlane_platform::{Error, ErrorKind, Result, devices, os};

use crate::nccl::{ADOPTED, Config};

/// All ranks have just left NCCL's init together, so this is only for a busy machine and the driver's compiler.
const PATIENCE: Duration = Duration::from_secs(30);

/// Stands for this process, also among those of other containers.
static PROCESS: LazyLock<u64> = LazyLock::new(|| os::random().map_or(0, u64::from_ne_bytes));

/// What NCCL says of a rank.
#[derive(Clone, Copy)]
pub struct Position {
    pub rank: usize,
    pub ranks: usize,
    pub device: c_int,
}

/// The kernels of a communicator that takes some calls.
pub struct Team {
    collectives: Collectives,
    /// The size of the largest call that is taken, and of the largest broadcast.
    pub largest: u64,
    largest_broadcast: u64,
}

impl Team {
    /// Every rank gets one, or none does. The first says which, and why.
    pub fn form(meeting: Result<Meeting>, position: Position, config: Config) -> Option<Self> {
        let settings = Settings::from_env();
        let is_told = settings.as_ref().map_or(true, |settings| position.rank == 0 && !settings.quiet);
        let team = settings.and_then(|settings| Self::try_form(meeting, position, config, &settings));
        let (topic, line) = match &team {
            Ok(team) => (Topic::Kernels, team.describe(position.ranks)),
            Err(cause) => (
                Topic::Trouble("forwarded"),
                format!("NCCL runs all collectives among {} ranks, because {cause}", position.ranks),
            ),
        };
        log::info(&line);
        // Only a rank that has failed knows why.
        if is_told
            || team.as_ref().is_err_and(|cause| matches!(cause.kind, ErrorKind::Cuda | ErrorKind::System))
        {
            log::give_notices(LaneId::ALL.iter().map(|&lane| Topic::Lane(lane)));
            log::notice(topic, &line);
        }
        // Without a team, this library has no statistics that would tell of it.
        if team.is_err() && position.rank == 0 {
            log::remember(line);
            let _ = putlane_lanes::stats::record_warnings();
        }
        team.ok()
    }

    fn try_form(
        meeting: Result<Meeting>,
        position: Position,
        config: Config,
        settings: &Settings,
    ) -> Result<Self> {
        let (Position { rank, ranks, device }, refused) =
            (position, |refusal| Error::new(ErrorKind::Usage, refusal));
        log::set_verbose(settings.verbose);
        if ranks > MAX_RANKS {
            return Err(refused(Refusal::TooManyRanks));
        }
        let mut meeting = meeting?;
        if meeting.count()? != ranks {
            return Err(refused(Refusal::Absent));
        }
        if !settings.lanes.has(LaneId::Shm) {
            return Err(Error::new(ErrorKind::Usage, "PUTLANE_LANES lacks shm"));
        }
        let context = Context::primary(device)?;
        let (mut ours, mut all) = ([0; Meeting::ROOM], vec![0; ranks * Meeting::ROOM]);
        STANDING.encode(&standing(&context, ranks, config, settings)?, &mut ours)?;
        meeting.gather(rank, &ours, &mut all, PATIENCE)?;
        let standings = all.chunks(Meeting::ROOM).map(|bytes| STANDING.decode(bytes));
        let verdict = verdict(&standings.collect::<std::result::Result<Vec<_>, _>>()?).map_err(refused)?;
        let gather = |ours: &[u8], all: &mut [u8]| Ok(meeting.gather(rank, ours, all, PATIENCE)?);
        let wishes = Wishes {
            medium: verdict.medium,
            max_blocks: max_blocks(config),
            orders_graphs: mixes_graphs(config),
            on_failure: OnFailure::Report,
        };
        let collectives = Collectives::among_local(rank, ranks, PATIENCE, gather, Ok(context), wishes)?;
        let medium = collectives.medium()?;
        let [largest, largest_broadcast] =
            [false, true].map(|is_broadcast| verdict.rival.largest_taken(medium, ranks as u32, is_broadcast));
        Ok(Self { collectives, largest, largest_broadcast })
    }

    /// It is an error in a forked child.
    pub fn engine(&self) -> Result<&engine::Collectives> {
        Ok(self.collectives.engine()?)
    }

    /// Whether the call is ours to run. Only a bad argument makes the answer differ between ranks.
    pub fn takes(&self, call: &Call) -> bool {
        let (rank, ranks) = (self.collectives.group().rank() as u32, self.collectives.group().ranks() as u32);
        let is_broadcast = matches!(call.collective, Collective::Broadcast { .. });
        let largest = if is_broadcast { self.largest_broadcast } else { self.largest };
        call.len > 0 && call.size(ranks) <= largest && call.check(rank, ranks).is_ok()
    }

    /// Ends the waits of its kernels, and tells the peers. Every collective needs every rank, so one that still waits for us is
    /// stuck.
    pub fn release(&self) {
        if let Ok(engine) = self.engine() {
            engine.control().release();
        }
        let _ = self.collectives.group().abort();
    }

    /// Why its kernels are stuck.
    pub fn failure(&self) -> String {
        self.collectives.group().status().err().map(|error| error.to_string()).unwrap_or_default()
    }

    fn describe(&self, ranks: usize) -> String {
        let limit = match self.largest {
            u64::MAX => "of every size".into(),
            bytes => format!("of up to {} KiB", bytes >> 10),
        };
        let medium = if matches!(self.collectives.medium(), Ok(MemoryKind::Gpu)) { "GPU" } else { "host" };
        format!("runs collectives {limit} among {ranks} ranks as its own kernels, over {medium} memory")
    }
}

fn standing(context: &Arc<Context>, ranks: usize, config: Config, settings: &Settings) -> Result<Standing> {
    let (driver, ours) = (context.driver, context.device);
    let limit = Distance::limit(&variable("NCCL_P2P_DISABLE"), &variable("NCCL_P2P_LEVEL"));
    let reaches = |distance| may_use_p2p(distance, limit, ranks);
    let see =
        |other| Some((driver.gpu_number(other).ok()?, reaches(pair::peer_distance(driver, ours, other))));
    let host = Some(variable("NCCL_HOSTID")).filter(|id| !id.is_empty()).unwrap_or_else(os::host_name);
    let shm_device = std::fs::metadata("/dev/shm").map_or(0, |status| status.dev());
    let is_on = |name| is_on_for_nccl(&variable(name));
    let mut standing = Standing {
        process: *PROCESS ^ u64::from(std::process::id()),
        nccl_host: digest(shm_device, host.as_bytes()),
        gpu: driver.gpu_number(ours)?,
        has_mps: driver.runs_under_mps(ours),
        seen: Default::default(),
        reaches_unseen: driver.may_have_peers(ours) && reaches(Some(Distance::NvLink)),
        has_shm: !is_on("NCCL_SHM_DISABLE"),
        has_our_network: names_our_network() == Some(true) && !devices::has_rdma(&devices::discover()?),
        wants_gpu_memory: settings.buffers == BufferPlace::Gpu,
        setting: settings.collectives,
        orders_launches: is_on("NCCL_LAUNCH_ORDER_IMPLICIT")
            || config.launch_order_implicit.is_some_and(|on| on != 0),
        has_one_queue: nccl_number(&variable("CUDA_DEVICE_MAX_CONNECTIONS")) == Some(1),
        release: ADOPTED.get().map_or(0, |nccl| nccl.release),
    };
    let room = standing.seen.capacity();
    standing.seen.extend((0..driver.count_gpus()?).filter_map(see).take(room));
    Ok(standing)
}

fn max_blocks(config: Config) -> u32 {
    let limits = ["NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS"].map(|name| nccl_number(&variable(name)));
    let limits = limits.into_iter().flatten().chain(config.max_ctas.map(|most| most as u64));
    limits.filter(|&most| most > 0).fold(MAX_BLOCKS.into(), u64::min) as u32
}

/// False if the program has promised NCCL to keep its graphs apart from other calls itself.
fn mixes_graphs(config: Config) -> bool {
    const MIXING: c_int = 2;
    match nccl_number(&variable("NCCL_GRAPH_MIXING_SUPPORT")) {
        Some(setting) => setting != 0,
        None => config.graph_usage_mode.is_none_or(|mode| mode == MIXING),
    }
}
