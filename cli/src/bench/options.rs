//! The flags of `putlane bench`, and the defaults that depend on other flags.

use std::path::PathBuf;

use putlane_core::base::values;

use super::link::LinkRate;
use super::messages::BenchOperation;
use super::payload::Payload;
use super::remote::BenchAddress;
use super::steps::{RankLayout, StepPlan, Workload};

const BATCHES: u16 = 5;
const WARM_UP: u16 = 3;
/// Below this many Mb/s a step takes a second or more and hardly varies, so a few are enough.
const SLOW_LINK: u32 = 5000;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("on_nccl").args(["nccl", "steps"])))]
pub struct Options {
    /// Times whole PyTorch steps under each mode of `putlane run`, beside default and tuned Socket
    #[arg(long, conflicts_with_all = ["gpu", "idle", "cold", "connect", "sizes", "svg", "data", "nccl_library"])]
    pub(super) steps: bool,
    /// Where the ranks are [default: one-machine]
    #[arg(long, requires = "steps", conflicts_with = "ranks", ignore_case = true)]
    pub(super) layout: Option<RankLayout>,
    /// What the steps do [default: all but the two in bf16; with --link, the four that train]
    #[arg(long, requires = "steps", value_delimiter = ',', ignore_case = true)]
    pub(super) workloads: Vec<Workload>,
    /// Steps of each workload before the timed ones [default: 3; on a link under 5G, 1]
    #[arg(long, requires = "steps", value_name = "STEPS", value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) warm_up: Option<u16>,
    /// Gives each rank a network namespace whose card is capped at this rate, or at each in turn, such as 1G,10G
    #[arg(long, value_name = "RATE", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["gpu", "idle", "connect", "job", "layout"])]
    pub(super) link: Vec<LinkRate>,
    /// What the messages hold [default: gradients with --link or --connect, and otherwise random]
    #[arg(long, ignore_case = true)]
    pub(super) data: Option<Payload>,
    /// Runs real NCCL on the GPUs, beside its own IB transport
    #[arg(long)]
    pub(super) nccl: bool,
    /// Sends into GPU memory through the plugin's ABI, with and without a kernel spinning there
    #[arg(long, conflicts_with = "nccl")]
    pub(super) gpu: bool,
    /// Also measures what idle connections cost
    #[arg(long, conflicts_with = "gpu")]
    pub(super) idle: bool,
    /// Also times the first 100 operations of this size, and 100 after a silence
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub(super) cold: Option<u64>,
    /// Runs this case instead of all; settings may follow its name, as in 'shm PUTLANE_COPY_THREADS=0'
    #[arg(long = "case", value_name = "CASE")]
    pub(super) cases: Vec<String>,
    /// Waits for one benchmark from another host or container, at HOST:PORT or at a path that both see
    #[arg(long, value_name = "ADDRESS", exclusive = true)]
    pub(super) listen: Option<BenchAddress>,
    /// Measures between here and the side that listens there, and says which lane it got and why
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["nccl", "idle", "cases"])]
    pub(super) connect: Option<BenchAddress>,
    /// Where the tasks meet, which all must see [default: the working directory]
    #[arg(long, value_name = "DIRECTORY", num_args = 0..=1, default_missing_value = ".")]
    #[arg(conflicts_with_all = ["connect", "steps", "gpu", "idle", "ranks"])]
    pub(super) job: Option<PathBuf>,
    /// Also measures this many plain sockets side by side
    #[arg(long, requires = "connect", value_name = "COUNT", value_parser = clap::value_parser!(u8).range(2..=4))]
    pub(super) sockets: Option<u8>,
    /// NCCL's operations [default: all-reduce,send-recv]
    #[arg(long, requires = "nccl", value_delimiter = ',', ignore_case = true)]
    pub(super) operations: Vec<BenchOperation>,
    /// Replays NCCL's calls from a CUDA graph
    #[arg(long, requires = "nccl", conflicts_with = "cold")]
    pub(super) graph: bool,
    /// Message sizes, such as 8,64K,1M. That of a collective is its longer buffer's
    #[arg(long, value_delimiter = ',', value_parser = size)]
    pub(super) sizes: Vec<u64>,
    /// Timed batches, or steps, for each figure [default: 5; steps on a link under 5G, 2]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) batches: Option<u16>,
    /// NCCL's ranks, which take the visible GPUs in turn
    #[arg(long, requires = "on_nccl", default_value_t = 2, value_parser = clap::value_parser!(u16).range(2..=64))]
    pub(super) ranks: u16,
    /// NCCL's library, or several to measure in turn [default: the system's, else that of the PyTorch which python3 finds]
    #[arg(long, requires = "nccl", value_name = "FILE", num_args = 1..)]
    pub(super) nccl_library: Vec<PathBuf>,
    /// Keeps each rank to so many cores of its own
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["steps", "connect", "job"])]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) cores: Option<u16>,
    /// Starts no MPS daemon for NCCL's ranks
    #[arg(long, requires = "on_nccl")]
    pub(super) no_mps: bool,
    /// Writes every figure to a JSON file; with several NCCL libraries or rates, as a list with a report for each
    #[arg(long, value_name = "FILE")]
    pub(super) json: Option<PathBuf>,
    /// Writes a plot to an SVG file
    #[arg(long, value_name = "FILE")]
    pub(super) svg: Option<PathBuf>,
}

fn size(text: &str) -> Result<u64, &'static str> {
    values::size(text)
        .filter(|bytes| (4..=1 << 30).contains(bytes) && bytes % 4 == 0)
        .ok_or("a size is a multiple of 4 bytes, up to 1G")
}

impl Options {
    pub(super) fn payload(&self) -> Payload {
        let has_wire = !self.link.is_empty() || self.connect.is_some();
        self.data.unwrap_or(if has_wire { Payload::Gradients } else { Payload::Random })
    }

    pub(super) fn batches(&self) -> usize {
        self.batches.unwrap_or(BATCHES).into()
    }

    pub(super) fn step_plan(&self, cap: Option<LinkRate>) -> StepPlan {
        let layout = cap.map_or(self.layout.unwrap_or_default(), |_| RankLayout::CappedLink);
        let usual = if cap.is_some() { &Workload::TRAINING[..] } else { &Workload::USUAL };
        let (warm_up, steps) =
            if cap.is_some_and(|rate| rate.mbps < SLOW_LINK) { (1, 2) } else { (WARM_UP, BATCHES) };
        StepPlan {
            layout,
            cap,
            ranks: if layout == RankLayout::TwoNodes { 4 } else { self.ranks.into() },
            workloads: named_or(&self.workloads, usual),
            warm_up: self.warm_up.unwrap_or(warm_up).into(),
            steps: self.batches.unwrap_or(steps).into(),
        }
    }
}

/// What the user named, each once and in that order, or else the usual.
pub fn named_or<T: Copy + PartialEq>(named: &[T], usual: &[T]) -> Vec<T> {
    let list = if named.is_empty() { usual } else { named };
    list.iter().enumerate().filter(|&(at, item)| !list[..at].contains(item)).map(|(_, &item)| item).collect()
}
