//! Which of a communicator's collectives are run as our kernels, instead of NCCL's.
//!
//! Each rank states its [`Standing`], and all reach the same [`verdict`] from those.

use core::fmt;
use core::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::tuning::NEWEST_RELEASE;
use crate::base::codec::Format;
use crate::collective::{Element, MAX_RANKS, element_numbered};
use crate::gpu::gpu_pair::{Distance, take_turns};
use crate::memory::region::MemoryKind;

/// The envelope of a [`Standing`]. Its version also covers the kernel's packets, its plans and the verdict.
pub const STANDING: Format = Format { name: "rank's terms for collectives", magic: *b"PLcs", version: 2 };

/// The releases whose calls we know, as `ncclGetVersion` numbers them. A later one may have a call that we fail to order.
pub const KNOWN_RELEASES: RangeInclusive<u32> = 22100..=NEWEST_RELEASE;

/// What one rank knows of itself, once NCCL has made its communicator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    /// Stands for its process.
    pub process: u64,
    /// Equal for two ranks that NCCL takes to be on one machine, with one `/dev/shm`.
    pub nccl_host: u64,
    /// Stands for its GPU.
    pub gpu: u64,
    pub has_mps: bool,
    /// The GPUs that it sees, and whether NCCL [may use P2P](may_use_p2p) to each.
    pub seen: heapless::Vec<(u64, bool), 16>,
    /// The same for any other GPU.
    pub reaches_unseen: bool,
    /// False under `NCCL_SHM_DISABLE`.
    pub has_shm: bool,
    /// Whether NCCL's network is our plugin, without an RDMA card.
    pub has_our_network: bool,
    /// `PUTLANE_BUFFERS=gpu`.
    pub wants_gpu_memory: bool,
    /// `PUTLANE_COLLECTIVES`.
    pub setting: Option<bool>,
    /// Whether NCCL is to order the launches of different communicators.
    pub orders_launches: bool,
    /// Whether all its streams share one hardware queue. Our kernel could then wait behind one of NCCL's in the same group,
    /// while a peer that makes those calls one by one waits for ours first.
    pub has_one_queue: bool,
    pub release: u32,
}

/// What would carry the collectives without us, from the easiest to beat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rival {
    /// Our net plugin, with host buffers.
    Plugin,
    /// Our net plugin, with GPU buffers.
    PluginOnGpu,
    /// NCCL's SHM, or a network that is not ours.
    Shm,
    /// NCCL's P2P, over PCI or NVLink.
    P2p,
}

/// How the ranks run the collectives that they take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub rival: Rival,
    /// Host memory stands in where GPU memory cannot be mapped.
    pub medium: MemoryKind,
}

/// Why every call is left to NCCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    TooManyRanks,
    /// A rank has not announced itself in our directory.
    Absent,
    Off,
    Differ(&'static str),
    OneProcess,
    TakeTurns,
    OrdersLaunches,
    OneQueue,
    HasP2p,
}

/// The bytes of an element of this `ncclDataType_t`.
pub fn size_of_type(number: i32) -> Option<u64> {
    const FLOAT8: [i32; 2] = [10, 11];
    element_numbered(number).map(Element::size).or(FLOAT8.contains(&number).then_some(1))
}

/// Whether NCCL may join two GPUs by P2P. The distance is `None` if the driver denies them peer access, and `limit` is
/// what the settings say. A doubt counts as yes, which costs only our speed.
pub fn may_use_p2p(distance: Option<Distance>, limit: Option<Distance>, ranks: usize) -> bool {
    // On some CPUs NCCL lets two GPUs cross the host bridge unasked.
    let limit = limit.unwrap_or(if ranks <= 2 { Distance::System } else { Distance::Switches });
    limit != Distance::Same && distance.is_some_and(|distance| distance <= limit)
}

