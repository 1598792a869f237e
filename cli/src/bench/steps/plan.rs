//! What the ranks of a job are to do.

use clap::ValueEnum;
use serde::Serialize;

use super::setups::RankLayout;
use crate::bench::link::LinkRate;

/// rank.py knows each by its name on the command line.
#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(into = "&str")]
pub enum Workload {
    /// DDP under bf16 autocast, which sends fp32 gradients
    Ddp,
    /// FSDP2, which gathers bf16 parameters and reduces in fp32
    Fsdp2,
    /// DDP on a model that is all bf16
    DdpBf16,
    /// FSDP2 that also reduces in bf16
    Fsdp2Bf16,
    /// Tokens go to experts and back
    AllToAll,
    /// A graph of short all-reduces
    SmallAllReduces,
    /// One token of a tensor-parallel model
    Decoding,
}

impl Workload {
    pub const USUAL: [Self; 5] =
        [Self::Ddp, Self::Fsdp2, Self::AllToAll, Self::SmallAllReduces, Self::Decoding];
    pub const TRAINING: [Self; 4] = [Self::Ddp, Self::Fsdp2, Self::DdpBf16, Self::Fsdp2Bf16];

    pub fn title(self) -> &'static str {
        match self {
            Self::Ddp => "DDP",
            Self::Fsdp2 => "FSDP2",
            Self::DdpBf16 => "DDP, bf16",
            Self::Fsdp2Bf16 => "FSDP2, bf16",
            Self::AllToAll => "all-to-all",
            Self::SmallAllReduces => "small all-reduces",
            Self::Decoding => "decoding",
        }
    }
}

impl From<Workload> for &str {
    fn from(workload: Workload) -> Self {
        workload.title()
    }
}

#[derive(Clone, Serialize)]
pub struct StepPlan {
    pub layout: RankLayout,
    #[serde(rename = "link_mbps")]
    pub cap: Option<LinkRate>,
    pub ranks: usize,
    pub workloads: Vec<Workload>,
    /// The steps of each workload that come before the timed ones.
    pub warm_up: usize,
    pub steps: usize,
}
