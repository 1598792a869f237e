//! Whether NCCL is offered our GIN and RMA device. It takes one whichever network it uses, and before its own.

use super::tuning::NEWEST_RELEASE;
use crate::group::MAX_RANKS;

/// Up to this release, NCCL sets GIN up for every device communicator that spans nodes, whether or not that asks for it.
pub const LAST_TO_SET_UP_GIN_UNASKED: u32 = 22903;

/// What the decision depends on.
#[derive(Clone, Copy, Debug)]
pub struct Situation {
    /// `PUTLANE_RMA`, where `None` is `auto`.
    pub setting: Option<bool>,
    pub is_our_network: bool,
    /// NCCL's release as `ncclGetVersion` gives it, or `None` if NCCL hides it.
    pub release: Option<u32>,
    /// PyTorch 2.11 makes a device communicator for its symmetric memory, and destroys that at exit, after the
    /// communicator that it belongs to. With GIN set up, NCCL then follows a freed pointer.
    pub is_in_pytorch: bool,
    /// Whether NCCL would otherwise drive an RDMA card itself.
    pub nccl_has_its_own: bool,
    /// Whether NCCL would move ReduceScatter on windows to GIN unasked, where it is slower than on our net path.
    pub would_reroute: bool,
    /// Whether the user has asked for no GPU copies of ours.
    pub wants_host_buffers: bool,
    pub allows_second_context: bool,
    pub job_size: Option<u64>,
}

impl Situation {
    /// Why no device is offered, if none is.
    pub fn refusal(self) -> Option<&'static str> {
        match self.setting {
            Some(false) => Some("PUTLANE_RMA is off"),
            _ if !self.is_our_network => Some("NCCL uses another network"),
            Some(true) => None,
            None if self.release.is_none_or(|release| release > NEWEST_RELEASE) => Some(
                "this NCCL is newer than any that was run, or hides its release; PUTLANE_RMA=on tries it",
            ),
            None if self.is_in_pytorch && self.release <= Some(LAST_TO_SET_UP_GIN_UNASKED) => {
                Some("PyTorch may crash at exit with this NCCL's GIN; PUTLANE_RMA=on risks that")
            }
            None if self.nccl_has_its_own => {
                Some("NCCL has its own for RDMA cards; PUTLANE_RMA=on takes ours")
            }
            None if self.would_reroute => {
                Some("it would slow ReduceScatter; use `putlane run`, or set NCCL_SYM_GIN_KERNELS_ENABLE=0")
            }
            None if self.wants_host_buffers => {
                Some("PUTLANE_BUFFERS is host; PUTLANE_RMA=on copies all the same")
            }
            None if !self.allows_second_context => Some("the GPU's compute mode allows no second context"),
            None if self.job_size > Some(MAX_RANKS as u64) => {
                Some("the job has too many ranks for one group")
            }
            None => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_overrules_everything_but_another_network() {
        let plain = Situation {
            setting: None,
            is_our_network: true,
            release: Some(NEWEST_RELEASE),
            is_in_pytorch: true,
            nccl_has_its_own: false,
            would_reroute: false,
            wants_host_buffers: false,
            allows_second_context: true,
            job_size: Some(1024),
        };
        let offers = |situation: Situation| {
            [None, Some(true), Some(false)]
                .map(|setting| Situation { setting, ..situation }.refusal().is_none())
        };
        assert_eq!(offers(plain), [true, true, false]);
        assert_eq!(offers(Situation { is_our_network: false, ..plain }), [false; 3]);
        for release in [None, Some(22809), Some(NEWEST_RELEASE + 1)] {
            assert_eq!(offers(Situation { release, ..plain }), [false, true, false]);
        }
        assert_eq!(
            offers(Situation { release: Some(22809), is_in_pytorch: false, ..plain }),
            [true, true, false]
        );
        assert_eq!(offers(Situation { nccl_has_its_own: true, ..plain }), [false, true, false]);
        assert_eq!(offers(Situation { would_reroute: true, ..plain }), [false, true, false]);
        assert_eq!(offers(Situation { job_size: Some(1025), ..plain }), [false, true, false]);
        assert_eq!(offers(Situation { wants_host_buffers: true, ..plain }), [false, true, false]);
        assert_eq!(offers(Situation { allows_second_context: false, ..plain }), [false, true, false]);
    }
}