/// The verdict on every rank's standing.
pub fn verdict(all: &[Standing]) -> Result<Verdict, Refusal> {
    let pairs = || all.iter().enumerate().flat_map(|(rank, a)| all[..rank].iter().map(move |b| (a, b)));
    let any_pair = |test: fn(&Standing, &Standing) -> bool| pairs().any(|(a, b)| test(a, b));
    let rival = pairs().map(|(a, b)| rival_between(a, b)).max().ok_or(Refusal::OneProcess)?;
    let refusals = [
        (all.len() > MAX_RANKS, Refusal::TooManyRanks),
        (all.iter().any(|rank| rank.setting == Some(false)), Refusal::Off),
        (any_pair(|a, b| a.setting != b.setting), Refusal::Differ("PUTLANE_COLLECTIVES")),
        (any_pair(|a, b| a.wants_gpu_memory != b.wants_gpu_memory), Refusal::Differ("PUTLANE_BUFFERS")),
        (any_pair(|a, b| a.release != b.release), Refusal::Differ("the release of NCCL")),
        (any_pair(|a, b| a.process == b.process), Refusal::OneProcess),
        (any_pair(|a, b| take_turns([a.gpu, b.gpu], [a.has_mps, b.has_mps])), Refusal::TakeTurns),
        (all.iter().any(|rank| rank.orders_launches), Refusal::OrdersLaunches),
        (all.iter().any(|rank| rank.has_one_queue) && all[0].setting.is_none(), Refusal::OneQueue),
        (rival == Rival::P2p && all[0].setting.is_none(), Refusal::HasP2p),
    ];
    if let Some((_, refusal)) = refusals.into_iter().find(|&(holds, _)| holds) {
        return Err(refusal);
    }
    let is_on_gpu = rival == Rival::P2p || all[0].wants_gpu_memory;
    Ok(Verdict { rival, medium: if is_on_gpu { MemoryKind::Gpu } else { MemoryKind::Host } })
}

fn rival_between(a: &Standing, b: &Standing) -> Rival {
    let reaches = |from: &Standing, to: &Standing| {
        from.seen.iter().find(|(gpu, _)| *gpu == to.gpu).map_or(from.reaches_unseen, |&(_, reaches)| reaches)
    };
    let is_one_host = a.nccl_host == b.nccl_host;
    if is_one_host && (reaches(a, b) || reaches(b, a)) {
        Rival::P2p
    } else if (is_one_host && a.has_shm && b.has_shm) || !(a.has_our_network && b.has_our_network) {
        Rival::Shm
    } else if a.wants_gpu_memory {
        Rival::PluginOnGpu
    } else {
        Rival::Plugin
    }
}

