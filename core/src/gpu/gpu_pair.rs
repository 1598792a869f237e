//! Whether one GPU may write straight into a peer's memory.

use crate::base::values::nccl_number;
use core::time::Duration;

/// A short copy that takes this long has waited for another context's time slice, which is about 2 ms.
const WAITED: Duration = Duration::from_millis(1);

/// How far apart two GPUs are, in the terms of `NCCL_P2P_LEVEL`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// `LOC`: they are one GPU.
    Same,
    /// `NVL`.
    NvLink,
    /// `PIX`: one PCI switch.
    Switch,
    /// `PXB`: several PCI switches.
    Switches,
    /// `PHB`: a host bridge.
    HostBridge,
    /// `SYS`: the link between two NUMA nodes, or an unknown way.
    System,
}

/// Whether the kernels of two processes on these GPUs take turns, so that each wait for the other costs a time slice.
pub fn take_turns(gpus: [u64; 2], have_mps: [bool; 2]) -> bool {
    gpus[0] == gpus[1] && have_mps != [true; 2]
}

/// Where a GPU sits.
#[derive(Clone, Copy, Debug)]
pub struct Seat<'a> {
    /// Its folder in sysfs, with links resolved.
    pub path: &'a str,
    pub numa_node: &'a str,
}

impl Distance {
    /// The limit that `NCCL_P2P_DISABLE` and `NCCL_P2P_LEVEL` set, if they set one. Unlike NCCL, this takes a level
    /// in either letter case.
    pub fn limit(disable: &str, level: &str) -> Option<Self> {
        use Distance::*;
        const NAMES: [(&[&str], Distance); 6] = [
            (&["LOC"], Same),
            (&["NVL", "NVB", "C2C"], NvLink),
            (&["PIX"], Switch),
            (&["PXB", "P2C", "PXN"], Switches),
            (&["PHB"], HostBridge),
            (&["SYS"], System),
        ];
        if nccl_number(disable) == Some(1) {
            return Some(Same);
        }
        if let Some(number) = nccl_number(level) {
            return Some([Same, Switch, Switches, HostBridge, System][number.min(4) as usize]);
        }
        let is_named = |names: &[&str]| names.iter().any(|name| level.trim().eq_ignore_ascii_case(name));
        NAMES.into_iter().find(|(names, _)| is_named(names)).map(|(_, distance)| distance)
    }

    /// The distance over PCI between two GPUs.
    pub fn between(ours: Seat, theirs: Seat) -> Self {
        // After the root complex come its port, an upstream and a downstream port for each switch, and the GPU.
        fn hops(path: &str) -> impl Iterator<Item = &str> {
            path.split('/').skip_while(|part| !part.starts_with("pci"))
        }
        let shared = hops(ours.path).zip(hops(theirs.path)).take_while(|(a, b)| a == b).count();
        let deepest = hops(ours.path).count().max(hops(theirs.path).count());
        match shared {
            3.. if deepest <= shared + 2 => Self::Switch,
            3.. => Self::Switches,
            _ if ours.numa_node == theirs.numa_node => Self::HostBridge,
            _ => Self::System,
        }
    }
}

/// What a copier must mind.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// The furthest GPU that it may write.
    pub limit: Distance,
    /// Whether its context takes turns with the application's, and staging is allowed instead.
    pub avoids_turns: bool,
}

/// Why a peer's GPU memory is not written directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Objection {
    TakesTurns,
    TooFar,
    LosesWrites,
}

impl Rules {
    /// `prove` writes the other GPU and reads back. It returns the time of its fastest write, or `None` if one was lost.
    pub fn admit(
        self,
        distance: Distance,
        prove: impl FnOnce() -> Option<Duration>,
    ) -> Result<(), Objection> {
        let waits = match distance {
            Distance::Same => true,
            _ if distance > self.limit => return Err(Objection::TooFar),
            _ => prove().ok_or(Objection::LosesWrites)? >= WAITED,
        };
        if waits && self.avoids_turns { Err(Objection::TakesTurns) } else { Ok(()) }
    }
}

impl Objection {
    /// The cause, and what would mend it.
    pub fn describe(self) -> &'static str {
        match self {
            Self::TakesTurns => {
                "a direct copy would wait milliseconds for its turn on the GPU; start MPS with \
                 `nvidia-cuda-mps-control -d`"
            }
            Self::TooFar => {
                "the two GPUs are further apart than NCCL_P2P_LEVEL (by default PXB) or NCCL_P2P_DISABLE allows; \
                 raise the level if peer access works well here"
            }
            Self::LosesWrites => {
                "a test write to the other GPU did not arrive; turn off PCI ACS or the IOMMU's translation"
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Distance::*;
    use super::*;

    #[test]
    fn the_limit_is_read_as_nccl_reads_it() {
        for (disable, level, limit) in [
            ("", "", None),
            ("0", "nonsense", None),
            ("1", "SYS", Some(Same)),
            ("", " nvl", Some(NvLink)),
            ("0", "PHB", Some(HostBridge)),
            ("", "0", Some(Same)),
            ("", "2", Some(Switches)),
            ("", "9", Some(System)),
        ] {
            assert_eq!(Distance::limit(disable, level), limit, "{disable:?} {level:?}");
        }
    }

    #[test]
    fn the_distance_follows_the_pci_tree() {
        let ours = Seat { path: "/sys/devices/pci0000:00/port/up/down0/gpu0", numa_node: "0" };
        for (path, numa_node, distance) in [
            ("/sys/devices/pci0000:00/port/up/down1/gpu1", "0", Switch),
            ("/sys/devices/pci0000:00/port/up/down1/up2/down2/gpu1", "0", Switches),
            ("/sys/devices/pci0000:00/port2/up2/down2/gpu1", "0", HostBridge),
            ("/sys/devices/pci0000:40/port2/gpu1", "0", HostBridge),
            ("/sys/devices/pci0000:80/port2/gpu1", "1", System),
        ] {
            let theirs = Seat { path, numa_node };
            assert_eq!([Distance::between(ours, theirs), Distance::between(theirs, ours)], [distance; 2]);
        }
    }

    #[test]
    fn only_a_pair_within_the_limit_is_tried() {
        let rules = Rules { limit: Switches, avoids_turns: true };
        assert_eq!(rules.admit(HostBridge, || panic!()), Err(Objection::TooFar));
        assert_eq!(rules.admit(Switches, || None), Err(Objection::LosesWrites));
        assert_eq!(rules.admit(Switches, || Some(WAITED / 2)), Ok(()));
        assert_eq!(rules.admit(NvLink, || Some(WAITED)), Err(Objection::TakesTurns));
        assert_eq!(rules.admit(Same, || panic!()), Err(Objection::TakesTurns));
        assert_eq!(Rules { limit: Same, avoids_turns: false }.admit(Same, || panic!()), Ok(()));
    }
}