impl Rival {
    /// The [size](crate::collective::Call::size) of the largest call that is taken. It is `u64::MAX` if there is no limit.
    pub fn largest_taken(self, medium: MemoryKind, ranks: u32, is_broadcast: bool) -> u64 {
        // Every reader of a broadcast answers every chunk to every peer, and those short packets soon fill the host's bus.
        let over_host = |bytes: u64| match ranks {
            _ if !is_broadcast => bytes,
            ..=2 => 1 << 20,
            _ => (144 << 10) / u64::from(ranks - 1),
        };
        match (self, medium) {
            (Self::Plugin, _) if is_broadcast && ranks > 4 => 64 << 10,
            (Self::Plugin, _) => u64::MAX,
            (Self::PluginOnGpu, MemoryKind::Gpu) => 16 << 20,
            (Self::PluginOnGpu, MemoryKind::Host) => over_host(4 << 20),
            (Self::Shm | Self::P2p, MemoryKind::Gpu) => 1 << 20,
            (Self::Shm, MemoryKind::Host) => over_host(1 << 20),
            (Self::P2p, MemoryKind::Host) => 4 << 10,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooManyRanks => write!(f, "there are more than {MAX_RANKS} ranks"),
            Self::Absent => f.write_str(
                "a rank is on another machine, does not share PUTLANE_DIR, or lacks libputlane-nccl.so",
            ),
            Self::Off => f.write_str("PUTLANE_COLLECTIVES is off"),
            Self::Differ(name) => write!(f, "two ranks differ in {name}"),
            Self::OneProcess => f.write_str("two ranks are in one process"),
            Self::TakeTurns => f.write_str("two ranks share a GPU without MPS"),
            Self::OrdersLaunches => f.write_str("NCCL_LAUNCH_ORDER_IMPLICIT is on"),
            Self::OneQueue => f.write_str("CUDA_DEVICE_MAX_CONNECTIONS is 1"),
            Self::HasP2p => {
                f.write_str("it may have P2P or NVLink here; PUTLANE_COLLECTIVES=on takes the short ones")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::region::MemoryKind::{Gpu, Host};

    /// Three containers with a GPU each, after a change to all of them and one to the last.
    fn judge(
        all: impl Fn(&mut Standing),
        last: impl Fn(&mut Standing),
    ) -> Result<(Rival, MemoryKind), Refusal> {
        let mut ranks = [1, 2, 3].map(|own| Standing {
            process: own,
            nccl_host: own,
            gpu: own,
            reaches_unseen: true,
            has_shm: true,
            has_our_network: true,
            ..Standing::default()
        });
        ranks.iter_mut().for_each(all);
        last(&mut ranks[2]);
        let forward = verdict(&ranks);
        ranks.reverse();
        assert_eq!(verdict(&ranks), forward);
        forward.map(|Verdict { rival, medium }| (rival, medium))
    }

    fn as_it_is(_: &mut Standing) {}

    fn on_one_host_without_p2p(rank: &mut Standing) {
        (rank.nccl_host, rank.seen) = (0, [(1, false), (2, false), (3, false)].into_iter().collect());
    }

    #[test]
    fn the_strongest_transport_between_any_two_ranks_is_the_rival() {
        assert_eq!(judge(as_it_is, as_it_is), Ok((Rival::Plugin, Host)));
        assert_eq!(judge(|all| all.wants_gpu_memory = true, as_it_is), Ok((Rival::PluginOnGpu, Gpu)));
        assert_eq!(judge(|all| all.has_our_network = false, as_it_is), Ok((Rival::Shm, Host)));
        assert_eq!(judge(on_one_host_without_p2p, as_it_is), Ok((Rival::Shm, Host)));
        assert_eq!(judge(on_one_host_without_p2p, |last| last.has_shm = false), Ok((Rival::Shm, Host)));
        assert_eq!(judge(on_one_host_without_p2p, |last| last.seen[0].1 = true), Err(Refusal::HasP2p));
        assert_eq!(judge(as_it_is, |last| last.nccl_host = 1), Err(Refusal::HasP2p));
        assert_eq!(judge(|all| all.setting = Some(true), |last| last.nccl_host = 1), Ok((Rival::P2p, Gpu)));
    }

    #[test]
    fn one_rank_that_differs_leaves_everything_to_nccl() {
        assert_eq!(judge(as_it_is, |last| last.setting = Some(false)), Err(Refusal::Off));
        assert!(matches!(judge(as_it_is, |last| last.setting = Some(true)), Err(Refusal::Differ(_))));
        assert!(matches!(judge(as_it_is, |last| last.wants_gpu_memory = true), Err(Refusal::Differ(_))));
        assert!(matches!(judge(as_it_is, |last| last.release = 1), Err(Refusal::Differ(_))));
        assert_eq!(judge(as_it_is, |last| last.process = 1), Err(Refusal::OneProcess));
        assert_eq!(judge(as_it_is, |last| last.orders_launches = true), Err(Refusal::OrdersLaunches));
        assert_eq!(judge(|all| all.has_mps = true, |last| last.gpu = 1), Ok((Rival::Plugin, Host)));
        let without_mps = |last: &mut Standing| (last.gpu, last.has_mps) = (1, false);
        assert_eq!(judge(|all| all.has_mps = true, without_mps), Err(Refusal::TakeTurns));
    }

    #[test]
    fn one_hardware_queue_leaves_everything_to_nccl_unless_we_are_on() {
        let one_queue = |last: &mut Standing| last.has_one_queue = true;
        assert_eq!(judge(as_it_is, one_queue), Err(Refusal::OneQueue));
        assert_eq!(judge(|all| all.setting = Some(true), one_queue), Ok((Rival::Plugin, Host)));
    }

    #[test]
    fn a_stronger_rival_leaves_us_no_more() {
        for (medium, is_broadcast) in [(Host, false), (Host, true), (Gpu, false), (Gpu, true)] {
            let rivals = [Rival::P2p, Rival::Shm, Rival::PluginOnGpu, Rival::Plugin];
            let limits = rivals.map(|rival| rival.largest_taken(medium, 4, is_broadcast));
            assert!(limits.is_sorted() && limits[1] <= 1 << 20 && limits[3] == u64::MAX, "{limits:?}");
        }
    }

    #[test]
    fn p2p_is_expected_within_nccls_level() {
        use Distance::*;
        assert!(may_use_p2p(Some(System), None, 2) && may_use_p2p(Some(Switches), None, 4));
        assert!(!may_use_p2p(Some(HostBridge), None, 4) && !may_use_p2p(None, Some(System), 2));
        assert!(!may_use_p2p(Some(Same), Some(Same), 2) && !may_use_p2p(Some(Switch), Some(NvLink), 2));
    }
}
